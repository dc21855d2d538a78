"""Reads llama.cpp's projector files (`mmproj`), which hold the vision tower of a GGUF model."""

from warmturn.models.gguf.projectors.finding import choose_projector, projector_beside
from warmturn.models.gguf.projectors.projector import Projector, is_supported

__all__ = ["Projector", "choose_projector", "is_supported", "projector_beside"]

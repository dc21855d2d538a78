"""Reads llama.cpp's GGUF files as the checkpoints that they were converted from."""

from warmturn.models.gguf.file import gguf_files
from warmturn.models.gguf.tags import choose_gguf
from warmturn.models.gguf.translation import read_gguf_config, read_gguf_weights

__all__ = ["choose_gguf", "gguf_files", "read_gguf_config", "read_gguf_weights"]

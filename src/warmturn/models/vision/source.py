"""What a checkpoint of any format must supply for its model to read images."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warmturn.models.checkpoint.tensors import Weights


@dataclass(frozen=True)
class VisionSource:
    # The multimodal config.json: its `model_type`, `vision_config`, image token ids and so on.
    # Its `text_config` is not read, since the text model's own takes its place.
    config: Mapping[str, Any]
    # The image processor's settings, as in preprocessor_config.json.
    processor: Mapping[str, Any]
    # The files that hold the tower, unless they are among the text model's. Keys cover them.
    files: Sequence[Path]
    # Returns the weights of the tower and its projection, unread. Their names are those of a
    # published checkpoint, or of the state dict of transformers' `...ForConditionalGeneration`.
    weights: Callable[[], Weights]

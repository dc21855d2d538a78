"""What a checkpoint of any format must supply for its model to read images."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from warmturn.models.checkpoint.tensors import Weights
from warmturn.models.config import read_json

PROCESSOR_FILE = "preprocessor_config.json"
# The weights of a tower and of its projection.
_TOWER = re.compile(
    r"(model\.)?(visual|vision_(tower|model|embedder)|embed_vision|multi_modal_projector|connector)\."
)


@dataclass(frozen=True)
class VisionSource:
    # The multimodal config.json: its `model_type`, `vision_config`, image token ids and so on.
    # Its `text_config` is not read, since the text model's own takes its place.
    config: Mapping[str, Any]
    # The image processor's settings, as in preprocessor_config.json. Empty if they are missing.
    processor: Mapping[str, Any]
    # The files that hold the tower, unless they are among the text model's. Keys cover them.
    files: Sequence[Path]
    # Returns the weights of the tower and its projection, unread. Their names are those of a
    # published checkpoint, or of the state dict of transformers' `...ForConditionalGeneration`.
    weights: Callable[[], Weights]


def folder_source(
    folder: Path, config: Mapping[str, Any], read: Callable[[Callable[[str], object]], Weights]
) -> VisionSource | None:
    """Return the tower in a folder of safetensors. `read` returns the weights that are wanted."""
    if not config.get("vision_config"):
        return None
    return VisionSource(config, _processor_settings(folder), (), partial(read, _TOWER.match))


def _processor_settings(folder: Path) -> dict[str, Any]:
    """Newer checkpoints keep them inside the whole processor's file, which then comes first."""
    whole = folder / "processor_config.json"
    if whole.is_file() and (settings := read_json(whole).get("image_processor")):
        return dict(settings)
    own = folder / PROCESSOR_FILE
    return read_json(own) if own.is_file() else {}

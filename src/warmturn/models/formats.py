"""Opens a checkpoint of any format: a folder of safetensors, quantised or not, or a GGUF file."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from warmturn.models import gguf, prequantized
from warmturn.models.checkpoint import shards
from warmturn.models.checkpoint.stacks import transposed
from warmturn.models.checkpoint.tensors import Weights
from warmturn.models.config import Config, parse_config, read_json
from warmturn.models.gguf.projectors import Projector
from warmturn.models.vision_source import VisionSource, folder_source

CONFIG = "config.json"

# Says whether the tensor with this name is needed.
Wanted = Callable[[str], object]

# gpt-oss's float experts are saved as [experts, inputs, outputs].
_GPT_OSS_STACK = re.compile(r"\.experts\.(gate_up|down)_proj$")
# Buffers that hold integers, which are not quantised weights.
_INTEGER_BUFFERS = re.compile(r"\.(tid2eid|layer_multipliers|ngram_heads_(vocab_sizes|offsets))$")


class Checkpoint(Protocol):
    """Opening a checkpoint reads its config, and refuses a model that is not supported."""

    path: Path
    config: Config
    is_quantised: bool
    # Whatever decides the weights' values besides `config.text` and the files, for the fingerprint.
    decoding: list[str]

    def files(self) -> list[Path]:
        """Return the files that hold the weights, or raise if one is missing."""
        ...

    def weights(self, wanted: Wanted) -> Weights: ...

    def vision(self) -> VisionSource | None:
        """Return its vision tower, if it has one. This reads no weights."""
        ...


def open_checkpoint(path: Path, projector: Projector | None = None) -> Checkpoint:
    """`projector` is only for a GGUF model, whose vision tower is in a file of its own."""
    return _Gguf(path, projector) if path.is_file() else _Safetensors(path)


class _Safetensors:
    def __init__(self, folder: Path) -> None:
        self.path = folder
        self._raw = raw = read_json(folder / CONFIG)
        self.config = parse_config(raw, folder / CONFIG)
        self._scheme = prequantized.read_scheme(raw, folder)
        self.is_quantised = self._scheme is not None
        self.decoding = self._scheme.identity if self._scheme else []

    def files(self) -> list[Path]:
        return shards.weight_files(self.path)

    def weights(self, wanted: Wanted) -> Weights:
        tensors = shards.read_tensors(self.files(), wanted)
        buffers = [name for name in tensors if _INTEGER_BUFFERS.search(name)]
        integers = {name: tensors.pop(name).read() for name in buffers}
        if self._scheme is None:
            shards.refuse_quantised(self.path, tensors)
            weights = {name: tensor.as_value() for name, tensor in tensors.items()}
        else:
            weights = dict(prequantized.read_weights(tensors, self._scheme))
        if self.config.text.model_type == "gpt_oss":
            for name, tensor in tensors.items():
                if _GPT_OSS_STACK.search(name) and tensor.is_float and len(tensor.shape) == 3:
                    weights[name] = transposed(tensor)
        return weights | integers

    def vision(self) -> VisionSource | None:
        return folder_source(self.path, self._raw, self.weights)


class _Gguf:
    is_quantised = True

    def __init__(self, path: Path, projector: Projector | None) -> None:
        self.path = path
        self._projector = projector
        raw = gguf.read_gguf_config(path)
        self.config = parse_config(raw, path)
        if projector:
            with_images = parse_config(projector.text_config(raw), path)
            self.config = replace(with_images, keyed_text=self.config.text)
        self.decoding: list[str] = []

    def files(self) -> list[Path]:
        return gguf.gguf_files(self.path)

    def weights(self, wanted: Wanted) -> Weights:
        weights = gguf.read_gguf_weights(self.path, self.config.text)
        return {name: weights[name] for name in weights if wanted(name)}

    def vision(self) -> VisionSource | None:
        projector = self._projector
        if projector is None:
            return None
        files = [projector.path]
        return VisionSource(projector.config, projector.processor, files, projector.weights)

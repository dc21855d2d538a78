"""Opens a GGUF model, which is one file or several numbered parts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from warmturn.errors import ModelError
from warmturn.models.advice import damaged, unreadable
from warmturn.models.gguf.header import GgufTensor, Metadata, read_header
from warmturn.store.digests import stamp

# How llama.cpp names the parts of a split model.
SPLIT_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")

_NOT_MODELS = {
    "adapter": "a LoRA adapter: merge it into its model with llama-export-lora",
    "mmproj": "a vision or audio projector, which --mmproj takes",
    "imatrix": "an importance matrix: give the model's own file",
}


@dataclass(frozen=True)
class GgufModel:
    files: tuple[Path, ...]
    metadata: Mapping[str, Any]  # the first file's
    tensors: Mapping[str, GgufTensor]  # those of all the files, by their names in GGUF

    @property
    def path(self) -> Path:
        """The file by which messages name the model."""
        return self.files[0]


def open_gguf(path: Path) -> GgufModel:
    """Return the model of which `path` is the only file, or any one part."""
    files = gguf_files(path)
    metadata, _ = _header(files[0])
    require_model(files[0], metadata)
    tensors: dict[str, GgufTensor] = {}
    for index, file in enumerate(files):
        own_metadata, own_tensors = _header(file)
        if len(files) > 1 and _place(own_metadata) != (index, len(files)):
            raise damaged(f"{file} is not part {index + 1} of {len(files)}, as its name says")
        for tensor in own_tensors:
            if tensor.name in tensors:
                raise damaged(f"{file} is damaged: the model has {tensor.name} twice")
            tensors[tensor.name] = tensor
    expected = metadata.get("split.tensors.count") if len(files) > 1 else None
    if expected not in (None, len(tensors)):
        raise damaged(
            f"{files[0]} and its other parts do not belong together: "
            f"they have {len(tensors)} tensors, and should have {expected}"
        )
    return GgufModel(tuple(files), metadata, tensors)


def open_file(path: Path) -> GgufModel:
    """Return the contents of one file, whether or not they are a model."""
    metadata, tensors = _header(path)
    return GgufModel((path,), metadata, {tensor.name: tensor for tensor in tensors})


def gguf_files(path: Path) -> list[Path]:
    """Return all the parts of a model in order, given any one of them."""
    metadata, _ = _header(path)
    _, count = _place(metadata)
    if count in (0, 1):  # merging the parts leaves a count of 0
        return [path]
    found = SPLIT_NAME.fullmatch(path.name)
    if not found or int(found["count"]) != count:
        raise ModelError(
            f"{path} is one of {count} parts, and the others cannot be found: "
            "their names must end as in -00001-of-00002.gguf"
        )
    files = [path.with_name(name) for name in part_names(found["stem"], count)]
    for file in files:
        if not file.is_file():
            raise ModelError(
                f"{path} is one of {count} parts, and {file.name} is not beside it: download that"
            )
    return files


def part_names(stem: str, count: int) -> list[str]:
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def _place(metadata: Metadata) -> tuple[Any, Any]:
    """Return a part's index and the number of parts."""
    return metadata.get("split.no", 0), metadata.get("split.count", 1)


def require_model(path: Path, metadata: Metadata) -> None:
    kind = str(metadata.get("general.type"))
    if metadata.get("general.architecture") == "clip":  # older projectors have no type
        kind = "mmproj"
    if kind in _NOT_MODELS:
        raise ModelError(
            f"{path} is not a model but {_NOT_MODELS[kind]}: give the model's own file"
        )


def _header(path: Path) -> tuple[Metadata, list[GgufTensor]]:
    try:
        return _cached_header(path, str(stamp(path)))
    except OSError as error:
        raise unreadable(f"cannot read {path}: {error}") from error


@lru_cache(maxsize=64)
def _cached_header(path: Path, version: str) -> tuple[Metadata, list[GgufTensor]]:
    """The config, the weights and the tokenizer share one reading of each `version` of a file."""
    return read_header(path)

"""Checks and measures a GGUF model from its headers alone, before it is downloaded."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from math import prod
from pathlib import Path
from typing import BinaryIO, NamedTuple

from warmturn.models.gguf.blocks import BLOCK_TYPES
from warmturn.models.gguf.file import GgufModel, require_model
from warmturn.models.gguf.header import GgufTensor, read_streamed_header
from warmturn.models.gguf.sources import source_of
from warmturn.models.gguf.translation import architecture_of

Opener = Callable[[str], AbstractContextManager[BinaryIO]]


class Floats(NamedTuple):
    """The weights that a model has in memory as floats, whatever their type in its files."""

    weights: int
    stored_bytes: int
    are_all: bool  # whether no weight stays narrow


def preview_gguf(files: Sequence[str], open_file: Opener) -> Floats:
    """Raise if the model with these parts has an architecture or a type that is not supported."""
    tensors: list[GgufTensor] = []
    for file in files:
        path = Path(file)
        with open_file(file) as stream:
            metadata, own_tensors = read_streamed_header(path, stream)
        if file == files[0]:
            require_model(path, metadata)
            architecture_of(GgufModel((path,), metadata, {}))
        tensors += own_tensors
    for tensor in {tensor.type: tensor for tensor in tensors}.values():
        source_of(tensor)  # raises for a type that cannot be read
    floats = [tensor for tensor in tensors if tensor.type not in BLOCK_TYPES]
    return Floats(
        weights=sum(prod(tensor.shape) for tensor in floats),
        stored_bytes=sum(tensor.nbytes for tensor in floats),
        are_all=len(floats) == len(tensors),
    )

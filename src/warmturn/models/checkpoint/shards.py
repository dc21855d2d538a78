"""Finds a folder's safetensors files, and the tensors in them, from their headers alone."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from warmturn.errors import ModelError
from warmturn.models.advice import damaged, unsupported
from warmturn.models.checkpoint.faults import listed, refuse, refuse_placeholder
from warmturn.models.checkpoint.tensors import FileTensor
from warmturn.models.config import read_json

SINGLE = "model.safetensors"  # the weights of a checkpoint that has no shards
INDEX = "model.safetensors.index.json"  # lists the shards of one that has

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_LENGTH_BYTES = 8  # a file begins with the length of its JSON header


def has_safetensors(folder: Path) -> bool:
    return (folder / SINGLE).is_file() or (folder / INDEX).is_file()


def weight_files(folder: Path) -> list[Path]:
    """Return a checkpoint's weight files. As in transformers, a single file wins over an index."""
    if not has_safetensors(folder):
        raise ModelError(
            f"{folder} has no safetensors weights ({SINGLE} or {INDEX}): download them, or "
            "convert the weights that it has"
        )
    if (folder / SINGLE).is_file():
        return [folder / SINGLE]
    files = [folder / name for name in shard_names(folder)]
    for file in files:
        if not file.is_file():
            raise damaged(f"{folder} lacks {file.name}, which {INDEX} lists")
    return files


def shard_names(folder: Path) -> list[str]:
    """Return the names of the files that the index lists."""
    weights = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weights, dict) or not weights:
        raise damaged(f"{folder / INDEX} has no weight_map")
    names = sorted(set(map(str, weights.values())))
    for name in names:
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise damaged(f"{INDEX} lists {name!r}, which is not a safetensors file beside it")
    return names


def read_tensors(files: Sequence[Path], wanted: Callable[[str], object]) -> dict[str, FileTensor]:
    """Return the tensors whose names pass `wanted`."""
    tensors: dict[str, FileTensor] = {}
    conflicts = set()
    for file in files:
        data_start, entries = _read_header(file)
        for name in filter(wanted, entries):
            entry = entries[name]
            if entry["dtype"] not in _DTYPES:
                raise unsupported(f"{name} in {file} has the unsupported type {entry['dtype']}")
            offset = data_start + entry["data_offsets"][0]
            tensor = FileTensor(name, file, offset, tuple(entry["shape"]), _DTYPES[entry["dtype"]])
            if name in tensors and not tensors[name].read().float().equal(tensor.read().float()):
                conflicts.add(name)
            tensors[name] = tensor
    refuse(files[0].parent, "stored twice with different values", conflicts)
    return tensors


def refuse_quantised(folder: Path, tensors: Mapping[str, FileTensor]) -> None:
    """Raise if any tensor is not a float of 16 bits or more, since it would lose its scales."""
    narrow = [tensor for tensor in tensors.values() if not tensor.is_float]
    if narrow:
        # Also name the other tensors of those modules, which are the scales and zero points.
        modules = {tensor.name.rpartition(".")[0] for tensor in narrow}
        names = [name for name in tensors if name.rpartition(".")[0] in modules]
        types = ", ".join(sorted({_DTYPE_NAMES[tensor.dtype] for tensor in narrow}))
        raise unsupported(
            f"weights in {folder} are quantised ({types}), and its config does not say how: "
            f"{listed(names)}"
        )


def _read_header(file: Path) -> tuple[int, dict[str, Any]]:
    """Return where a file's data starts, and each tensor's entry in its header."""
    refuse_placeholder(file)
    # The library checks the header against the file's length, but does not give out its offsets.
    try:
        with safe_open(file, framework="pt", backend="pread"):
            pass
    except SafetensorError as error:
        raise damaged(
            f"cannot load {file}, which is truncated or is not a safetensors file: {error}"
        ) from error
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        entries = json.loads(stream.read(length))
    entries.pop("__metadata__", None)
    return _LENGTH_BYTES + length, entries

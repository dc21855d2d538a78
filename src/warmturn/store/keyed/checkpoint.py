"""Hashes what an engine has loaded: every byte of its files, and the settings that change state.

The digest is part of every key in the keyed store, so any change in how it is computed makes all
that users have stored miss.
"""

import hashlib
import json
import os
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_HUB_CACHE

from warmturn.errors import ConfigError
from warmturn.store.digests import file_digest

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf", ".pt", ".pth", ".tensors", ".npz", ".ckpt")
# A file is hashed unless it is known to change no state, so that a new format is never overlooked.
_IGNORED_NAMES = (
    *(".*", "__pycache__", "license*", "notice*"),
    *("*.md", "*.pdf", "*.png", "*.jpg", "*.gif", "*.svg"),
    *("*.log", "*.out", "*.err", "*.txt", "*.jsonl", "*.sh", "*.pid", "*.lock"),
    # The engines name values by token ids, so it does not matter how a chat became those ids.
    *("generation_config.json", "tokenizer_config.json", "chat_template.*"),
)
_CACHE_SUBFOLDER = re.compile(r"digests|v\d+|rank-\d+")
_GGUF_PART = re.compile(r"-\d{5}-of-\d{5}\.gguf$")
_MODELSCOPE_VARIABLES = ("VLLM_USE_MODELSCOPE", "SGLANG_USE_MODELSCOPE")
_THREADS = 8


@dataclass(frozen=True)
class Source:
    """Files that an engine loads. The name is a folder, one file, or a Hugging Face id."""

    name: str
    revision: str | None = None
    download_dir: str | None = None


@dataclass(frozen=True)
class LoadOptions:
    """How an engine was told to load its model."""

    revision: str | None = None
    download_dir: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # only those that change state
    # What it loads besides the model, such as a draft model or a file of quantisation scales.
    extra_sources: Sequence[Source] = ()


class CheckpointHasher:
    """Hashes checkpoints. Each file is read once, and its digest is saved under `cache_dir`."""

    def __init__(self, cache_dir: Path) -> None:
        self._cache_dir = cache_dir.resolve()

    def digest(self, model: str, options: LoadOptions, namespace: object) -> str:
        """Return the digest of a model as it was loaded.

        If its weights cannot be found on this machine, the user must give a `namespace`, which
        identifies them together with the model's name.
        """
        files = self._file_digests(Source(model, options.revision, options.download_dir))
        has_weights = Path(model).is_file() or any(
            name.endswith(_WEIGHT_SUFFIXES) for name in files
        )
        if not (has_weights or namespace):
            raise ConfigError(
                f"cannot tell which weights {model} has: give the storage a namespace"
            )
        # The name is left out when the weights are hashed, so that a moved model still hits.
        model_name = None if has_weights else [model, options.revision]
        extras = [self.source_digest(source) for source in options.extra_sources]
        return _sha256([files, model_name, options.settings, extras, namespace])

    def source_digest(self, source: Source) -> str:
        """Return the digest of a source's files, or of its name if they are not on this machine."""
        return _sha256(self._file_digests(source) or [source.name, source.revision])

    def _file_digests(self, source: Source) -> dict[str, str]:
        """Return the digest of each file, by its name within the checkpoint."""
        try:
            files = list(self._files(source).items())
            # All ranks start at the same time. If each takes the files in a different order, it
            # finds the digests that the others have saved, and they share the work.
            random.SystemRandom().shuffle(files)
            saved = self._cache_dir / "digests"
            with ThreadPoolExecutor(_THREADS, "warmturn-digest") as pool:
                futures = {name: pool.submit(file_digest, path, saved) for name, path in files}
            return {name: future.result() for name, future in futures.items()}
        except OSError as error:
            raise ConfigError(f"cannot read the files of {source.name}: {error}") from error

    def _files(self, source: Source) -> dict[str, Path]:
        """Return the files to hash, by their names within the checkpoint."""
        path = Path(source.name)
        if path.is_file():
            return {file.name: file for file in _files_loaded_with(path)}
        folders = [path] if path.is_dir() else _hub_folders(source)
        files = {}
        for folder in folders:
            for file in self._walk(folder, set()):
                files[str(file.relative_to(folder))] = file
                for shard in _indexed_shards(file):
                    files[os.path.relpath(shard, folder)] = shard
        return files

    def _walk(self, folder: Path, ancestors: set[Path]) -> Iterator[Path]:
        """Yield the files under a folder. Like the engines, follow links, but not in a circle."""
        ancestors = ancestors | {folder.resolve()}
        for path in folder.iterdir():
            if any(fnmatch(path.name.lower(), pattern) for pattern in _IGNORED_NAMES):
                continue
            if not os.access(path, os.R_OK):
                continue  # the engine cannot have loaded it either
            if path.is_file():
                yield path
            elif path.is_dir():
                target = path.resolve()
                if target not in ancestors and not self._is_cache(target):
                    yield from self._walk(path, ancestors)

    def _is_cache(self, folder: Path) -> bool:
        """Return whether a folder is warmturn's. The cache folder may be in, or be, the model's."""
        if folder.parent == self._cache_dir:
            return bool(_CACHE_SUBFOLDER.fullmatch(folder.name))
        return folder == self._cache_dir


def _files_loaded_with(file: Path) -> list[Path]:
    """Return a file, and for GGUF also its other parts, its projector and a config beside it."""
    if file.suffix != ".gguf":
        return [file]
    stem = _GGUF_PART.sub("", file.name)

    def is_loaded(name: str) -> bool:
        is_part = _GGUF_PART.sub("", name) == stem
        return is_part or name == "config.json" or fnmatch(name, "*mmproj*.gguf")

    return [path for path in file.parent.iterdir() if path.is_file() and is_loaded(path.name)]


def _indexed_shards(file: Path) -> list[Path]:
    """If `file` is an index of weights, return the shards that it names. They may lie anywhere."""
    if not file.name.endswith(".index.json"):
        return []
    try:
        weight_map = json.loads(file.read_bytes())["weight_map"]
        paths = {file.parent / name for name in weight_map.values()}
    except (ValueError, LookupError, TypeError, AttributeError):
        return []  # no engine can have loaded weights through a malformed index
    return [path for path in paths if path.is_file()]


def _hub_folders(source: Source) -> Iterator[Path]:
    """Yield the local folders that hold the loaded revision of a Hugging Face id.

    There may be two: an engine takes the config from the Hub's cache, and the weights from
    `download_dir`.
    """
    if any(os.environ.get(name, "").lower() in ("1", "true") for name in _MODELSCOPE_VARIABLES):
        return  # the id is ModelScope's, and may mean another model on Hugging Face
    for cache in filter(None, (HF_HUB_CACHE, source.download_dir)):
        repo = Path(cache, f"models--{source.name.replace('/', '--')}")
        ref = repo / "refs" / (source.revision or "main")
        commit = ref.read_text().strip() if ref.is_file() else source.revision
        candidates = [repo / "snapshots" / commit] if commit else list(repo.glob("snapshots/*"))
        if len(candidates) == 1 and candidates[0].is_dir():
            yield candidates[0]


def _sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(_canonical(value), sort_keys=True).encode()).hexdigest()


def _canonical(value: object) -> object:
    """Return a form of a setting that JSON can write, and that is the same in every process."""
    if isinstance(value, Mapping):
        return {str(key): _canonical(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_canonical(member) for member in value]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if value is None or isinstance(value, str | int | float):
        return value
    if type(value).__repr__ is object.__repr__:
        # The default repr contains the object's address, which differs between processes.
        return _canonical(getattr(value, "__dict__", type(value).__name__))
    return repr(value)

"""Names what an engine has loaded: every byte of its files, and the settings that change state."""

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
# A file counts unless it is known to change no state, so that a new format is never overlooked.
_IGNORED = (
    *(".*", "__pycache__", "license*", "notice*"),
    *("*.md", "*.pdf", "*.png", "*.jpg", "*.gif", "*.svg"),
    *("*.log", "*.out", "*.err", "*.txt", "*.jsonl", "*.sh", "*.pid", "*.lock"),
    # Values are named by token ids, so it does not matter how a chat became them.
    *("generation_config.json", "tokenizer_config.json", "chat_template.*"),
)
_GGUF_PART = re.compile(r"-\d{5}-of-\d{5}\.gguf$")
_MODELSCOPE = ("VLLM_USE_MODELSCOPE", "SGLANG_USE_MODELSCOPE")
_THREADS = 8


@dataclass(frozen=True)
class Source:
    """Files that an engine loads: a folder, one file, or a Hugging Face id."""

    name: str
    revision: str | None = None
    download_dir: str | None = None


@dataclass(frozen=True)
class Loading:
    """How an engine was told to load its model."""

    revision: str | None = None
    download_dir: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # those that change state
    others: Sequence[Source] = ()  # what it loads besides, such as a drafter or a file of scales


class Checkpoints:
    """Hashes checkpoints. Each file is read once, and then remembered under `cache_dir`."""

    def __init__(self, cache_dir: Path) -> None:
        self._cache_dir = cache_dir.resolve()

    def digest(self, model: str, loading: Loading, namespace: object) -> str:
        """Where the weights are out of sight, the user's `namespace` stands for them."""
        source = Source(model, loading.revision, loading.download_dir)
        files = self._contents(source)
        has_weights = Path(model).is_file() or any(n.endswith(_WEIGHT_SUFFIXES) for n in files)
        if not (has_weights or namespace):
            raise ConfigError(
                f"cannot tell which weights {model} has: give the storage a namespace"
            )
        name = None if has_weights else [model, loading.revision]
        others = [self.digest_of(other) for other in loading.others]
        return _sha256([files, name, loading.settings, others, namespace])

    def digest_of(self, source: Source) -> str:
        """Of a source's files, or of its name if they are not on this machine."""
        return _sha256(self._contents(source) or [source.name, source.revision])

    def _contents(self, source: Source) -> dict[str, str]:
        """The digest of each file, by its name within the checkpoint."""
        try:
            files = list(self._files(source).items())
            # All ranks start at once. In different orders, each finds the others' digests.
            random.SystemRandom().shuffle(files)
            memos = self._cache_dir / "digests"
            with ThreadPoolExecutor(_THREADS, "warmturn-digest") as pool:
                digests = {name: pool.submit(file_digest, path, memos) for name, path in files}
            return {name: digest.result() for name, digest in digests.items()}
        except OSError as error:
            raise ConfigError(f"cannot read the files of {source.name}: {error}") from error

    def _files(self, source: Source) -> dict[str, Path]:
        path = Path(source.name)
        if path.is_file():
            return {file.name: file for file in _with_companions(path)}
        files = {}
        for folder in [path] if path.is_dir() else _snapshots(source):
            for file in self._walk(folder, set()):
                files[str(file.relative_to(folder))] = file
                for shard in _shards(file):
                    files[os.path.relpath(shard, folder)] = shard
        return files

    def _walk(self, folder: Path, above: set[Path]) -> Iterator[Path]:
        """Follows links, as the engines do, but not in circles."""
        above = above | {folder.resolve()}
        for path in folder.iterdir():
            if any(fnmatch(path.name.lower(), pattern) for pattern in _IGNORED):
                continue
            if not os.access(path, os.R_OK):
                continue  # nor can the engine have loaded it
            if path.is_file():
                yield path
            elif path.is_dir():
                real = path.resolve()
                if real not in above and not self._is_cache(real):
                    yield from self._walk(path, above)

    def _is_cache(self, folder: Path) -> bool:
        """The cache folder may lie in the model's, or be the model's."""
        if folder.parent == self._cache_dir:
            return bool(re.fullmatch(r"digests|v\d+|rank-\d+", folder.name))
        return folder == self._cache_dir


def _with_companions(file: Path) -> list[Path]:
    """A GGUF file is loaded with its other parts, its projector and a config beside it."""
    if file.suffix != ".gguf":
        return [file]
    stem = _GGUF_PART.sub("", file.name)
    return [
        path
        for path in file.parent.iterdir()
        if path.is_file()
        and (
            _GGUF_PART.sub("", path.name) == stem
            or path.name == "config.json"
            or fnmatch(path.name, "*mmproj*.gguf")
        )
    ]


def _shards(file: Path) -> list[Path]:
    """What an index of weights names, which may lie anywhere."""
    if not file.name.endswith(".index.json"):
        return []
    try:
        paths = {
            file.parent / name for name in json.loads(file.read_bytes())["weight_map"].values()
        }
    except (ValueError, LookupError, TypeError, AttributeError):
        return []  # no engine loads through it, then
    return [path for path in paths if path.is_file()]


def _snapshots(source: Source) -> Iterator[Path]:
    """An engine takes the config from the Hub's cache, and the weights from `download_dir`."""
    if any(os.environ.get(name, "").lower() in ("1", "true") for name in _MODELSCOPE):
        return  # the id is another hub's
    for cache in filter(None, (HF_HUB_CACHE, source.download_dir)):
        repo = Path(cache, f"models--{source.name.replace('/', '--')}")
        ref = repo / "refs" / (source.revision or "main")
        commit = ref.read_text().strip() if ref.is_file() else source.revision
        candidates = [repo / "snapshots" / commit] if commit else list(repo.glob("snapshots/*"))
        if len(candidates) == 1 and candidates[0].is_dir():
            yield candidates[0]


def _sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(_plain(value), sort_keys=True).encode()).hexdigest()


def _plain(value: object) -> object:
    """A form of a setting that JSON can write, and that is the same in every process."""
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if value is None or isinstance(value, str | int | float):
        return value
    if type(value).__repr__ is object.__repr__:  # which gives its address
        return _plain(getattr(value, "__dict__", type(value).__name__))
    return repr(value)

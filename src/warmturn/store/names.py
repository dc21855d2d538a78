"""The names of the models in a cache folder, for `warmturn cache list`, under `names-v1/`.

A model's file is named after its id, and holds a `ModelName` as JSON. No hit depends on one, so a
file that cannot be written or read only leaves its model without a name.
"""

import secrets
from contextlib import suppress
from pathlib import Path

import msgspec

ROOT = "names-v1"
_ID_DIGITS = 32
_MAX_BYTES = 1 << 16


class ModelName(msgspec.Struct, frozen=True):
    name: str  # a Hugging Face id, or a path
    variant: str = ""  # what tells the ids of one checkpoint apart, such as "float32, int8"


def path_of(cache_dir: Path, fingerprint: str) -> Path:
    return cache_dir / ROOT / f"{fingerprint[:_ID_DIGITS]}.json"


def save(cache_dir: Path, fingerprint: str, model: ModelName) -> None:
    path = path_of(cache_dir, fingerprint)
    partial = path.with_suffix(f".{secrets.token_hex(4)}.partial")
    with suppress(OSError, UnicodeError):
        data = msgspec.json.encode(model)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        try:
            partial.touch(mode=0o600)
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def load(cache_dir: Path, fingerprint: str) -> ModelName | None:
    try:
        with path_of(cache_dir, fingerprint).open("rb") as file:
            return msgspec.json.decode(file.read(_MAX_BYTES), type=ModelName)
    except (OSError, UnicodeError, RecursionError, msgspec.DecodeError):
        return None

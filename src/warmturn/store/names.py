"""The names of the models in a cache folder, for `warmturn cache list`, under `names-v1/`.

A model's file is named after its id, and holds a `ModelName` as JSON. No hit depends on one, so a
file that cannot be written or read only leaves its model without a name.
"""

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


def is_saved(cache_dir: Path, fingerprint: str) -> bool:
    try:
        return path_of(cache_dir, fingerprint).stat().st_size > 0
    except OSError:
        return False


def save(cache_dir: Path, fingerprint: str, model: ModelName) -> None:
    """Write the file in place. A kill can then leave only an empty one, which is written again."""
    path = path_of(cache_dir, fingerprint)
    with suppress(OSError, UnicodeError):
        data = msgspec.json.encode(model)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        path.touch(mode=0o600)
        path.write_bytes(data)


def load(cache_dir: Path, fingerprint: str) -> ModelName | None:
    try:
        with path_of(cache_dir, fingerprint).open("rb") as file:
            return msgspec.json.decode(file.read(_MAX_BYTES), type=ModelName)
    except (OSError, UnicodeError, RecursionError, msgspec.DecodeError):
        return None

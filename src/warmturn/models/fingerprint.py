"""Names a model by everything that decides its state, and by nothing else."""

import hashlib
import json
import os
import re
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from warmturn.models.config import Config

# Raise this when the meaning or layout of any part changes.
_STATE_VERSION = 1
_NOT_CONTENT = ("_name_or_path", "transformers_version")
# Timestamps are coarse: a file younger than this could change again and keep its stamp.
_SETTLED_NS = 2_000_000_000


def stamp(file: Path) -> tuple[int, ...]:
    """Changes whenever the file is written or replaced."""
    stat = file.stat()
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def fingerprint(
    config: Config, files: Sequence[Path], dtype: str, arithmetic: str, digests: Path | None
) -> str:
    fields = {key: value for key, value in config.text.to_dict().items() if key not in _NOT_CONTENT}
    weights = sorted(_digest(file, digests) for file in files)
    identity = [_STATE_VERSION, fields, weights, dtype, arithmetic]
    return hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()


def _digest(file: Path, digests: Path | None) -> str:
    before = stamp(file)
    settled = time.time_ns() - before[-1] >= _SETTLED_NS
    memo = digests / "-".join(map(str, before)) if digests else None
    if memo:
        with suppress(OSError, ValueError):
            if re.fullmatch("[0-9a-f]{64}", known := memo.read_text()):
                return known
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    if memo and settled and stamp(file) == before:
        with suppress(OSError):
            _remember(memo, digest)
    return digest


def _remember(memo: Path, digest: str) -> None:
    for folder in reversed(memo.parents):
        if not folder.is_dir():
            folder.mkdir(mode=0o700, exist_ok=True)
    handle, name = tempfile.mkstemp(dir=memo.parent)
    try:
        with os.fdopen(handle, "w") as stream:
            stream.write(digest)
        Path(name).replace(memo)
    finally:
        Path(name).unlink(missing_ok=True)

"""A model's fingerprint: a hash of all that decides its KV and recurrent state, and nothing else.

Cache keys include it, so any change to what is hashed here turns all stored state into misses.
"""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from threading import Event

import torch

from warmturn.core.spec import StateSpec
from warmturn.models.checkpoint.progress import progress
from warmturn.models.formats import Checkpoint
from warmturn.ops.ranks import Group
from warmturn.store.digests import file_digest

# Increase this when the meaning or the layout of any part of the state changes.
_STATE_VERSION = 1
# The same for narrow state alone.
_NARROW_VERSION = 1
# These fields of the config say where it came from, and do not affect the model.
_IGNORED_FIELDS = ("_name_or_path", "transformers_version")
# One core hashes more slowly than an SSD reads.
_HASHING_THREADS = 4


def fingerprint(checkpoint: Checkpoint, hashes: Sequence[str], dtype: str, arithmetic: str) -> str:
    """Return the fingerprint of a checkpoint whose files have these `hashes`, when run in `dtype`.

    `arithmetic` names the back end, any quantisation and any sharding, since each rounds
    differently.
    """
    config = checkpoint.config
    text = (config.keyed_text or config.text).to_dict()
    fields = {key: value for key, value in text.items() if key not in _IGNORED_FIELDS}
    identity = [_STATE_VERSION, fields, sorted(hashes), dtype, arithmetic]
    if checkpoint.decoding:
        identity.append(checkpoint.decoding)
    return hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()


def narrow_fingerprint(exact: str, spec: StateSpec) -> str:
    """Return the fingerprint of a model whose state is kept as in `spec`, from its exact one."""
    if not spec.approximations:
        return exact
    identity = [_NARROW_VERSION, exact, spec.approximations]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()


def hash_files(
    files: Sequence[Path], digests: Path | None, group: Group, device: torch.device
) -> list[str]:
    """Return the files' hashes, which are cached in the folder `digests`.

    The ranks of `group` divide the files, and exchange the hashes on `device`.
    """
    if group.size == 1:
        return _file_digests(files, digests)
    files = sorted(files)
    own = range(group.rank, len(files), group.size)
    table = torch.zeros(len(files), hashlib.sha256().digest_size, dtype=torch.int32)
    for row, digest in zip(own, _file_digests([files[i] for i in own], digests), strict=True):
        table[row] = torch.tensor(list(bytes.fromhex(digest)))
    return [bytes(row).hex() for row in group.all_reduce(table.to(device)).tolist()]


def _file_digests(files: Sequence[Path], digests: Path | None) -> list[str]:
    pieces: list[int] = []
    stopped = Event()

    def on_read(size: int) -> None:
        if stopped.is_set():
            raise CancelledError
        pieces.append(size)

    total = sum(file.stat().st_size for file in files)
    shown = progress("Hashing weights", total, lambda: sum(pieces))
    with shown, ThreadPoolExecutor(_HASHING_THREADS) as pool:
        try:
            return list(pool.map(lambda file: file_digest(file, digests, on_read), files))
        finally:
            stopped.set()  # so that Ctrl-C does not wait for whole files

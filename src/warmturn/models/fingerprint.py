"""Names a model by everything that decides its state, and by nothing else."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from warmturn.models.config import Config
from warmturn.store.digests import file_digest

# Raise this when the meaning or layout of any part changes.
_STATE_VERSION = 1
_NOT_CONTENT = ("_name_or_path", "transformers_version")


def fingerprint(
    config: Config, files: Sequence[Path], dtype: str, arithmetic: str, digests: Path | None
) -> str:
    fields = {key: value for key, value in config.text.to_dict().items() if key not in _NOT_CONTENT}
    weights = sorted(file_digest(file, digests) for file in files)
    identity = [_STATE_VERSION, fields, weights, dtype, arithmetic]
    return hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()

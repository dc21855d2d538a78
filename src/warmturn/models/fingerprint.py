"""A model's fingerprint: a hash of all that decides its KV and recurrent state, and nothing else.

Cache keys include it, so any change to what is hashed here turns all stored state into misses.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from warmturn.models.config import Config
from warmturn.store.digests import file_digest

# Increase this when the meaning or the layout of any part of the state changes.
_STATE_VERSION = 1
# These fields of the config say where it came from, and do not affect the model.
_IGNORED_FIELDS = ("_name_or_path", "transformers_version")


def fingerprint(
    config: Config, files: Sequence[Path], dtype: str, arithmetic: str, digests: Path | None
) -> str:
    """Return the fingerprint of a config and its weight files, when run in `dtype`.

    `arithmetic` names the back end and any quantisation, since each rounds differently. `digests`
    is a folder in which the files' hashes are cached.
    """
    fields = {
        key: value for key, value in config.text.to_dict().items() if key not in _IGNORED_FIELDS
    }
    weights = sorted(file_digest(file, digests) for file in files)
    identity = [_STATE_VERSION, fields, weights, dtype, arithmetic]
    return hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()

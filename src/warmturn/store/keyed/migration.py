"""Finds values stored under version 1 of the keyed store's keys, for the `migrate` option.

Version 1 identified a checkpoint by samples of its weights, so it cannot tell a checkpoint from an
edited copy. Its values are therefore used only if the user confirms which checkpoint made them.
"""

import hashlib
import logging
import re
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from warmturn.errors import ConfigError

log = logging.getLogger(__name__)

_CHECKPOINT_ID = re.compile(r"checkpoint-[0-9a-f]{16}")
# Version 1's keys were computed from these four, so none of them may change.
_KEY_VERSION = "warmturn shelf 1"
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf", ".pt", ".pth")
_SAMPLES_PER_FILE = 64
_SAMPLE_BYTES = 16384


class Migration:
    """Owns whether version 1's values may be used, and whether the user has been told of them.

    The `migrate` option names one checkpoint by its id. So it does no harm if it is left in place
    after the model has changed.
    """

    def __init__(self, old_root: bytes, checkpoint: str, option: object) -> None:
        """Check the user's `option` against `checkpoint`, the digest of the model now loaded."""
        self.old_root = old_root
        self._checkpoint_id = f"checkpoint-{checkpoint[:16]}"
        self.allowed = option == self._checkpoint_id
        self.offered = False
        if self.allowed or option is None or option is False:
            return
        if not _CHECKPOINT_ID.fullmatch(str(option)):
            raise ConfigError(
                "migrate takes the id of the checkpoint that the old values were computed with. "
                f'If that is the one now loaded, give "migrate": "{self._checkpoint_id}"'
            )
        log.warning("no old value is migrated, since %s is not the checkpoint now loaded", option)

    def offer(self, location: str) -> None:
        """Tell the user that old values have been found, and how to use them."""
        self.offered = True
        log.warning(
            "%s has values from an earlier warmturn, whose keys did not cover the whole "
            "checkpoint, so they are not used. If neither the checkpoint nor any flag that changes "
            'the model has changed since they were stored, add "migrate": "%s" to the options of '
            "warmturn's storage.",
            location,
            self._checkpoint_id,
        )


def version_1_root(model: str, layout: object, namespace: object) -> bytes:
    """Return the root of version 1's keys. If this changed, the old values would not be found."""
    identity = (_KEY_VERSION, _sampled_digest(model) or model, layout, namespace)
    return hashlib.sha256(repr(identity).encode()).digest()


def _sampled_digest(model: str) -> str | None:
    """Return a hash of evenly spaced samples of a model's files, or None if it has no weights."""
    folder = Path(model)
    if not folder.is_dir():
        repo = Path(HF_HUB_CACHE, f"models--{model.replace('/', '--')}")
        revisions = list(repo.glob("snapshots/*"))
        if len(revisions) != 1:
            return None
        [folder] = revisions
    weights = sorted(
        path for path in folder.iterdir() if path.suffix in _WEIGHT_SUFFIXES and path.is_file()
    )
    if not weights:
        return None
    digest = hashlib.sha256()
    for path in (*folder.glob("config.json"), *weights):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES_PER_FILE)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()

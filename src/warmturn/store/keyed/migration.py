"""Version 1 of the plug-ins' keys, and the user's leave to carry values over from it.

It named a checkpoint by samples of its weights, so it cannot tell a checkpoint from an edit of it.
"""

import hashlib
import logging
import re
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from warmturn.errors import ConfigError

log = logging.getLogger(__name__)

_CHECKPOINT_ID = re.compile(r"checkpoint-[0-9a-f]{16}")
_WEIGHTS = (".safetensors", ".bin", ".gguf", ".pt", ".pth")
_SAMPLES, _SAMPLE_BYTES = 64, 16384


class Migration:
    """The user vouches for one checkpoint by its id, so an option left in place does no harm."""

    def __init__(self, old_root: bytes, checkpoint: str, option: object) -> None:
        """`checkpoint` is the digest of the one that is loaded."""
        self.old_root, self.offered = old_root, False
        self._id = f"checkpoint-{checkpoint[:16]}"
        self.allowed = option == self._id
        if self.allowed or option is None or option is False:
            return
        if not _CHECKPOINT_ID.fullmatch(str(option)):
            raise ConfigError(
                "migrate takes the id of the checkpoint that the old values were computed with. "
                f'If that is the one now loaded, give "migrate": "{self._id}"'
            )
        log.warning("no old value is migrated, since %s is not the checkpoint now loaded", option)

    def offer(self, place: str) -> None:
        """Tell the user that old values have been found, and how to use them."""
        self.offered = True
        log.warning(
            "%s has values from an earlier warmturn, whose keys did not cover the whole "
            "checkpoint, so they are not used. If neither the checkpoint nor any flag that changes "
            'the model has changed since they were stored, add "migrate": "%s" to the options of '
            "warmturn's storage.",
            place,
            self._id,
        )


def version_1_root(model: str, layout: object, namespace: object) -> bytes:
    """This must never change, or the old values will not be found."""
    identity = ("warmturn shelf 1", _sampled_digest(model) or model, layout, namespace)
    return hashlib.sha256(repr(identity).encode()).digest()


def _sampled_digest(model: str) -> str | None:
    folder = Path(model)
    if not folder.is_dir():
        repo = Path(HF_HUB_CACHE, f"models--{model.replace('/', '--')}")
        snapshots = list(repo.glob("snapshots/*"))
        if len(snapshots) != 1:
            return None
        [folder] = snapshots
    files = sorted(path for path in folder.iterdir() if path.suffix in _WEIGHTS and path.is_file())
    if not files:
        return None
    digest = hashlib.sha256()
    for path in (*folder.glob("config.json"), *files):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()

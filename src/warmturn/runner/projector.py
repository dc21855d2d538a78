"""Decides which projector file, if any, gives a GGUF model its vision tower."""

import logging
from pathlib import Path

from warmturn.errors import ConfigError, ModelError
from warmturn.models.checkpoint.hub import snapshot_of
from warmturn.models.gguf.projectors import Projector, projector_beside
from warmturn.settings import Settings

log = logging.getLogger(__name__)


def text_only_flag(settings: Settings) -> str | None:
    """Return the flag under which no vision tower is loaded, if the settings have one."""
    if settings.language_model_only:
        return "--language-model-only"
    return "--layer-split" if settings.layer_split > 1 else None


def projector_for(path: Path, settings: Settings) -> Projector | None:
    """Return the projector that the settings name, or else the one beside the model.

    A fault in a named one raises. One that was only found is passed over with a warning.
    """
    flag = text_only_flag(settings)
    if settings.mmproj:
        if flag:
            raise ConfigError(f"mmproj is set, but {flag} serves text only: leave one out")
        if not path.is_file():
            raise ConfigError(
                f"mmproj is only for a GGUF model, and {path} is not one: leave it out"
            )
        return Projector(settings.mmproj.expanduser(), path)
    if flag or not path.is_file():
        return None
    found = projector_beside(path.absolute(), snapshot_of(path))
    if found is None:
        return None
    try:
        projector = Projector(found, path)
    except ModelError as error:
        log.warning("serving text only, since %s", error)
        return None
    log.info("reading images with the projector %s", found)
    return projector

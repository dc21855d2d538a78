"""Loads what a model needs to read images, or says why it cannot."""

import copy
import hashlib
import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image
import torch
import transformers

from warmturn.errors import ConfigError, ModelError, describe
from warmturn.models.fingerprint import hash_files
from warmturn.models.formats import Checkpoint
from warmturn.models.vision.placeholders import Placeholders
from warmturn.models.vision.processors import PROCESSORS, Processor
from warmturn.models.vision.tower import Tower
from warmturn.models.vision_source import PROCESSOR_FILE, VisionSource
from warmturn.ops.ranks import Group

log = logging.getLogger(__name__)

# Increase this when an image's features, or the way in which the text model reads them, change.
_FEATURES_VERSION = 1
# These fields of a multimodal config do not affect features. The keys' root covers the text model.
_IGNORED_FIELDS = ("text_config", "audio_config", "_name_or_path", "transformers_version")
_TRIAL_SIZE = (64, 48)

NO_TOWER = "the model has no vision tower that warmturn can run"


class Vision(NamedTuple):
    format: Placeholders
    tower: Tower
    longest_whole_run: int  # as in `Processor`


def load_vision(
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    overrides: Mapping[str, Any] | None = None,
    digests: Path | None = None,
    admit: Callable[[int], None] = lambda size: None,
) -> Vision | str:
    """Return a checkpoint's vision, or why it has none. A faulty tower leaves its text usable.

    `overrides` are settings of the image processor, and `digests` is as for `hash_files`. Before
    the tower's weights are read, `admit` is given their bytes, and may raise ModelError.
    """
    try:
        source = checkpoint.vision()
        if source is None or source.config.get("model_type") not in PROCESSORS:
            return NO_TOWER
        return _load(checkpoint, source, device, dtype, overrides or {}, digests, admit)
    except ConfigError:
        raise
    except Exception as error:  # transformers' configs and processors raise errors of many types
        log.warning("serving text only, since the vision tower cannot be loaded: %s", _cause(error))
        return "the model's vision tower could not be loaded: see the server's log"


def _load(
    checkpoint: Checkpoint,
    source: VisionSource,
    device: torch.device,
    dtype: torch.dtype,
    overrides: Mapping[str, Any],
    digests: Path | None,
    admit: Callable[[int], None],
) -> Vision:
    if not source.processor:
        raise ModelError(f"{checkpoint.path} has no {PROCESSOR_FILE}")
    text = checkpoint.config.text
    fields = {key: value for key, value in source.config.items() if key not in _IGNORED_FIELDS}
    hf_config = _hf_config(fields, text)
    if not 0 <= hf_config.image_token_id < text.vocab_size:
        raise ModelError(f"the image token {hf_config.image_token_id} is not in the vocabulary")
    processor = _processor(hf_config, source.processor, overrides)
    tower = Tower(hf_config, processor, device, dtype)
    admit(tower.weight_bytes)
    hashes = hash_files(source.files, digests, Group(), device) if source.files else []
    tower.read(source.weights(), checkpoint.config, next(iter(source.files), checkpoint.path))

    identity = [_FEATURES_VERSION, fields, processor.settings, sorted(hashes), device.type]
    described = json.dumps(identity, sort_keys=True, default=str)
    fingerprint = hashlib.sha256(described.encode()).digest()
    placeholders = Placeholders(processor, hf_config.image_token_id, fingerprint)
    return Vision(placeholders, tower, processor.longest_whole_run)


def _hf_config(fields: Mapping[str, Any], text: Any) -> Any:
    """Return transformers' config of the multimodal model, with no audio tower."""
    arguments = copy.deepcopy(dict(fields))
    arguments.pop("quantization_config", None)
    config_class: Any = transformers.CONFIG_MAPPING[arguments["model_type"]]
    return config_class(**arguments, text_config=copy.deepcopy(text))


def _processor(
    hf_config: Any, settings: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Processor:
    kind = PROCESSORS[hf_config.model_type]
    if unknown := sorted(overrides.keys() - kind.setting_names()):
        raise ConfigError(
            f"mm_processor_kwargs: this model's image processor has no {', '.join(unknown)}"
        )
    if "size" in overrides:  # Qwen's older names for it would take precedence
        settings = {key: settings[key] for key in settings.keys() - {"min_pixels", "max_pixels"}}
    try:
        processor = kind(hf_config, copy.deepcopy({**settings, **overrides}))
        processor.placeholder(*_TRIAL_SIZE)
        if overrides:  # transformers checks most settings only when it uses them
            processor.preprocess(PIL.Image.new("RGB", _TRIAL_SIZE))
    except Exception as error:
        if not overrides:
            raise
        raise ConfigError(f"mm_processor_kwargs: {_cause(error)}") from error
    return processor


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, ModelError) else describe(error)

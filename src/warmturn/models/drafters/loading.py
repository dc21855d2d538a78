"""Finds a trained drafter, checks it against its target, and reads it."""

import hashlib
import json
from math import prod
from pathlib import Path

import msgspec
import torch

from warmturn.errors import ModelError
from warmturn.models.advice import unreadable
from warmturn.models.checkpoint import shards
from warmturn.models.config import Config, read_json
from warmturn.models.drafters.base import Ingredients, TrainedDrafter
from warmturn.models.drafters.config import (
    KIND_FIELD,
    DrafterConfig,
    DSparkOptions,
    EagleOptions,
    parse_drafter_config,
    refuse_other_formats,
)
from warmturn.models.drafters.dflash import DFlash
from warmturn.models.drafters.dspark import DSpark
from warmturn.models.drafters.eagle import Eagle3, NativeEagle3
from warmturn.models.drafters.weights import DrafterWeights, checked_tensors
from warmturn.models.files import find_plain_checkpoint, peek_config_file
from warmturn.models.fingerprint import hash_files
from warmturn.models.footprint import footprint_of_files
from warmturn.models.model import Model
from warmturn.models.taps import tap_layers
from warmturn.ops.rounding import BITS
from warmturn.ops.select import choose_backend
from warmturn.settings import Settings
from warmturn.store.digests import stamp

# Increase this when the meaning or the layout of a trained drafter's state changes.
_STATE_VERSION = 1


def peek_drafter_config(name: str) -> DrafterConfig | None:
    """Return the config of the trained drafter in a folder or on the hub, or None for a model."""
    path = peek_config_file(name)
    if path is None or path.suffix != ".json":
        return None
    raw = read_json(path)
    if KIND_FIELD in raw:
        return parse_drafter_config(raw, path, name)
    refuse_other_formats(raw, name)
    return None


class UnreadDrafter:
    """A trained drafter that suits its target, and whose matrices are still on disk."""

    def __init__(self, config: DrafterConfig, target: Config) -> None:
        """This downloads the weights, once the config has been checked against the target's."""
        self._config = config
        self._taps = config.taps(target)
        folder = find_plain_checkpoint(config.name)
        try:
            self._stamps = {file: stamp(file) for file in shards.weight_files(folder)}
            self._tensors = checked_tensors(folder, config, len(self._taps))
        except OSError as error:
            raise unreadable(f"cannot read the weights in {folder}: {error}") from error
        count = sum(prod(tensor.shape) for tensor in self._tensors.values())
        self.footprint = footprint_of_files(config.name, 0, count)

    def read(self, target: Model, settings: Settings, digests: Path | None) -> TrainedDrafter:
        """Return the drafter, and tap the target's layers for it. Each rank reads all of it."""
        # A back end of its own, since the target's finds packed weights by their names alone.
        backend = choose_backend(target.device, target.dtype, kernels=settings.kernels)
        if settings.quantization:
            backend.bits = BITS[settings.quantization]
        elif backend.fuses and target.dtype != torch.float32:
            # On a CPU a draft takes as long as reading these weights. It never changes a reply.
            backend.bits = BITS["int8"]
        backend.may_capture = False
        options = self._config.options
        try:
            hashes = hash_files(list(self._stamps), digests, target.ranks.world, target.device)
            # The target's own fingerprint has the type, the quantisation and the back end.
            identity = [_STATE_VERSION, msgspec.to_builtins(options), self._taps, sorted(hashes)]
            ingredients = Ingredients(
                self._config,
                DrafterWeights(self._tensors, backend, target.dtype),
                target,
                len(self._taps),
                hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest(),
                settings.kv_cache_dtype,
            )
            drafter = _build(ingredients)
            has_changed = any(stamp(file) != before for file, before in self._stamps.items())
        except OSError as error:
            raise unreadable(f"cannot read the drafter {self._config.name}: {error}") from error
        if has_changed:
            raise ModelError(
                f"the weights in {self._config.name} changed while they were loading: start again"
            )
        tap_layers(target, self._taps)
        return drafter


def _build(ingredients: Ingredients) -> TrainedDrafter:
    options = ingredients.config.options
    if isinstance(options, EagleOptions):
        kind = NativeEagle3 if NativeEagle3.can_run(ingredients) else Eagle3
        return kind(ingredients, options)
    if isinstance(options, DSparkOptions):
        return DSpark(ingredients, options)
    return DFlash(ingredients, options)

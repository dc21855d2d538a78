"""Opens the tiers below the device, describes them to the cache, and recovers what they hold."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from math import inf
from typing import NamedTuple

from warmturn.cache import CacheManager, TierConfig
from warmturn.core.commands import Fault
from warmturn.core.spec import StateClass
from warmturn.errors import ConfigError, describe
from warmturn.models import Model
from warmturn.runner.speculation.paired import Paired
from warmturn.settings import Settings
from warmturn.store.device_pool import DevicePool
from warmturn.store.disk import DiskTier, cache_folder, open_disk
from warmturn.store.executor import READERS, codec_of
from warmturn.store.host import HostTier
from warmturn.store.names import ModelName
from warmturn.store.packing.calibration import unpack_rate
from warmturn.store.packing.device_tier import PackedTier
from warmturn.store.parts import WHOLE, Part
from warmturn.store.remote.tier import RemoteTier
from warmturn.store.tier import DurableTier, Tier

log = logging.getLogger(__name__)

# First guesses, in bytes a second. The cache times its loads.
_DEVICE_RATE = 1e12
_HOST_RATE = 1e10

# On a CPU all tiers have the same codec, which need be timed only once.
_unpack_rate = cache(unpack_rate)


class TierPlan(NamedTuple):
    """The tiers that rank 0 has chosen. The other ranks open the same, so all number them alike."""

    names: tuple[str, ...]
    disk_quota: int  # for all ranks


class Tiers(NamedTuple):
    stores: Sequence[Tier]  # the fastest first, which ends with the remote tier if there is one
    local_configs: tuple[TierConfig, ...]
    remote_config: TierConfig | None
    plan: TierPlan


def open_tiers(
    model: Model | Paired,
    settings: Settings,
    pool: DevicePool,
    host: HostTier | None,
    host_bytes: int,
    part: Part = WHOLE,
) -> Tiers:
    """Choose the tiers, and open them for the first rank. The configs have one rank's sizes."""
    stores: list[Tier] = []
    # Most of a long history's bytes are full KV, so its type decides how fast state unpacks.
    main, *_ = model.spec.of(StateClass.FULL) or model.spec.parts
    dtype = pool.tensors[main.layer, main.name].dtype

    def with_packing(store: Tier, config: TierConfig) -> TierConfig:
        def try_codec() -> float:
            return _unpack_rate(codec_of(store, model.device), READERS, dtype)

        return _with_packing(config, settings.pack, try_codec)

    local: list[tuple[Tier, TierConfig]] = [
        (PackedTier(pool), TierConfig("packed", 0, _DEVICE_RATE, on_device=True))
    ]
    if host is not None:
        local.append((host, TierConfig("host", host_bytes, _HOST_RATE)))
    name = _name_of(model, settings)
    disk, quota = open_disk(settings.cache_dir, settings.disk_cache, model.fingerprint, name, part)
    if disk is not None:
        local.append((disk, TierConfig("disk", quota // part.ranks, durable=True)))

    local_configs = []
    for store, config in local:
        described = with_packing(store, config)
        if described.is_in_use:
            stores.append(store)
            local_configs.append(described)
    remote_config = None
    if settings.remote_cache:
        remote = RemoteTier(settings.remote_cache, pool.layout, part)
        stores.append(remote)
        remote_config = TierConfig("remote", 0)
        if remote.can_pack:
            remote_config = with_packing(remote, remote_config)
    plan = TierPlan(tuple(config.name for config in local_configs), quota)
    return Tiers(stores, tuple(local_configs), remote_config, plan)


def open_planned_tiers(
    plan: TierPlan,
    model: Model | Paired,
    settings: Settings,
    pool: DevicePool,
    host: HostTier | None,
    part: Part,
) -> list[Tier]:
    """Open the tiers for any rank but the first, once that one has scanned the disk."""
    stores: list[Tier] = []
    if "packed" in plan.names:
        stores.append(PackedTier(pool))
    if host is not None:
        stores.append(host)
    if "disk" in plan.names:
        folder = cache_folder(settings.cache_dir)
        disk = DiskTier(folder, model.fingerprint, plan.disk_quota, part=part)
        disk.adopt()
        stores.append(disk)
    if settings.remote_cache:
        stores.append(RemoteTier(settings.remote_cache, pool.layout, part))
    return stores


def recover(manager: CacheManager, tiers: Tiers) -> None:
    """Have the cache index what earlier processes left in the durable tiers."""
    for number in manager.config.durable_tiers:
        tier = tiers.stores[number - 1]
        assert isinstance(tier, DurableTier)
        now = time.monotonic()
        written = {record: now - age for record, age in tier.scan().items()}
        packed_bytes = {record.key: tier.packed_bytes(record.key) for record in written}
        foreign_bytes = tier.foreign_bytes // manager.config.ranks
        manager.recover(number, written, foreign_bytes, packed_bytes)
        if tier.damaged:
            name = manager.config.tier_names[number]
            manager.ledger.faults[name, Fault.DAMAGED] += tier.damaged
            log.warning("removed %d damaged files from the %s cache", tier.damaged, name)


def _with_packing(config: TierConfig, pack: str, try_codec: Callable[[], float]) -> TierConfig:
    """Return a tier's config, which packs if the `pack` setting allows it and the codec works.

    `try_codec` returns the rate at which the tier's codec unpacks, or raises.
    """
    config = config.packing(pack, config.unpack_rate)
    if config.pack is False:
        return config
    try:
        rate = try_codec()
    except Exception as error:  # a device may lack an operation, or the memory for the trial
        problem = f"the {config.memory_name} cache cannot pack its state ({describe(error)})"
        if config.pack:
            raise ConfigError(f"{problem}: set pack to auto or none") from error
        log.warning("%s, so it stays raw", problem)
        return replace(config, pack=False)
    if config.pack is None and rate == inf:
        return replace(config, pack=False)  # the codec leaves this type raw
    return replace(config, unpack_rate=rate)


def _name_of(model: Model | Paired, settings: Settings) -> ModelName | None:
    if not isinstance(model, Paired):
        return model.name
    if target := model.target.name:
        drafter = settings.draft_model or settings.speculate
        return ModelName(target.name, f"{target.variant}, drafts by {drafter}")
    return None

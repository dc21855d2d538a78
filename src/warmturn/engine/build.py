"""Turns settings into budgets that suit this machine, and budgets into a working step loop."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from warmturn.cache import CacheConfig, CacheManager, TierConfig, make_policy
from warmturn.cache.index.events import Notices
from warmturn.core.commands import Answer, Fault
from warmturn.core.layout import Layout
from warmturn.engine.drafting.drafters import Drafter, ModelDrafter, NgramDrafter
from warmturn.engine.drafting.speculator import Speculator
from warmturn.engine.loop import Stepper
from warmturn.errors import ConfigError
from warmturn.models import Model
from warmturn.runner.free_memory import free_host_memory, free_mps_memory, gpu_memory
from warmturn.runner.speculation.paired import Paired
from warmturn.scheduler import Scheduler, SchedulerConfig, divide
from warmturn.scheduler.budget import budget_for
from warmturn.scheduler.default_budget import gpu_budget, shared_memory_budget
from warmturn.settings import Settings, format_size
from warmturn.store.device_pool import DevicePool
from warmturn.store.disk import open_disk
from warmturn.store.executor import CommandExecutor
from warmturn.store.host import HostTier
from warmturn.store.remote.tier import RemoteTier
from warmturn.store.tier import Tier
from warmturn.telemetry.kv_events import Publisher

log = logging.getLogger(__name__)


def assemble(
    model: Model | Paired,
    settings: Settings,
    report: Callable[[Answer], None],
    page_tokens: int = 32,
    separate_host: bool = False,
    **tuning: Any,
) -> Stepper:
    """Build the cache, store and scheduler. `tuning` overrides constants of `CacheConfig`."""
    layout = Layout(model.spec, page_tokens)
    chunk = settings.step_tokens or (512 if model.device.type == "cpu" else 4096)
    context = settings.max_context or model.context_length
    if context > model.context_length:
        raise ConfigError(f"max_context is {context}, but the model's is {model.context_length}")
    host = settings.host_cache
    whole_context = budget_for(layout, settings.max_running, chunk, context)
    budget = settings.device_cache or _default_device_cache(model.device, host, whole_context)
    if model.device.type == "cpu" and not separate_host:
        budget, host = budget + host, 0  # it is the same RAM, and the pool needs no copy
    capacity = divide(layout, budget, settings.max_running, chunk, context)
    if capacity.context < context:
        message = f"a device cache of {format_size(budget)} holds {capacity.context} tokens"
        if settings.max_context:
            raise ConfigError(f"{message}, fewer than max_context")
        log.warning("%s, which limits the model's context of %d", message, context)
    try:
        pool = DevicePool(layout, capacity.pages, capacity.slots, model.device)
        tiers: list[Tier] = [HostTier(host, model.device)] if host else []
    except RuntimeError as error:
        raise ConfigError(f"no room for {format_size(budget + host)} of cache: {error}") from error

    lower = (TierConfig("host", host, rate=1e10),) if host else ()
    config = CacheConfig(layout, model.fingerprint, capacity.pages, lower, model.cost.depth_scale)
    disk, quota = open_disk(settings.cache_dir, settings.disk_cache, model.fingerprint)
    if disk:
        tiers.append(disk)
        config = replace(config, lower=(*config.lower, TierConfig("disk", quota, durable=True)))
    if settings.remote_cache:
        tiers.append(RemoteTier(settings.remote_cache, layout))
        config = replace(config, remote=TierConfig("remote", 0))
    drafter: Drafter | None = NgramDrafter() if settings.speculate == "ngram" else None
    if isinstance(model, Paired):
        drafter, config = ModelDrafter(model), replace(config, drafter_share=model.drafter_share)
    config = replace(config, **tuning)
    cache = CacheManager(config, make_policy(settings.policy, config))
    if cache.config.poison:
        pool.poison()
    events = None
    if settings.kv_events:
        events, cache.holdings.notices = Publisher(settings.kv_events, config), Notices()
    if disk:
        now = time.monotonic()
        written = {record: now - age for record, age in disk.scan().items()}
        cache.recover(len(config.lower), written, disk.foreign_bytes)
        if disk.damaged:
            cache.ledger.faults["disk", Fault.DAMAGED] += disk.damaged
            log.warning("removed %d damaged files from the disk cache", disk.damaged)
    plan = SchedulerConfig(capacity, chunk, settings.decode_interval, settings.queue_timeout)
    scheduler = Scheduler(plan, cache)
    speculator = Speculator(drafter, settings.draft_tokens, scheduler, pool) if drafter else None
    return Stepper(model, scheduler, CommandExecutor(pool, tiers, report), speculator, events)


def _default_device_cache(device: torch.device, host_cache: int, whole_context: int) -> int:
    if device.type not in ("cpu", "mps"):
        return gpu_budget(*gpu_memory(device))
    free = free_mps_memory() if device.type == "mps" else free_host_memory()
    # The host's budget is the same RAM, and is not in use yet.
    return shared_memory_budget(max(0, free - host_cache), whole_context)

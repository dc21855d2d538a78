"""Turns settings into budgets that suit this machine, and those into a working step loop."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from warmturn.cache import CacheConfig, CacheManager, make_policy
from warmturn.core.commands import Answer
from warmturn.core.layout import Layout, ceil_div
from warmturn.engine.drafting.drafters import Drafter, NetworkDrafter, NgramDrafter
from warmturn.engine.drafting.speculator import Speculator
from warmturn.engine.loop import StepLoop
from warmturn.engine.runner_client import RunnerClient
from warmturn.engine.tiers import open_tiers, recover
from warmturn.errors import ConfigError
from warmturn.models import Model
from warmturn.models.config import Config
from warmturn.models.shape import spec_from
from warmturn.runner.free_memory import free_host_memory, free_mps_memory, gpu_memory
from warmturn.runner.model_runner import ModelRunner
from warmturn.runner.scan_buffers import layout_for, require_scans
from warmturn.runner.speculation.paired import Paired
from warmturn.scheduler import Scheduler, SchedulerConfig, divide
from warmturn.scheduler.budget import Capacity, budget_for
from warmturn.scheduler.default_budget import gpu_budget, shared_memory_budget
from warmturn.settings import Settings, format_size
from warmturn.store.device_pool import DevicePool
from warmturn.store.host import HostTier
from warmturn.telemetry.kv_events import Publisher
from warmturn.telemetry.recorder import Recorder, header_of

log = logging.getLogger(__name__)

# The default for the most tokens in one step.
_CPU_STEP_TOKENS = 512
_GPU_STEP_TOKENS = 4096
_PAGE_TOKENS = 32


class _Budgets(NamedTuple):
    scheduler: SchedulerConfig
    device_bytes: int
    host_bytes: int  # 0 if there is no host tier


def build_loop(
    model: Model | Paired,
    settings: Settings,
    report: Callable[[Answer], None],
    wake: Callable[[], object] = lambda: None,
    page_tokens: int = _PAGE_TOKENS,
    separate_host: bool = False,
    **tuning: Any,
) -> StepLoop:
    """Build the cache, the scheduler and the runner.

    `report` is as for `ModelRunner`, and `wake` as for `StepLoop`. The rest is for tests:
    `separate_host` keeps a host tier on a CPU, and `tuning` overrides fields of `CacheConfig`.
    """
    layout = layout_for(model.spec, page_tokens, settings)
    budgets = _choose_budgets(model, layout, settings, separate_host)
    capacity = budgets.scheduler.capacity
    try:
        pool = DevicePool(layout, capacity.pages, capacity.slots, model.device)
        host = HostTier(budgets.host_bytes, model.device) if budgets.host_bytes else None
    except RuntimeError as error:
        size = format_size(budgets.device_bytes + budgets.host_bytes)
        raise ConfigError(
            f"no room for {size} of cache: lower device_cache or host_cache ({error})"
        ) from error
    tiers = open_tiers(model, settings, pool, host, budgets.host_bytes)

    config = CacheConfig(
        layout,
        model.fingerprint,
        capacity.pages,
        lower=tiers.local_configs,
        remote=tiers.remote_config,
        depth_scale=model.cost.depth_scale,
        drafter_fraction=model.drafter_fraction if isinstance(model, Paired) else {},
        report_events=bool(settings.kv_events),
    )
    config = replace(config, **tuning)
    cache = CacheManager(config, make_policy(settings.policy, config))
    if config.poison:
        pool.poison()
    events = Publisher(settings.kv_events, config) if settings.kv_events else None
    recover(cache, tiers)

    scheduler = Scheduler(budgets.scheduler, cache)
    runner = RunnerClient(ModelRunner(model, pool, tiers.stores, report))
    speculator = None
    if drafter := _make_drafter(model, settings, runner):
        speculator = Speculator(drafter, settings.draft_tokens, scheduler, runner)
    recorder = None
    if settings.record_trace:
        header = header_of(scheduler, settings, on_cpu=model.device.type == "cpu")
        recorder = Recorder(settings.record_trace.expanduser(), header)
    return StepLoop(scheduler, runner, model.vocab_size, wake, speculator, events, recorder)


def check_budgets(config: Config, device_type: str, settings: Settings) -> None:
    """Raise the errors of `build_loop` that the model's config alone decides."""
    context = _context(config.context_length, settings)
    if settings.use_replayssm:
        require_scans(spec_from(config, settings.dtype))
    if settings.device_cache is not None:
        exact = spec_from(config, settings.dtype)
        spec = exact.narrowed(settings.kv_cache_dtype, settings.snapshot_dtype)
        layout = layout_for(spec, _PAGE_TOKENS, settings)
        on_cpu = device_type == "cpu"
        device_bytes = settings.device_cache + (settings.host_cache if on_cpu else 0)
        _capacity(layout, device_bytes, _step_tokens(on_cpu, settings), context, settings)


def _make_drafter(
    model: Model | Paired, settings: Settings, runner: RunnerClient
) -> Drafter | None:
    if isinstance(model, Paired):
        return NetworkDrafter(runner)
    return NgramDrafter() if settings.speculate == "ngram" else None


def _choose_budgets(
    model: Model | Paired, layout: Layout, settings: Settings, separate_host: bool
) -> _Budgets:
    on_cpu = model.device.type == "cpu"
    step_tokens = _step_tokens(on_cpu, settings)
    context = _context(model.context_length, settings)
    host_bytes = settings.host_cache
    device_bytes = settings.device_cache
    if device_bytes is None:
        whole_context = budget_for(layout, settings.max_running, step_tokens, context)
        device_bytes = _default_device_cache(model, host_bytes, whole_context)
    if on_cpu and not separate_host:
        # Both budgets are the same RAM, and one pool needs no copies between them.
        device_bytes += host_bytes
        host_bytes = 0
    capacity = _capacity(layout, device_bytes, step_tokens, context, settings)
    if capacity.context < context:
        log.warning(
            "a device cache of %s holds %d tokens, which limits the model's context of %d. "
            "For more, raise --device-cache",
            format_size(device_bytes),
            capacity.context,
            context,
        )
    config = SchedulerConfig(
        capacity, step_tokens, settings.decode_interval, settings.queue_timeout, settings.scheduling
    )
    return _Budgets(config, device_bytes, host_bytes)


def _step_tokens(on_cpu: bool, settings: Settings) -> int:
    return settings.step_tokens or (_CPU_STEP_TOKENS if on_cpu else _GPU_STEP_TOKENS)


def _context(model_context: int, settings: Settings) -> int:
    context = settings.max_context or model_context
    if context > model_context:
        raise ConfigError(
            f"max_context is {context}, but the model's is {model_context}: lower it, or leave "
            "it out"
        )
    return context


def _capacity(
    layout: Layout, device_bytes: int, step_tokens: int, context: int, settings: Settings
) -> Capacity:
    """Divide the device's budget. Raise if it cannot hold a request, or the context asked for."""
    needed = budget_for(layout, settings.max_running, step_tokens, context)
    enough = f"{ceil_div(needed, 2**20)}MiB"
    try:
        capacity = divide(layout, device_bytes, settings.max_running, step_tokens, context)
    except ConfigError as error:
        raise ConfigError(f"{error}. Raise device_cache: {enough} holds the context") from None
    if settings.max_context and capacity.context < context:
        raise ConfigError(
            f"a device cache of {format_size(device_bytes)} holds {capacity.context} tokens, "
            f"fewer than max_context: lower that, or raise device_cache to {enough}"
        )
    return capacity


def _default_device_cache(model: Model | Paired, host_bytes: int, whole_context: int) -> int:
    device = model.device
    if device.type not in ("cpu", "mps"):
        return gpu_budget(*gpu_memory(device))
    free = free_mps_memory() if device.type == "mps" else free_host_memory()
    # The host budget will come out of the same RAM, but has not been allocated yet.
    return shared_memory_budget(max(0, free - host_bytes), whole_context, model.mapped_bytes)

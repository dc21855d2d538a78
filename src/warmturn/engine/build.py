"""Turns settings into budgets that suit this machine, and those into a working step loop."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from warmturn.cache import CacheConfig, CacheManager, make_policy
from warmturn.core.commands import Answer
from warmturn.core.layer_split import rank_share
from warmturn.core.layout import Layout, ceil_div
from warmturn.engine.drafting.drafters import (
    ConfidentDrafter,
    Drafter,
    NetworkDrafter,
    NgramDrafter,
)
from warmturn.engine.drafting.speculator import Speculator
from warmturn.engine.images import ImageFeeder
from warmturn.engine.loop import StepLoop
from warmturn.engine.overlap import wants_overlap
from warmturn.engine.ranks.member import Budgets, Member, Stage
from warmturn.engine.ranks.team import Team
from warmturn.engine.ranks.team_runner import TeamRunner
from warmturn.engine.runner_client import RunnerClient
from warmturn.engine.tiers import recover
from warmturn.errors import ConfigError
from warmturn.models import Model
from warmturn.models.config import Config
from warmturn.models.shape import spec_from
from warmturn.runner.image_encoder import ImageEncoder, vision_of
from warmturn.runner.scan_buffers import layout_for, require_scans
from warmturn.runner.speculation.paired import Paired
from warmturn.scheduler import Scheduler, SchedulerConfig, divide
from warmturn.scheduler.budget import Capacity, budget_for, with_backups
from warmturn.settings import Settings, format_size
from warmturn.telemetry.kv_events import Publisher
from warmturn.telemetry.recorder import Recorder, header_of

log = logging.getLogger(__name__)

# The default for the most tokens in one step.
_CPU_STEP_TOKENS = 512
_GPU_STEP_TOKENS = 4096
_PAGE_TOKENS = 32

# Runs a stage on every rank, and returns the results.
_Each = Callable[[Stage[Any]], list[Any]]


def build_loop(
    model: Model | Paired,
    settings: Settings,
    report: Callable[[Answer], None],
    wake: Callable[[], object] = lambda: None,
    page_tokens: int = _PAGE_TOKENS,
    separate_host: bool = False,
    team: Team | None = None,
    **tuning: Any,
) -> StepLoop:
    """Build the cache, the scheduler and the runner.

    `report` is as for `ModelRunner`, and `wake` as for `StepLoop`. With several ranks, `model` is
    that of the `team`'s rank 0, and the loop closes the team. The rest is for tests:
    `separate_host` keeps a host tier on a CPU, and `tuning` overrides fields of `CacheConfig`.
    """
    layout = layout_for(model.spec, page_tokens, settings)
    member = team.leader if team else Member(settings, 0, model)
    ranks = team.size if team else 1
    each: _Each = team.each if team else lambda stage: [member.run(stage)]
    overlap = wants_overlap(settings, model.device.type)
    budgets = _choose_budgets(model, layout, settings, separate_host, each, ranks, overlap)
    capacity = budgets.scheduler.capacity
    each(partial(Member.allocate, layout=layout, budgets=budgets))
    tiers = member.tiers

    config = CacheConfig(
        layout,
        model.fingerprint,
        capacity.pages,
        lower=tiers.local_configs,
        remote=tiers.remote_config,
        depth_scale=model.cost.depth_scale,
        drafter_fraction=model.drafter_fraction if isinstance(model, Paired) else {},
        has_image_tags=True,  # even without a tower, since the disk may hold an earlier run's
        report_events=bool(settings.kv_events),
        ranks=ranks,
    )
    config = replace(config, **tuning)
    cache = CacheManager(config, make_policy(settings.policy, config))
    recover(cache, tiers)
    member.report = report
    team_runner = TeamRunner(team, report) if team else None
    each(
        partial(
            Member.start_runner, plan=tiers.plan, config=budgets.scheduler, poison=config.poison
        )
    )
    events = Publisher(settings.kv_events, config) if settings.kv_events else None

    scheduler = Scheduler(budgets.scheduler, cache)
    runner = RunnerClient(team_runner or member.runner)
    speculator = None
    if drafter := _make_drafter(model, settings, runner):
        speculator = Speculator(drafter, settings.draft_tokens, scheduler, runner)
    recorder = None
    if settings.record_trace:
        header = header_of(scheduler, settings, on_cpu=model.device.type == "cpu")
        recorder = Recorder(settings.record_trace.expanduser(), header)
    images = None
    if not isinstance(vision := vision_of(model), str):
        encoder = ImageEncoder(vision.tower, wake)
        images = ImageFeeder(encoder, cache.ledger, budgets.scheduler.longest_span)
    return StepLoop(
        scheduler, runner, model.vocab_size, wake, speculator, events, recorder, overlap, images
    )


def check_budgets(config: Config, device_type: str, settings: Settings) -> None:
    """Raise the errors of `build_loop` that the model's config alone decides."""
    context = _context(config.context_length, settings)
    if settings.use_replayssm:
        require_scans(spec_from(config, settings.dtype))
    if settings.device_cache is not None:
        exact = spec_from(config, settings.dtype, settings.tensor_parallel_size)
        spec = exact.narrowed(settings.kv_cache_dtype, settings.snapshot_dtype)
        layout = layout_for(rank_share(spec, settings.layer_split), _PAGE_TOKENS, settings)
        on_cpu = device_type == "cpu"
        device_bytes = settings.device_cache + (settings.host_cache if on_cpu else 0)
        step_tokens = _step_tokens(on_cpu, settings)
        _capacity(layout, device_bytes, settings.world_size, step_tokens, context, settings)


def _make_drafter(
    model: Model | Paired, settings: Settings, runner: RunnerClient
) -> Drafter | None:
    if isinstance(model, Paired) and model.knows_confidence:
        return ConfidentDrafter(runner, model.most_drafts, model.least_room)
    if isinstance(model, Paired):
        return NetworkDrafter(runner)
    return NgramDrafter() if settings.speculate == "ngram" else None


def _choose_budgets(
    model: Model | Paired,
    layout: Layout,
    settings: Settings,
    separate_host: bool,
    each: _Each,
    ranks: int,
    overlap: bool,
) -> Budgets:
    """The settings' budgets are sums over the ranks, of which each gets an equal share."""
    on_cpu = model.device.type == "cpu"
    step_tokens = _step_tokens(on_cpu, settings)
    context = _context(model.context_length, settings)
    vision = vision_of(model)
    whole_run = 0 if isinstance(vision, str) else vision.longest_whole_run
    longest_span = max(step_tokens, whole_run)
    host_bytes = settings.host_cache
    device_bytes = settings.device_cache
    if device_bytes is None:
        measure = partial(
            Member.default_budget, layout=layout, step_tokens=longest_span, context=context
        )
        device_bytes = min(each(measure)) * ranks
    if on_cpu and not separate_host:
        # Both budgets are the same RAM, and one pool needs no copies between them.
        device_bytes += host_bytes
        host_bytes = 0
    capacity = _capacity(layout, device_bytes, ranks, longest_span, context, settings)
    if capacity.context < context:
        log.warning(
            "a device cache of %s holds %d tokens, which limits the model's context of %d. "
            "For more, raise --device-cache",
            format_size(device_bytes),
            capacity.context,
            context,
        )
    if overlap:
        capacity = with_backups(capacity, layout, longest_span)
    config = SchedulerConfig(
        capacity,
        step_tokens,
        settings.decode_interval,
        settings.queue_timeout,
        settings.scheduling,
        whole_run,
    )
    return Budgets(config, device_bytes // ranks, host_bytes // ranks)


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
    layout: Layout,
    device_bytes: int,
    ranks: int,
    step_tokens: int,
    context: int,
    settings: Settings,
) -> Capacity:
    """Divide a rank's share of the budget. Raise if it cannot hold a request, or the context."""
    needed = budget_for(layout, settings.max_running, step_tokens, context) * ranks
    enough = f"{ceil_div(needed, 2**20)}MiB"
    try:
        capacity = divide(layout, device_bytes // ranks, settings.max_running, step_tokens, context)
    except ConfigError as error:
        shared = "" if ranks == 1 else f", which is the sum over {ranks} ranks"
        advice = f"Raise device_cache{shared}: {enough} holds the context"
        raise ConfigError(f"{error}. {advice}") from None
    if settings.max_context and capacity.context < context:
        raise ConfigError(
            f"a device cache of {format_size(device_bytes)} holds {capacity.context} tokens, "
            f"fewer than max_context: lower that, or raise device_cache to {enough}"
        )
    return capacity

"""Readies a GPU before the first request, and measures the memory that serving needs on it.

Every rank calls these functions together, with the same arguments.
"""

import gc
import logging
import time
from collections import defaultdict
from dataclasses import replace
from itertools import chain

import torch

from warmturn.core.layout import Layout
from warmturn.errors import ConfigError
from warmturn.models import Model
from warmturn.runner.free_memory import gpu_memory
from warmturn.runner.graph_capture import capture_graphs, free_graphs, graph_limits
from warmturn.runner.image_encoder import vision_of
from warmturn.runner.made_up_steps import MadeUpSteps
from warmturn.runner.model_runner import ModelRunner
from warmturn.runner.speculation.paired import Paired
from warmturn.scheduler.budget import Capacity, divide
from warmturn.scheduler.default_budget import gpu_budget
from warmturn.settings import Settings, format_size
from warmturn.store.device_pool import DevicePool

log = logging.getLogger(__name__)

_OUT_OF_MEMORY = "out of memory"  # in the messages of torch, Triton and CUDA


def warm_up(
    runner: ModelRunner,
    model: Model | Paired,
    pool: DevicePool,
    capacity: Capacity,
    settings: Settings,
    step_tokens: int,
) -> None:
    """On a GPU, choose and compile the kernels and capture the graphs, so that no request does.

    Call it before any step or command, since it overwrites pages and slots.
    """
    if model.device.type in ("cpu", "mps", "meta"):
        return
    started = time.monotonic()
    failure = rehearse(runner, model, pool, capacity, settings, step_tokens)
    if failure and _OUT_OF_MEMORY in failure:
        log.warning(
            "the largest step does not fit in the GPU's memory, so large requests will fail: "
            "lower --device-cache or --step-tokens"
        )
    elif failure:
        log.warning("a step failed while warming up, so requests may fail too: %s", failure)
    log.info("warmed up in %.0f s. %s", time.monotonic() - started, describe_kernels(model))


def rehearse(
    runner: ModelRunner,
    model: Model | Paired,
    pool: DevicePool,
    capacity: Capacity,
    settings: Settings,
    step_tokens: int,
) -> str | None:
    """Run every kind of step, and capture the graphs. Return the first step's error, if any."""
    free_graphs(model)
    steps = MadeUpSteps(pool.layout, capacity, step_tokens, model.vocab_size)
    pool.by_page[: steps.pages].zero_()
    for slot in range(steps.sequences):
        pool.restore_state(slot, None)
    kinds = [steps.prefills(), steps.decodes(), steps.scoring()]
    if not isinstance(model, Paired):
        kinds.append(steps.overlapped())
    if isinstance(model, Paired):
        kinds.append(steps.drafts(settings.draft_tokens, True, model.least_room))
    elif settings.speculate:
        kinds.append(steps.drafts(settings.draft_tokens, has_network=False))
    failure = None
    for step in chain(*kinds):
        if failure and not step.removed:
            continue
        failure = runner.execute(step).failure or failure
        if step.defer and not failure and model.ranks.world.rank == 0:
            failure = runner.collect().failure
        if failure and model.ranks.world.size > 1:
            # The other ranks are no longer at the same collective.
            raise ConfigError(
                f"a step failed while warming up: {failure}. If memory ran out, lower "
                "device_cache or step_tokens"
            )
    if not failure and not settings.enforce_eager:
        # The check needs a block for each sequence, besides the one with their history.
        sequences = max(1, steps.blocks - 1)
        limits = graph_limits(pool.layout, sequences, capacity.context, step_tokens)
        capture_graphs(model, pool, runner.memory, steps, limits)
    return failure


def describe_kernels(model: Model | Paired) -> str:
    """Return a line that names the kernels that have been chosen, and the graphs."""
    operators = defaultdict(list)
    for operator, names in model.backend.chosen_kernels().items():
        for name in sorted(names):
            operators[name].append(operator)
    kernels = "; ".join(f"{name} for {', '.join(operators[name])}" for name in sorted(operators))
    sizes = [] if model.backend.graphs is None else model.backend.graphs.sizes
    graphs = f"{len(sizes)}, for up to {sizes[-1]} sequences" if sizes else "none"
    return f"Kernels: {kernels or 'torch'}. Decode graphs: {graphs}"


def profiled_budget(
    model: Model | Paired, layout: Layout, settings: Settings, step_tokens: int, context: int
) -> int:
    """Return the default device cache of this rank's GPU: what the largest steps leave free."""
    free_graphs(model)
    gc.collect()
    free, total = gpu_memory(model.device)
    # The real budget is below `free`, so it has no more slots or context than this. The ranks must
    # make the same steps, so they start from the same figure.
    least_free = int(model.ranks.world.all_gather(torch.tensor([free], device=model.device)).min())
    try:
        most = divide(layout, least_free, settings.max_running, step_tokens, context)
    except ConfigError:
        return least_free  # whoever divides it says how much more is needed
    pages = MadeUpSteps(layout, most, step_tokens, model.vocab_size).pages
    needed = free - _free_at_peak(model, layout, replace(most, pages=pages), settings, step_tokens)
    if not isinstance(vision := vision_of(model), str):
        needed += vision.tower.working_bytes  # it runs at the same time as the steps
    gc.collect()
    torch.accelerator.empty_cache()
    log.info("steps need %s of the GPU's memory, besides weights and cache", format_size(needed))
    return gpu_budget(free, total, needed, layout.state_bytes)


def _free_at_peak(
    model: Model | Paired, layout: Layout, capacity: Capacity, settings: Settings, step_tokens: int
) -> int:
    """Rehearse on a pool of its own. Return the least memory that was free, had it no pool.

    The driver's figure includes what torch does not count: compiled kernels, graphs and NCCL.
    """
    device = model.device
    pool = DevicePool(layout, capacity.pages, capacity.slots, device)
    runner = ModelRunner(model, pool, (), lambda answer: None)
    try:
        torch.accelerator.reset_peak_memory_stats(device)
        failure = rehearse(runner, model, pool, capacity, settings, step_tokens)
        # torch keeps the memory that steps have freed, unless it ran short of it meanwhile.
        peak = torch.accelerator.max_memory_reserved(device)
        given_back = peak - torch.accelerator.memory_reserved(device)
        free, _ = torch.accelerator.get_memory_info(device)
    finally:
        runner.close()
        free_graphs(model)
        # The model may still have views of the pool, which it will never use again.
        for tensor in (pool.by_page, *pool.tensors.values()):
            tensor.untyped_storage().resize_(0)
    if failure and _OUT_OF_MEMORY in failure:
        raise ConfigError(
            f"beside the weights, the GPU has no room for a step of {step_tokens} tokens and "
            f"{capacity.running} sequences: lower step_tokens or max_running, or use quantization"
        )
    return free - given_back + capacity.device_bytes(layout)

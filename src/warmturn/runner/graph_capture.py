"""Captures a model's decode graphs at the start, and checks each against a step without it."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from warmturn.core.layout import Layout
from warmturn.errors import ConfigError, RankError, describe
from warmturn.models import Model
from warmturn.ops.backend import Backend, GraphLimits, Graphs
from warmturn.ops.memory import Memory
from warmturn.ops.ranks import Ranks
from warmturn.runner.capture_verdicts import verdict
from warmturn.runner.made_up_steps import MadeUpSteps
from warmturn.runner.speculation.paired import Paired
from warmturn.store.device_pool import DevicePool

# The batch sizes that get a graph. A batch is padded to the next of them, and a larger one runs
# without a graph, since its launches then take little of its time.
_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 128, 16), *range(128, 513, 32))
# The largest difference that passes, as a share of the logits' spread. A replay that misses an
# input is off by about 1. Rounding is not, even where it makes a router choose another expert.
_TOLERANCE = 0.25


def graph_limits(layout: Layout, sequences: int, context: int, step_tokens: int) -> GraphLimits:
    """Return limits that hold every decode of up to so many sequences."""
    most = min(sequences, _SIZES[-1])
    sizes = (*(size for size in _SIZES if size < most), most)
    window_blocks = layout.window_pages(step_tokens) // max(1, layout.window_columns)
    return GraphLimits(sizes, layout.blocks(context) + 1, window_blocks)


def _backends(model: Model | Paired) -> list[Backend]:
    return model.backends if isinstance(model, Paired) else [model.backend]


def free_graphs(model: Model | Paired) -> None:
    """Let go of the model's graphs, which refer to a pool and to the ranks' collectives."""
    for backend in _backends(model):
        if backend.graphs is not None:
            backend.graphs.clear()


def capture_graphs(
    model: Model | Paired, pool: DevicePool, memory: Memory, steps: MadeUpSteps, limits: GraphLimits
) -> None:
    """Give every rank all of the graphs, or none of them. This overwrites pages and slots."""
    backends = [backend for backend in _backends(model) if backend.may_capture]
    all_graphs = [backend.graphs for backend in backends if backend.graphs is not None]
    if not all_graphs:
        return
    decode = partial(_two_decodes, model, pool, memory, steps)
    problem = _obstacle(model)
    # The largest goes first, so that the others fit in the memory that it has taken.
    for size in reversed(limits.sizes):
        if problem:
            break
        problem = _capture_and_check(model.ranks, all_graphs, limits, partial(decode, size), size)
        problem = verdict(model.ranks, "check", problem)
    if problem:
        for graphs in all_graphs:
            graphs.give_up(problem)


def _capture_and_check(
    ranks: Ranks,
    all_graphs: Sequence[Graphs],
    limits: GraphLimits,
    decode: Callable[[], Tensor],
    size: int,
) -> str | None:
    """Capture the graphs of one size, and return what went wrong, if anything."""
    try:
        expected = decode()
        with ExitStack() as stack:
            for graphs in all_graphs:
                stack.enter_context(graphs.capturing(limits, partial(verdict, ranks, "capture")))
            found = decode()
        differs = _differ(found, expected)
    except (ConfigError, RankError):
        raise  # from a verdict: the ranks are out of step
    except Exception as error:  # CUDA, torch and the libraries each have errors of their own
        return f"the check of a replay failed ({describe(error)})"
    for graphs in all_graphs:
        if graphs.failure:
            return graphs.failure
    return f"a replay of {size} sequences gave other logits than a plain step" if differs else None


def _obstacle(model: Model | Paired) -> str | None:
    """Return why the ranks cannot capture together, if they cannot."""
    world = model.ranks.world
    if world.size == 1:
        return None
    if not world.capturable:
        return "the ranks do not use NCCL"
    # An operator that runs in torch may stop a graph's pass half way. If it did so on only some
    # ranks, the others would wait in a collective. Under LayerSplit only a layer's owner runs it.
    in_torch = sorted(
        operator
        for backend in _backends(model)
        for operator, names in backend.chosen_kernels().items()
        if "torch" in names
    )
    if model.ranks.layers.size > 1:
        return None if world.all_agree(not in_torch) else "some operators have no kernel"
    own = torch.tensor([zlib.crc32(repr(in_torch).encode())], device=model.device)
    return None if (world.all_gather(own) == own).all() else "the ranks have different kernels"


def _two_decodes(
    model: Model | Paired, pool: DevicePool, memory: Memory, steps: MadeUpSteps, size: int
) -> Tensor:
    """Return the logits of a second decode, which depend on all that the first one stored."""
    pool.by_page[: steps.pages].zero_()
    pool.restore_state(0, None)
    history = steps.history()
    model.forward([history], memory)
    for slot in range(size):
        pool.restore_state(slot, None)
    # The lengths differ, so that a length that the capture has frozen would show.
    starts = [0 if sequence % 2 else history.end for sequence in range(size)]
    for done in range(2):
        spans = [steps.span(sequence, start + done, 1) for sequence, start in enumerate(starts)]
        logits = model.forward(spans, memory)
    return logits


def _differ(found: Tensor, expected: Tensor) -> bool:
    is_usable = expected.isfinite().all(1)  # random tokens may overflow float16
    found, expected = found[is_usable], expected[is_usable]
    spread = (expected - expected.mean(1, keepdim=True)).norm()
    return not (found - expected).norm() <= _TOLERANCE * spread  # NaN differs too

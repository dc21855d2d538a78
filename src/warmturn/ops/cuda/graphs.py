"""Runs decode steps as CUDA graphs, one for each of a few batch sizes."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from warmturn.errors import describe
from warmturn.ops.backend import GraphLimits, Network, Verdict
from warmturn.ops.batch import Batch, HostPlan
from warmturn.ops.cuda.capture import (
    Capturer,
    Forward,
    HostSyncDetector,
    NotCapturable,
    cuda_capturer,
)
from warmturn.ops.cuda.graph_inputs import GraphInputs

log = logging.getLogger(__name__)


@dataclass
class _Graph:
    """The graph of one batch size."""

    replay: Forward | None = None
    host_plans: dict[Hashable, HostPlan] = field(default_factory=dict)
    hidden: Tensor | None = None  # where a replay leaves `Batch.hidden`, if the network sets that


class _GraphSet:
    """Owns the graphs that run in one `Memory`, and the buffers that they share."""

    def __init__(self, example: Batch, limits: GraphLimits, capture: Capturer) -> None:
        self.limits = limits
        self.inputs = GraphInputs(example, limits)
        self.graphs: dict[int, _Graph] = {}  # by batch size
        self._device = example.device
        self._capture = capture
        # All graphs write their logits here. With a large vocabulary, one each would be gigabytes.
        self._logits: Tensor | None = None

    def capture(self, size: int, network: Network) -> None:
        """Add a graph. This runs the network several times, on padding, which changes no state."""
        graph = _Graph()

        def forward() -> None:
            batch = self.inputs.batch(size, graph.host_plans)
            logits = network(batch)
            if self._logits is None:
                self._logits = logits.new_empty(max(self.limits.sizes), logits.shape[1])
            self._logits[:size] = logits
            graph.hidden = batch.hidden

        self.inputs.send([], size)
        forward()  # here operators may still choose their kernels, and add their plans
        with HostSyncDetector(self._device):
            forward()
        graph.replay = self._capture(forward)
        self.graphs[size] = graph

    def replay(self, size: int, batch: Batch) -> Tensor:
        """Return the batch's logits. They are a copy, since the next replay overwrites them."""
        graph = self.graphs[size]
        assert graph.replay is not None
        assert self._logits is not None
        spans = batch.spans
        self.inputs.send(spans, size, batch.fed)
        for plan in graph.host_plans.values():
            plan.refresh(spans)
        graph.replay()
        if graph.hidden is not None:
            batch.hidden = graph.hidden[: len(spans)].clone()
        wanted = [row for row, span in enumerate(spans) if span.logits]
        if len(wanted) == len(spans):
            return self._logits[: len(spans)].clone()
        return self._logits[batch.indices(wanted)]


class DecodeGraphs:
    """Implements `Graphs`. It owns one network's graphs, and the reason if it can have none."""

    def __init__(self, new_capturer: Callable[[torch.device], Capturer] = cuda_capturer) -> None:
        """`new_capturer` is called once for each new set of graphs."""
        self._new_capturer = new_capturer
        self._set: _GraphSet | None = None
        self._capturing: tuple[GraphLimits, Verdict] | None = None
        self.failure: str | None = None

    @property
    def sizes(self) -> list[int]:
        return sorted(self._set.graphs) if self._set else []

    @contextmanager
    def capturing(
        self, limits: GraphLimits, verdict: Verdict = lambda problem: problem
    ) -> Iterator[None]:
        self._capturing = (limits, verdict)
        try:
            yield
        finally:
            self._capturing = None

    def clear(self) -> None:
        self._set = None

    def give_up(self, reason: str) -> None:
        if self.failure is None:
            log.warning("decoding falls back to running without CUDA graphs: %s", reason)
            self.failure = reason
        self.clear()

    def run(self, batch: Batch, network: Network) -> Tensor | None:
        """Return the step's logits, or None, with no state changed, if it has to run eagerly."""
        if self.failure is not None or not _is_plain_decode(batch):
            return None
        if self._capturing:
            limits, verdict = self._capturing
            # NCCL requires that all ranks replay a collective, or that none does.
            if problem := verdict(self._capture(batch, network, limits)):
                self.give_up(problem)
        if self._set is None or not self._set.inputs.can_hold(batch):
            return None
        size = self._set.limits.size_for(len(batch.spans))
        return self._set.replay(size, batch) if size in self._set.graphs else None

    def _capture(self, batch: Batch, network: Network, limits: GraphLimits) -> str | None:
        """Capture the batch's graph, unless it has one. Return what went wrong, if anything."""
        size = limits.size_for(len(batch.spans))
        try:
            if self._set is None:
                self._set = _GraphSet(batch, limits, self._new_capturer(batch.device))
            if size and size not in self._set.graphs:
                self._set.capture(size, network)
        except NotCapturable as error:
            return str(error)
        except Exception as error:  # CUDA, torch and each library have errors of their own
            log.debug("a capture failed", exc_info=True)
            return f"the capture failed ({describe(error)})"
        return None


def _is_plain_decode(batch: Batch) -> bool:
    """Return whether a graph can hold the batch: one text token a sequence, and no drafts."""
    if batch.tape is not None or batch.has_images:
        return False
    return all(len(span.tokens) == 1 for span in batch.spans)

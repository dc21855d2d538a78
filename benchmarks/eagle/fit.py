"""The training loop."""

import logging
from collections.abc import Iterator, Sequence

import torch

from benchmarks.eagle.corpus import Rows, grouped
from benchmarks.eagle.head import Head
from benchmarks.eagle.objective import Objective
from benchmarks.eagle.soap import Soap

log = logging.getLogger(__name__)

BATCH_ROWS = 1536
_RATE = 2e-3
_WEIGHT_DECAY = 0.25
_WARM_UP_STEPS = 20
_DECAYING_SHARE = 0.8  # the rate falls to zero over this last share of the steps
_CHECKPOINT_STEPS = 200


def fit(
    head: Head, objective: Objective, conversations: Sequence[Rows], epochs: int
) -> Iterator[None]:
    """Train the head in place. Yield whenever a checkpoint is due, and at the end."""
    parameters = [*head.parameters(), *objective.parameters()]
    optimisers = [Soap(parameter, _WEIGHT_DECAY) for parameter in parameters]
    groups = [
        group for epoch in range(epochs) for group in grouped(conversations, BATCH_ROWS, epoch)
    ]
    losses = []
    for step, group in enumerate(groups, 1):
        loss = objective(head, Rows.joined(group))
        loss.backward()
        losses.append(loss.item())
        left = 1 - (step - 1) / len(groups)
        rate = _RATE * min(step / _WARM_UP_STEPS, 1, left / _DECAYING_SHARE)
        for optimiser in optimisers:
            optimiser.step(rate)
        if step % _CHECKPOINT_STEPS == 0 or step == len(groups):
            log.info("step %d of %d: loss %.3f", step, len(groups), torch.tensor(losses).mean())
            losses = []
            yield

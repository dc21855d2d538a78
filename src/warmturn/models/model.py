"""A loaded model, and its one operation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn

from warmturn.core.spec import StateSpec
from warmturn.core.step import Span
from warmturn.models.shape import Cost
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch, Redo
from warmturn.ops.memory import Memory


@dataclass(frozen=True, eq=False)
class Model:
    """Holds weights and no state: all of that is in the `Memory` given to `forward`."""

    spec: StateSpec
    device: torch.device
    dtype: torch.dtype
    vocab_size: int
    context_length: int
    # State may pass between two models only if their fingerprints are equal.
    fingerprint: str
    weight_bytes: int
    cost: Cost
    backend: Backend
    network: nn.Module = field(repr=False)

    @torch.inference_mode()
    def forward(
        self, spans: Sequence[Span], memory: Memory, tape: list[Redo] | None = None
    ) -> Tensor:
        """Advance each span's state, and return float32 logits [sum(span.logits), vocab]."""
        if not spans:
            return torch.empty(0, self.vocab_size, dtype=torch.float32, device=self.device)
        return self.backend.step(Batch(spans, memory, self.device, tape), self.run)

    def run(self, batch: Batch) -> Tensor:
        network: Any = self.network
        if hasattr(network, "trunk"):
            batch.hidden = network.trunk(batch, network.get_input_embeddings()(batch.tokens))
            return cast(Tensor, network.lm_head(batch.hidden[batch.wanted]))
        logits: Tensor = network(
            input_ids=batch.tokens[None],
            position_ids=batch.positions[None],
            logits_to_keep=batch.wanted,
            use_cache=False,
            batch=batch,
            backend=self.backend,
        ).logits
        return logits[0].float()

"""A loaded model, and its forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn

from warmturn.core.spec import StateSpec
from warmturn.core.step import Span
from warmturn.models.checkpoint.packed import PackedCache
from warmturn.models.shape import Cost
from warmturn.models.vision.bidirectional import BidirectionalBackend
from warmturn.models.vision.inputs import ImageInputs, by_frequency
from warmturn.models.vision.loading import NO_TOWER, Vision
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch, Overrides, Redo
from warmturn.ops.memory import Memory
from warmturn.ops.ranks import ALONE, Ranks
from warmturn.store.names import ModelName


@dataclass(frozen=True, eq=False)
class Model:
    """Owns the weights. All KV and recurrent state is in the `Memory` that `forward` is given."""

    spec: StateSpec  # the state that it needs
    device: torch.device
    dtype: torch.dtype
    vocab_size: int
    context_length: int
    # Cached state may pass between two models only if their fingerprints are equal.
    fingerprint: str
    weight_bytes: int
    cost: Cost
    backend: Backend
    # transformers' model, with its layers replaced by ones that call `backend`.
    network: nn.Module = field(repr=False)
    packed_cache: PackedCache | None = field(default=None, repr=False)
    name: ModelName | None = None  # for people, who cannot tell a model by its fingerprint
    # With several ranks, this is one rank's share, and they must all call `forward` together.
    ranks: Ranks = ALONE
    # What makes features of images, or why nothing does. Every rank can read features in a span.
    vision: Vision | str = NO_TOWER

    @property
    def mapped_bytes(self) -> int:
        """The weights that are mapped from files. The system reports their memory as free."""
        return self.packed_cache.mapped_bytes if self.packed_cache else 0

    @torch.inference_mode()
    def forward(
        self,
        spans: Sequence[Span],
        memory: Memory,
        tape: list[Redo] | None = None,
        fed: Tensor | None = None,
    ) -> Tensor:
        """Advance each span's state, and return float32 logits [sum(span.logits), vocab].

        If `tape` is a list, each update of recurrent state appends a function that redoes it.
        A span's token -1 - i stands for `fed[i]`, which only the device knows yet.
        """
        if not spans:
            return torch.empty(0, self.vocab_size, dtype=torch.float32, device=self.device)
        # OpenMP counts threads for each calling thread. torch hands its own count on to a thread
        # only when that thread first asks for it, which the native kernels do not do.
        torch.get_num_threads()
        return self.backend.step(Batch(spans, memory, self.device, tape, fed), self.run)

    def run(self, batch: Batch) -> Tensor:
        """Return the batch's logits, computed directly and never by replaying a captured graph."""
        network: Any = self.network
        images = None
        if batch.has_images:
            images = ImageInputs(batch, network.config.hidden_size, self.dtype)
        if hasattr(network, "fused_decoder"):
            return self._run_fused(batch, images)
        backend: Backend | BidirectionalBackend = self.backend
        if images is None:
            inputs = {"input_ids": batch.tokens[None], "position_ids": batch.rotary_positions[None]}
        else:
            inputs = images.arguments(network)
            if images.are_bidirectional:
                backend = BidirectionalBackend(self.backend, network.config)
        # transformers sees the packed tokens as one sequence, and passes `batch` and `backend`
        # down to the layers that replace its own.
        logits: Tensor = network(
            **inputs,
            logits_to_keep=batch.logit_rows,
            use_cache=False,
            batch=batch,
            backend=backend,
        ).logits
        return logits[0].float()

    def _run_fused(self, batch: Batch, images: ImageInputs | None) -> Tensor:
        network: Any = self.network
        if images is not None:
            embedded = images.embed(network)
            positions = by_frequency(images.positions(), network)
            batch.overrides = Overrides(positions, images.deep_stack())
        else:
            embedded = network.get_input_embeddings()(batch.tokens)
            if any(span.rotary_shift for span in batch.spans):
                batch.overrides = Overrides(by_frequency(batch.rotary_positions, network))
        return cast(Tensor, network.lm_head(network.fused_decoder(batch, embedded)))

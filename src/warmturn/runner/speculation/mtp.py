"""A checkpoint's multi-token-prediction heads, as a draft network.

From the target's hidden state for one token and the embedding of the next, the first head predicts
the token after that. Each further head reads the hidden states of the head before it in the same
way, and so predicts one token further ahead. Qwen3.5 has one head, and Step has three.

A pair's KV is kept at the later token's position, so that it depends on that token's prefix alone.
The last hidden state that each head will need is a part of recurrent state. The first token is
paired with zeros.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from warmturn.core.spec import Part, StateClass, StateSpec
from warmturn.models.fingerprint import narrow_fingerprint
from warmturn.models.formats import open_checkpoint
from warmturn.models.model import Model
from warmturn.models.prediction_heads import Head, find_heads
from warmturn.models.taps import tap_layers
from warmturn.ops.batch import Batch

_HIDDEN = "hidden"


def require_head(path: Path) -> None:
    """Raise if the model has no head. This reads no matrix."""
    find_heads(open_checkpoint(path))


class PredictionHead:
    """Implements `DraftNetwork`. It owns the heads, and shares the target's embedding."""

    disturbs_state = False
    mapped_bytes = 0  # the target counts them, since the two share a back end

    def __init__(self, path: Path, target: Model, kv_cache_dtype: str = "auto") -> None:
        checkpoint = open_checkpoint(path)
        stored = find_heads(checkpoint)
        self._heads = [Head(each, index, target, path) for index, each in enumerate(stored)]
        self.weight_bytes = sum(head.weight_bytes for head in self._heads)
        self.spec = _spec_of(self._heads).narrowed(kv_cache_dtype)
        self.fingerprint = narrow_fingerprint("mtp 1", self.spec)  # stored keys depend on it
        self._backend = target.backend
        self._target: Any = target.network
        if stored[0].takes_normed:
            _keep_normed_output(self._target)
        else:
            tap_layers(target, [checkpoint.config.text.num_hidden_layers])
        # As a convolution, these taps give each token the hidden state of the one before.
        width = self._heads[0].width
        self._delay = torch.tensor([[1.0], [0.0]], device=target.device).repeat(1, width)

    def follow(self, batch: Batch, hidden: Tensor | None) -> None:
        assert hidden is not None
        embedded = self._target.get_input_embeddings()(batch.tokens)
        for index, head in enumerate(self._heads):
            hidden = head.run(batch, embedded, self._delayed(batch, index, hidden))

    def guess(self, batch: Batch, carried: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """`carried` is [spans, heads, width], with an input for each head that has yet to guess.

        The first of those heads guesses now. The later ones run too, since their own guesses will
        attend to this token. Once only the last head is left, it goes on from its own output.
        """
        if carried is None:
            slots = batch.indices([span.slot for span in batch.spans])
            kept = [batch.memory.tensors[index, _HIDDEN] for index in range(len(self._heads))]
            carried = torch.stack([states[slots, 0] for states in kept], 1)
        heads = self._heads[-carried.shape[1] :]
        embedded = self._target.get_input_embeddings()(batch.tokens)
        outputs = [
            head.run(batch, embedded, before)
            for head, before in zip(heads, carried.unbind(1), strict=True)
        ]
        handed_on = outputs[:-1] if len(heads) > 1 else outputs
        return heads[0].logits(outputs[0]), torch.stack(handed_on, 1)

    def _delayed(self, batch: Batch, index: int, hidden: Tensor) -> Tensor:
        """Return each token's predecessor's hidden state, and keep the last one for a head."""
        if batch.tape is not None:
            kept = hidden.clone()
            batch.tape.append(lambda again, rows: self._delayed(again, index, kept[rows]))
        states = batch.memory.tensors[index, _HIDDEN]
        return self._backend.conv(batch, states, hidden, self._delay, None)


def _spec_of(heads: list[Head]) -> StateSpec:
    parts: list[Part] = []
    for index, head in enumerate(heads):
        parts += head.spec.parts
        parts.append(Part(index, _HIDDEN, StateClass.RECURRENT, (1, head.width), "float32"))
    return StateSpec(tuple(parts), max(head.spec.window for head in heads))


def _keep_normed_output(network: Any) -> None:
    """Have each forward pass leave its hidden states, after the final norm, in `batch.hidden`."""

    def keep(module: object, args: object, kwargs: dict[str, Any], output: Any) -> None:
        kwargs["batch"].hidden = output.last_hidden_state[0]

    network.base_model.register_forward_hook(keep, with_kwargs=True)
    if fused_decoder := getattr(network, "fused_decoder", None):
        fused_decoder.keeps_hidden = True

"""The two steps that make transformers' model into one rank's share."""

from collections import Counter
from functools import partial
from typing import Any, assert_never

import torch
from torch import nn

from warmturn.models.families import Family
from warmturn.models.sharding.attention import (
    cut_attention,
    cut_compressed_attention,
    cut_latent_attention,
)
from warmturn.models.sharding.matrices import keep_outputs
from warmturn.models.sharding.mlps import cut_experts, cut_mixture, cut_mlp
from warmturn.models.sharding.modules import ShardedEmbedding, ShardedHead, add_up_output
from warmturn.models.sharding.parts import Kind, LayerPart, layer_parts
from warmturn.models.sharding.recurrent import (
    cut_delta_net,
    cut_kimi_delta,
    cut_mamba2,
    cut_short_conv,
)
from warmturn.models.sharding.share import Share
from warmturn.models.sharding.sizes import require_divisible
from warmturn.ops.backend import Backend
from warmturn.ops.ranks import Group
from warmturn.ops.weights import RowNumbers

_STATELESS = (Kind.MLP, Kind.EXPERTS, Kind.MIXTURE)


class Sharding:
    """Cuts a model before its matrices are read, and joins the ranks once they have been.

    In between, it is an ordinary model with fewer heads and narrower MLPs, whose modules may be
    replaced with others under the same names. With a group of one, all this does nothing.
    """

    def __init__(self, hf_model: Any, family: Family, group: Group, backend: Backend) -> None:
        """Raise ConfigError if the group cannot divide the model. This needs no weights yet."""
        if group.size > 1:
            require_divisible(hf_model, family, group.size)
        self._hf_model = hf_model
        self._family = family
        self._share = Share(group, backend)
        self._is_alone = group.size == 1
        self._partial_outputs: list[tuple[int, str]] = []  # each as its layer and its name there
        self._embeddings: dict[str, int] = {}  # the rows that a rank has, by the module's name
        self._vocab_size: int | None = None  # if the head is cut

    def cut_layers(self, *, only_stateful: bool = False) -> None:
        """Cut the decoder layers. The parts with state can be cut without any weights attached."""
        if self._is_alone:
            return
        # Counted by kind, since a family may have its experts in only every second layer.
        turns: Counter[Kind] = Counter()
        for part in list(layer_parts(self._hf_model, self._family)):
            if not (only_stateful and part.kind in _STATELESS):
                layer = self._hf_model.base_model.layers[part.layer]
                setattr(layer, part.name, _cut(part, self._share, turns[part.kind]))
                turns[part.kind] += 1
                self._partial_outputs.append((part.layer, part.name))

    def cut_vocabulary(self) -> None:
        """Cut the embeddings and the output head."""
        if self._is_alone:
            return
        head = self._hf_model.lm_head
        whole = head.weight
        self._vocab_size = head.out_features
        keep_outputs(head, self._padded_rows(head.out_features))
        module: Any
        for name, module in self._hf_model.named_modules():
            if isinstance(module, nn.Embedding):
                rows = self._rows(module.num_embeddings)
                weight: Any = module.weight  # an unread `Weight`, and not yet a tensor
                module.weight = head.weight if weight is whole else weight.take(rows)
                self._embeddings[name] = len(rows)

    def join(self) -> None:
        """Add the collectives. This comes last, since replacing a module would lose its hook."""
        hf_model = self._hf_model
        group = self._share.group
        for layer, name in self._partial_outputs:
            part = hf_model.base_model.layers[layer].get_submodule(name)
            part.register_forward_hook(partial(add_up_output, group))
        for name, count in self._embeddings.items():
            embedding = ShardedEmbedding(hf_model.get_submodule(name), count, group)
            hf_model.set_submodule(name, embedding)
        if self._vocab_size is not None:
            hf_model.lm_head = ShardedHead(hf_model.lm_head, self._vocab_size, group)

    def _rows(self, vocab_size: int) -> RowNumbers:
        """As `_padded_rows`, but a range if the rank has no padding, since a table may be huge."""
        tokens = self._share.tokens(vocab_size)
        return tokens if tokens.stop <= vocab_size else self._padded_rows(vocab_size)

    def _padded_rows(self, vocab_size: int) -> torch.Tensor:
        """Return the rank's rows of a vocabulary. Copies of the last one serve as padding."""
        tokens = self._share.tokens(vocab_size)
        return torch.arange(tokens.start, tokens.stop).clamp_(max=vocab_size - 1)


def _cut(part: LayerPart, share: Share, turn: int) -> Any:
    """Return the module that computes the rank's part of this one's output."""
    module = part.module
    match part.kind:
        case Kind.MLP:
            return cut_mlp(module, share, turn)
        case Kind.EXPERTS:
            return cut_experts(module, share, turn)
        case Kind.MIXTURE:
            cut_mixture(module, share, turn)
        case Kind.ATTENTION:
            cut_attention(module, share)
        case Kind.LATENT_ATTENTION:
            cut_latent_attention(module, share)
        case Kind.COMPRESSED_ATTENTION:
            cut_compressed_attention(module, share)
        case Kind.DELTA_NET:
            cut_delta_net(module, share)
        case Kind.KIMI_DELTA:
            cut_kimi_delta(module, share)
        case Kind.MAMBA2:
            cut_mamba2(module, share)
        case Kind.SHORT_CONV:
            cut_short_conv(module, share)
        case _:
            assert_never(part.kind)
    return module

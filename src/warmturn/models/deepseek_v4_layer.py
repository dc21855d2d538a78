"""DeepSeek V4's decoder layer: attention and experts, joined by hyper-connections."""

from typing import Any

from torch import Tensor

from warmturn.models.advice import damaged
from warmturn.models.hyper_connections import HyperConnection
from warmturn.ops.backend import Backend


class DeepseekV4Layer:
    """The forward pass of one of DeepSeek V4's decoder layers."""

    def __init__(self, layer: Any, backend: Backend) -> None:
        if layer.mlp.is_hash:
            _check_experts_by_token(layer.mlp.gate)
        self._layer = layer
        self._to_attention = HyperConnection(layer.attn_hc, backend)
        self._to_experts = HyperConnection(layer.ffn_hc, backend)

    def __call__(self, hidden_states: Tensor, input_ids: Tensor, **arguments: object) -> Tensor:
        layer = self._layer
        streams = hidden_states[0]
        x, mixing = self._to_attention.read(streams)
        attended, _ = layer.self_attn(layer.input_layernorm(x[None]), **arguments)
        streams = HyperConnection.write(streams, attended[0], mixing)
        x, mixing = self._to_experts.read(streams)
        # The first layers choose their experts by the token's id.
        update = layer.mlp(layer.post_attention_layernorm(x[None]), input_ids=input_ids)
        return HyperConnection.write(streams, update[0], mixing)[None]


def _check_experts_by_token(router: Any) -> None:
    """A hash router's table comes from the checkpoint, and the kernels trust what is in it."""
    lowest, highest = router.tid2eid.aminmax()
    if lowest < 0 or highest >= router.num_experts:
        raise damaged(f"tid2eid names an expert that is not among the {router.num_experts}")

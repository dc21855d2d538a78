"""Fuses MLPs, routers, and the gate of a shared expert."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from warmturn.models.fusing.joining import Joined
from warmturn.models.layers import is_empty_linear
from warmturn.ops.backend import Backend
from warmturn.ops.blocks import Routing
from warmturn.ops.elementwise import Elementwise, GateFunction

# By the class of an activation.
_FUNCTIONS: dict[str, GateFunction] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}
# These compute `down_proj(act_fn(gate_proj(x)) * up_proj(x))`.
_GATED_MLPS = (
    "DeepseekV32MLP",
    "DeepseekV3MLP",
    "Gemma3MLP",
    "Gemma4TextMLP",
    "Gemma4UnifiedTextMLP",
    "Glm4MoeMLP",
    "GlmMoeDsaMLP",
    "KimiLinearMLP",
    "LaraMiniMLP",
    "LlamaMLP",
    "Ministral3MLP",
    "MinistralMLP",
    "MistralMLP",
    "Qwen2MLP",
    "Qwen3_5MLP",
    "Qwen3_5MoeMLP",
    "Qwen3MLP",
    "Qwen3MoeMLP",
    "Qwen3NextMLP",
    "Qwen3VLMoeTextMLP",
    "Qwen3VLTextMLP",
    "Qwen4ExpTextMLP",
)
_SOFTMAX_ROUTERS = (
    "GptOssTopKRouter",
    "GraniteMoeHybridTopKRouter",
    "LaraMiniTopKRouter",
    "MixtralTopKRouter",
    "Qwen3_5MoeTopKRouter",
    "Qwen3MoeTopKRouter",
    "Qwen3NextTopKRouter",
    "Qwen3VLMoeTextTopKRouter",
    "Qwen4ExpTextTopKRouter",
)
# These have a bias and groups of experts.
_GROUPED_ROUTERS = (
    "DeepseekV32TopkRouter",
    "DeepseekV3TopkRouter",
    "Glm4MoeTopkRouter",
    "Glm5NextTextTopkRouter",
    "GlmMoeDsaTopkRouter",
    "KimiLinearTopkRouter",
    "NemotronHTopkRouter",
)
# These have a bias and no groups. The first two are given it as an argument.
_SIGMOID_ROUTERS = ("Lfm2MoeTopKRouter", "MiniMaxM2TopKRouter", "Step3p7TopKRouter")
_FLOAT32_ROUTERS = (*_GROUPED_ROUTERS, "LaraMiniTopKRouter")
_WITH_GATED_SHARED_EXPERT = (
    "Qwen3_5MoeSparseMoeBlock",
    "Qwen3NextSparseMoeBlock",
    "Qwen4ExpTextSparseMoeBlock",
)


def fuse_mlp(module: Any, backend: Backend) -> None:
    name = type(module).__name__
    function: GateFunction | None
    if name in _GATED_MLPS:
        *up_names, down_name = "gate_proj", "up_proj", "down_proj"
        function = _FUNCTIONS.get(type(module.act_fn).__name__)
    elif name in ("Lfm2MLP", "Lfm2MoeMLP"):
        *up_names, down_name = "w1", "w3", "w2"
        function = "silu"
    else:
        return
    if function is None or is_empty_linear(getattr(module, down_name)):
        return
    project = Joined(module, up_names, backend)
    ops = backend.elementwise

    def forward(x: Tensor) -> Tensor:
        gate, up = project(x.reshape(-1, x.shape[-1]))
        inner = ops.gate(up[:, None], gate[:, None], function)[:, 0]
        out: Tensor = getattr(module, down_name)(inner)
        return out.view(x.shape)

    module.forward = forward


def fuse_router(module: Any, backend: Backend) -> None:
    name = type(module).__name__
    if name not in (*_SOFTMAX_ROUTERS, *_GROUPED_ROUTERS, *_SIGMOID_ROUTERS):
        return
    # A softmax over the chosen experts' logits is a normalised softmax over all of them.
    routing = Routing(
        experts=len(module.weight),
        top_k=module.top_k,
        uses_sigmoid=name not in _SOFTMAX_ROUTERS,
        normalises=bool(getattr(module, "norm_topk_prob", True)),
        scale=getattr(module, "routed_scaling_factor", 1.0),
        bias=getattr(module, "e_score_correction_bias", None),
    )
    if name in _GROUPED_ROUTERS:
        routing = replace(routing, groups=module.num_group, top_groups=module.topk_group)
        if not _has_room(routing):
            return
    weight = module.weight.float() if name in _FLOAT32_ROUTERS else module.weight
    logit_bias = getattr(module, "bias", None)
    module.forward = partial(_route, backend.elementwise, weight, logit_bias, routing)


def _has_room(routing: Routing) -> bool:
    """Return whether the chosen groups are equal, and have enough experts for a token."""
    if not routing.groups or not routing.top_groups or routing.experts % routing.groups:
        return False
    group_size = routing.experts // routing.groups
    return group_size > 1 and routing.top_k <= group_size * routing.top_groups


def _route(
    ops: Elementwise,
    weight: Tensor,
    logit_bias: Tensor | None,
    routing: Routing,
    x: Tensor,
    score_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    logits = F.linear(x.reshape(-1, x.shape[-1]).to(weight.dtype), weight, logit_bias)
    if score_bias is not None:
        routing = replace(routing, bias=score_bias)
    return logits, *ops.route(logits, routing)


def fuse_mixture(module: Any, backend: Backend) -> None:
    if type(module).__name__ in _WITH_GATED_SHARED_EXPERT:
        module.forward = partial(_run_mixture, backend.elementwise, module)


def _run_mixture(ops: Elementwise, block: Any, hidden_states: Tensor) -> Tensor:
    x = hidden_states[0]
    _, weights, chosen = block.gate(x)
    routed = block.experts(x, chosen, weights)
    shared, gate = block.shared_expert(x), block.shared_expert_gate(x)
    return ops.gate(shared[:, None], gate[:, None], "sigmoid", routed[:, None]).view(1, *x.shape)

"""Replaces the attention, linear layers and experts of transformers' model with a back end's."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface

from warmturn.models.advice import unsupported
from warmturn.models.families import Family
from warmturn.models.invariance import make_batch_invariant
from warmturn.ops.backend import AT_LEAST_INT8, UNQUANTIZED, Backend
from warmturn.ops.batch import Batch
from warmturn.ops.libc import release_freed_memory
from warmturn.ops.reference.experts import Activation, Formula
from warmturn.ops.reference.linear import EmbeddingTable, Grouped, Projection, direct

# Arguments that transformers passes down to attention, and that do not affect its result.
_IGNORED_ARGUMENTS = frozenset({"position_ids", "use_cache", "cache"})
# Routers, compressors, and the gates of recurrent layers and of indexers: small and sensitive.
NEVER_QUANTISED = re.compile(
    r"(^|\.)(gate|router|shared_expert_gate|in_proj_(a|b|ba)|[bg]_proj|[fg]_[ab]_proj|weights_proj"
    r"|block_inject_weight|compressor\.(indexer\.)?(kv|gate)_proj)(\.|$)"
)
# By the name of an activation's class: the formula that a kernel can use in its place.
_FORMULAS: dict[str, Formula] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUTanh": "gelu tanh",
    "ReLUSquaredActivation": "relu squared",
}


def kv_layer(attention: Any) -> int:
    """Return the index of the layer whose KV pages an attention module reads.

    That is its own, unless it shares an earlier layer's KV, as Gemma 4's last layers do.
    transformers gives such a layer the earlier one's new keys and values, so it is harmless that
    they are stored a second time.
    """
    if not vars(attention).get("is_kv_shared_layer"):
        return int(attention.layer_idx)
    config = attention.config
    unshared_types = config.layer_types[: -config.num_kv_shared_layers]
    return max(layer for layer, kind in enumerate(unshared_types) if kind == attention.layer_type)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    batch: Batch,
    backend: Backend,
    scaling: float,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    """Run attention on the back end. transformers calls this as its attention function.

    `batch` and `backend` arrive as keyword arguments of the model's forward pass. `s_aux` holds
    attention sinks. An unknown argument that is set raises, since ignoring it could be wrong.
    """
    for name, given in (others | {"attention_mask": mask}).items():
        if name not in _IGNORED_ARGUMENTS and (isinstance(given, Tensor) or given):
            raise unsupported(f"attention with the argument {name!r} is not supported")
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    out = backend.attention(
        batch, kv_layer(module), q, k, v, scale=scaling, window=sliding_window or 0, sinks=s_aux
    )
    return out[None], None


class Linear(nn.Module):
    """Replaces an `nn.Linear` with a back end's projection."""

    def __init__(self, project: Projection) -> None:
        super().__init__()
        self.project = project

    def forward(self, x: Tensor) -> Tensor:
        return self.project(x)


class Embedding(nn.Module):
    """Replaces an `nn.Embedding` with a back end's table, which a tied output head may share."""

    def __init__(self, hf_embedding: Any, table: EmbeddingTable, dtype: torch.dtype) -> None:
        super().__init__()
        self.table = table
        self.dtype = dtype
        scale = getattr(hf_embedding, "embed_scale", None)  # Gemma scales its embeddings
        self.scale: Tensor | None = None if scale is None else scale.to(dtype)

    def forward(self, tokens: Tensor) -> Tensor:
        rows = self.table.rows(tokens).to(self.dtype)
        return rows if self.scale is None else rows * self.scale


class Experts(nn.Module):
    """Replaces a layer's routed experts with a back end's mixture."""

    def __init__(self, hf_experts: Any, backend: Backend) -> None:
        super().__init__()
        up_name = "gate_up_proj" if hf_experts.has_gate else "up_proj"
        up = self._take_weights(hf_experts, up_name, backend)
        down = self._take_weights(hf_experts, "down_proj", backend)
        self.mix = backend.mixture(up, _activation_of(hf_experts), down)

    @staticmethod
    def _take_weights(hf_experts: Any, name: str, backend: Backend) -> Grouped:
        weights = getattr(hf_experts, name)
        # The back end may repack the weights. The activation can keep transformers' module alive,
        # so remove them from it, or they would be in memory twice.
        delattr(hf_experts, name)
        biases = getattr(hf_experts, f"{name}_bias") if hf_experts.has_bias else None
        if isinstance(weights, Tensor) and hf_experts.is_transposed:
            weights = weights.mT
        return backend.experts(weights, biases)

    def forward(self, x: Tensor, chosen: Tensor, routing_weights: Tensor) -> Tensor:
        """Return the weighted sum of each token's experts. The last two are [tokens, top k]."""
        return self.mix(x, chosen, routing_weights)


def _activation_of(hf_experts: Any) -> Activation:
    if type(hf_experts).__name__ == "GptOssExperts":
        alpha, limit = hf_experts.alpha, hf_experts.limit
        return Activation(hf_experts._apply_gate, True, "clamped swiglu", alpha, limit)
    if hasattr(hf_experts, "swiglu_limit"):  # glm5_next has a clamp that no kernel's formula has
        return Activation(hf_experts._apply_gate, True)
    act_fn = hf_experts.act_fn
    formula = "silu" if act_fn is F.silu else _FORMULAS.get(type(act_fn).__name__)
    if getattr(hf_experts, "limit", None) is not None:
        formula = None  # these experts clamp their gates, and no kernel's formula does
    function = hf_experts._apply_gate if hf_experts.has_gate else act_fn
    return Activation(function, hf_experts.has_gate, formula)


def is_experts(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts")


def is_empty_linear(module: nn.Module) -> bool:
    """Return whether it has no weights for a back end, as in a shared expert of width 0."""
    return isinstance(module, nn.Linear) and 0 in module.weight.shape


def _is_matrix(module: nn.Module) -> bool:
    if isinstance(module, Experts):
        return False  # it has been replaced already
    return isinstance(module, (nn.Linear, nn.Embedding)) or is_experts(module)


def small_weight_bytes(hf_model: nn.Module) -> int:
    """Return the bytes of the parameters that are not matrices for a back end to hold."""
    total = 0
    for module in hf_model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if not _is_matrix(module) or name.endswith("bias"):
                total += weight.nbytes
    return total


def replace_mixers(hf_model: nn.Module, family: Family, backend: Backend) -> None:
    """Replace the recurrent layers and latent attention that `family.mixers` lists."""
    for name, module in list(hf_model.named_modules()):
        if replacement := family.mixers.get(type(module).__name__.removeprefix(family.prefix)):
            hf_model.set_submodule(name, replacement(module, backend))


def replace_stateless(hf_model: Any, backend: Backend, dtype: torch.dtype) -> None:
    """Replace the linear layers, experts and embeddings. The back end reads their weights."""
    _replace_head(hf_model, backend, dtype)
    names = [name for name, module in hf_model.named_modules() if _is_matrix(module)]
    for name in names:
        module = hf_model.get_submodule(name)
        replacement: nn.Module
        if is_empty_linear(module):
            empty = torch.empty(module.weight.shape, dtype=dtype, device=backend.device)
            replacement = Linear(direct(empty, module.bias))
        elif isinstance(module, nn.Linear):
            least_bits = UNQUANTIZED if NEVER_QUANTISED.search(name) else 0
            project = backend.projection(module.weight, module.bias, least_bits=least_bits)
            replacement = Linear(project)
        elif isinstance(module, nn.Embedding):
            replacement = Embedding(module, backend.embedding(module.weight), dtype)
        else:
            replacement = Experts(module, backend)
        hf_model.set_submodule(name, replacement)
    release_freed_memory()
    make_batch_invariant(hf_model, backend)


def _replace_head(hf_model: Any, backend: Backend, dtype: torch.dtype) -> None:
    head = hf_model.lm_head
    embedding = hf_model.get_input_embeddings()
    tied = head.weight is embedding.weight
    project = backend.projection(head.weight, head.bias, tied=tied, least_bits=AT_LEAST_INT8)
    hf_model.lm_head = Linear(project)
    if tied:
        assert isinstance(project, EmbeddingTable)
        name = next(name for name, module in hf_model.named_modules() if module is embedding)
        hf_model.set_submodule(name, Embedding(embedding, project, dtype))


def replace_attention(hf_model: Any) -> None:
    """Make the model's attention layers call `_attend`."""
    # No mask function is registered under this name, so transformers builds no attention mask.
    AttentionInterface.register("warmturn", _attend)
    hf_model.config._attn_implementation = "warmturn"
    # A config that was saved in training may ask for these, which only the training loss needs.
    hf_model.config.output_router_logits = False

"""Puts a stock model's attention, projections and experts on a back end."""

import re
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from warmturn.errors import ModelError
from warmturn.models.families import Family
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.ops.libc import release_freed_memory
from warmturn.ops.reference.linear import Grouped, Projection, Table

# Arguments that reach attention from the trunk, and have no bearing on its result.
_PASSED_ALONG = frozenset({"position_ids", "use_cache", "cache"})
# Routers and recurrent layers' gates: small, and an error in them changes much.
_NEVER_QUANTISED = re.compile(
    r"(^|\.)(gate|router|shared_expert_gate|in_proj_(a|b|ba)|b_proj|[fg]_[ab]_proj)(\.|$)"
)


def kv_layer(attention: Any) -> int:
    """The layer whose pages it reads. One that borrows KV is given the lender's new keys and
    values too, so storing them again changes nothing."""
    if not vars(attention).get("is_kv_shared_layer"):
        return int(attention.layer_idx)
    config = attention.config
    owners = config.layer_types[: -config.num_kv_shared_layers]
    return max(layer for layer, kind in enumerate(owners) if kind == attention.layer_type)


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
    for name, given in (others | {"attention_mask": mask}).items():
        if name not in _PASSED_ALONG and (isinstance(given, Tensor) or given):
            raise ModelError(f"attention with the argument {name!r} is not supported")
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    out = backend.attention(
        batch, kv_layer(module), q, k, v, scale=scaling, window=sliding_window or 0, sinks=s_aux
    )
    return out[None], None


class Linear(nn.Module):
    def __init__(self, project: Projection) -> None:
        super().__init__()
        self.project = project

    def forward(self, x: Tensor) -> Tensor:
        return self.project(x)


class Embedding(nn.Module):
    """Reads a tied embedding out of the output head, which holds the only copy."""

    def __init__(self, stock: Any, table: Table) -> None:
        super().__init__()
        self.table = table
        scale = getattr(stock, "embed_scale", None)  # Gemma's
        self.scale: Tensor | None = None if scale is None else scale.to(stock.weight.dtype)

    def forward(self, tokens: Tensor) -> Tensor:
        rows = self.table.rows(tokens)
        return rows if self.scale is None else rows * self.scale


class Experts(nn.Module):
    """Sorts the tokens by expert, and runs all the chosen experts as one grouped product."""

    def __init__(self, stock: Any, backend: Backend) -> None:
        super().__init__()
        self.activate = stock._apply_gate if stock.has_gate else stock.act_fn
        self.up = self._take(stock, "gate_up_proj" if stock.has_gate else "up_proj", backend)
        self.down = self._take(stock, "down_proj", backend)

    @staticmethod
    def _take(stock: Any, name: str, backend: Backend) -> Grouped:
        weights = getattr(stock, name)
        delattr(stock, name)  # the back end may keep them in a layout of its own
        biases = getattr(stock, f"{name}_bias") if stock.has_bias else None
        return backend.experts(weights.mT if stock.is_transposed else weights, biases)

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        experts, order = chosen.flatten().sort(stable=True)
        inner = self.activate(self.up(x[order // chosen.shape[1]], experts))
        by_token: Tensor = self.down(inner, experts)[order.argsort()].unflatten(0, chosen.shape)
        return (by_token * shares[..., None]).sum(1).to(x.dtype)


def is_experts(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts")


def _is_matrix(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_experts(module)


def replace_mixers(stock: nn.Module, family: Family, backend: Backend) -> None:
    for name, module in list(stock.named_modules()):
        if mixer := family.mixers.get(type(module).__name__.removeprefix(family.prefix)):
            stock.set_submodule(name, mixer(module, backend))


def replace_stateless(stock: Any, backend: Backend) -> None:
    # Hold names only, so that each old weight is freed as soon as it is replaced.
    for name in [name for name, each in stock.named_modules() if _is_matrix(each)]:
        module = stock.get_submodule(name)
        if name == "lm_head":
            _replace_head(stock, backend)
        elif isinstance(module, nn.Linear):
            bits = 16 if _NEVER_QUANTISED.search(name) else 0
            project = backend.projection(module.weight, module.bias, least_bits=bits)
            stock.set_submodule(name, Linear(project))
        else:
            stock.set_submodule(name, Experts(module, backend))
        del module
        release_freed_memory()


def _replace_head(stock: Any, backend: Backend) -> None:
    head, embedding = stock.lm_head, stock.get_input_embeddings()
    tied = head.weight is embedding.weight
    project = backend.projection(head.weight, head.bias, tied=tied, least_bits=8)
    stock.lm_head = Linear(project)
    if tied and isinstance(project, Table):
        name = next(name for name, module in stock.named_modules() if module is embedding)
        stock.set_submodule(name, Embedding(embedding, project))


def replace_attention(stock: Any) -> None:
    # transformers builds no mask for an implementation that has registered no mask function.
    AttentionInterface.register("warmturn", _attend)
    stock.config._attn_implementation = "warmturn"

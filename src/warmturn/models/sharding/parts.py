"""Finds the parts of a model's decoder layers. Each takes the hidden state, and adds to it."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import nn

from warmturn.models.advice import unsupported
from warmturn.models.compressed import CompressedAttention
from warmturn.models.families import Family
from warmturn.models.glm5_next import BoundedDelta, PooledLatentAttention
from warmturn.models.kimi import KimiDelta
from warmturn.models.latent import LatentAttention, RotaryLatentAttention
from warmturn.models.layers import is_experts
from warmturn.models.mixers import DeltaNet, InterleavedDeltaNet, Mamba2, ScaledMamba2, ShortConv
from warmturn.models.ngrams import PerLayerEmbedding
from warmturn.models.qwen4_exp import GroupSparseAttention
from warmturn.models.sparse import GlmSparseAttention, SparseLatentAttention


class Kind(Enum):
    ATTENTION = auto()
    LATENT_ATTENTION = auto()
    COMPRESSED_ATTENTION = auto()
    DELTA_NET = auto()
    KIMI_DELTA = auto()
    MAMBA2 = auto()
    SHORT_CONV = auto()
    MLP = auto()
    EXPERTS = auto()  # on their own, as in Gemma 4
    MIXTURE = auto()  # a router with its experts, and perhaps a shared expert


# Subclasses are listed too, since a new one may arrange its weights in another way.
_MIXER_KINDS: dict[type, Kind | None] = {
    LatentAttention: Kind.LATENT_ATTENTION,
    RotaryLatentAttention: Kind.LATENT_ATTENTION,
    # Every rank keeps the whole indexer, and so chooses the same positions.
    SparseLatentAttention: Kind.LATENT_ATTENTION,
    GlmSparseAttention: Kind.LATENT_ATTENTION,
    PooledLatentAttention: Kind.LATENT_ATTENTION,
    GroupSparseAttention: Kind.ATTENTION,
    CompressedAttention: Kind.COMPRESSED_ATTENTION,
    DeltaNet: Kind.DELTA_NET,
    InterleavedDeltaNet: Kind.DELTA_NET,
    KimiDelta: Kind.KIMI_DELTA,
    BoundedDelta: Kind.KIMI_DELTA,
    Mamba2: Kind.MAMBA2,
    ScaledMamba2: Kind.MAMBA2,
    ShortConv: Kind.SHORT_CONV,
    PerLayerEmbedding: None,  # it stays whole, but for its table, which is cut as any embedding is
}


class LayerPart(NamedTuple):
    layer: int
    name: str  # its attribute in the decoder layer
    kind: Kind
    module: Any


def layer_parts(hf_model: Any, family: Family) -> Iterator[LayerPart]:
    """Yield the parts that can be cut. Every rank keeps the others, such as norms, whole."""
    for index, layer in enumerate(hf_model.base_model.layers):
        for name, module in layer.named_children():
            if kind := _kind_of(module, family):
                yield LayerPart(index, name, kind, module)


def _kind_of(module: nn.Module, family: Family) -> Kind | None:
    class_name = type(module).__name__.removeprefix(family.prefix)
    if mixer := family.mixers.get(class_name):
        if mixer not in _MIXER_KINDS:
            raise unsupported(f"{type(module).__name__} layers cannot be divided among ranks")
        return _MIXER_KINDS[mixer]
    if class_name == family.attention:
        return Kind.ATTENTION
    if is_experts(module):
        return Kind.EXPERTS
    if hasattr(module, "experts"):
        return Kind.MIXTURE
    return Kind.MLP if class_name.endswith("MLP") else None

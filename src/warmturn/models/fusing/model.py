"""Goes through a model, and fuses each module that can be."""

from typing import Any

from warmturn.models.fusing.attention import fuse_attention
from warmturn.models.fusing.decoder import fuse_decoder_layers
from warmturn.models.fusing.mlps import fuse_mixture, fuse_mlp, fuse_router
from warmturn.models.fusing.norms import fuse_gated_norm, fuse_norm
from warmturn.models.fusing.recurrent import fuse_recurrent
from warmturn.ops.backend import Backend

_FUSERS = (
    fuse_norm,
    fuse_gated_norm,
    fuse_attention,
    fuse_mlp,
    fuse_router,
    fuse_mixture,
    fuse_recurrent,
)


def fuse_layers(hf_model: Any, backend: Backend) -> None:
    """Call this after the mixers have been replaced, and before any matrix is read."""
    if not backend.fuses_elementwise:
        return
    for module in list(hf_model.modules()):
        _fix_frequencies(module)
        for fuse in _FUSERS:
            fuse(module, backend)
    fuse_decoder_layers(list(hf_model.base_model.layers), backend)


def _fix_frequencies(module: Any) -> None:
    """Keep a rotary embedding from reading the largest position on the host.

    Two types do so to change their frequencies, but only past the context that warmturn serves.
    The frequencies have been computed, and nothing else depends on the type's name.
    """
    if type(module).__name__.endswith("RotaryEmbedding"):
        kinds = module.rope_type
        module.rope_type = dict.fromkeys(kinds, "default") if isinstance(kinds, dict) else "default"

"""Makes transformers' own modules give a token the same bits in any batch.

warmturn's modules ask `Backend.batch_invariant` for each function that needs it. transformers'
call torch directly, so the whole module is wrapped. A wrapper slows every torch call inside it,
which is why it goes around these few and not around the model.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from warmturn.models.deepseek_v4_layer import DeepseekV4Layer
from warmturn.models.glm5_next import Glm5NextLayer
from warmturn.ops.backend import Backend

_ACTIVATION_PACKAGES = ("transformers.activations", "torch.nn.modules.activation")
# The other classes that call an activation function or a product themselves.
# tests/models/test_invariance.py fails for a family with one that is missing here.
_CLASS_NAME_ENDINGS = (
    "Router",
    "RMSNormGated",
    "DeepseekV4HyperHead",
    "Glm5NextTextHyperHead",  # for its mean over an outer dimension
    # These have a sigmoid gate.
    "Glm5NextTextForgetGate",
    "Qwen3NextAttention",
    "Qwen3NextSparseMoeBlock",
    "Qwen3_5Attention",
    "Qwen3_5MoeAttention",
    "Qwen3_5MoeSparseMoeBlock",
    "Qwen4ExpTextGatedResidual",
    "Qwen4ExpTextSparseMoeBlock",
    "Step3p7Attention",
)


def make_batch_invariant(module: nn.Module, backend: Backend) -> None:
    """Wrap the modules that need it, from `module` down."""
    kind = type(module)
    if kind.__name__ == "DeepseekV4DecoderLayer":
        module.forward = DeepseekV4Layer(module, backend)
    elif kind.__name__ == "Glm5NextTextDecoderLayer":
        module.forward = Glm5NextLayer(module, backend)
    if kind.__module__ in _ACTIVATION_PACKAGES or kind.__name__.endswith(_CLASS_NAME_ENDINGS):
        module.forward = backend.batch_invariant(module.forward)
    elif kind.__name__ in ("Lfm2MLP", "Lfm2MoeMLP") and not backend.fuses_elementwise:
        module.forward = partial(_run_lfm2_mlp, module, backend.batch_invariant(F.silu))
    else:
        for child in module.children():
            make_batch_invariant(child, backend)


def _run_lfm2_mlp(mlp: Any, silu: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Its own forward calls `F.silu`, and a wrapper around all of it would slow its products."""
    out: Tensor = mlp.w2(silu(mlp.w1(x)) * mlp.w3(x))
    return out

"""The model families that warmturn serves.

This is an allowlist, because another family can run without an error and give wrong logits. Add a
family only together with its test against transformers, in tests/support/tiny.py.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from warmturn.errors import ModelError
from warmturn.models.compressed import CompressedAttention
from warmturn.models.deepseek_v4_config import deepseek_v4_config
from warmturn.models.glm5_next import BoundedDelta, PooledLatentAttention
from warmturn.models.kimi import KimiDelta
from warmturn.models.kimi_config import kimi_text_config
from warmturn.models.latent import LatentAttention, RotaryLatentAttention
from warmturn.models.mixers import (
    DeltaNet,
    InterleavedDeltaNet,
    Mamba2,
    ScaledMamba2,
    ShortConv,
    StatefulLayer,
)
from warmturn.models.ngrams import PerLayerEmbedding
from warmturn.models.qwen4_exp import GroupSparseAttention, require_indexer
from warmturn.models.sparse import GlmSparseAttention, SparseLatentAttention
from warmturn.models.step_config import step_text_config


@dataclass(frozen=True)
class Family:
    """Says where a family's parts are in transformers' modelling code, and what replaces them."""

    # The start of its class names: transformers has a `{prefix}ForCausalLM`.
    prefix: str
    # The values that its config's `layer_types` may have, besides "full_attention".
    layer_types: tuple[str, ...] = ()
    # Its recurrent and latent attention classes, without the prefix, and what replaces each.
    mixers: Mapping[str, type[StatefulLayer]] = field(default_factory=dict)
    # Patterns that rename a multimodal checkpoint's text weights, if transformers has none for it.
    renames: Mapping[str, str] = field(default_factory=dict)
    # A `model_type` whose rules for weights apply after its own, for another stored layout.
    other_layout: str | None = None
    # Its attention class, without the prefix.
    attention: str = "Attention"
    # What its RMS norms add to their weights: 1 if they scale by `1 + weight`, and else 0. Set it
    # only if `fused.py` can run the family's layers, since that is what turns fusing on.
    norm_offset: float | None = None
    # Fields of its published configs that transformers ignores, each with the one value that its
    # modelling code implements. A config with another value is refused.
    assumed: Mapping[str, object] = field(default_factory=dict)
    # If transformers has no `{prefix}ForCausalLM`: the `model_type` of the multimodal model that
    # holds its `{prefix}TextModel`.
    wrapper: str | None = None
    # Turns a parsed config.json into one that transformers reads rightly, or refuses it.
    translate: Callable[[Mapping[str, Any]], dict[str, Any]] | None = None


_SLIDING = "sliding_attention"
_LINEAR = "linear_attention"
_QWEN3_5 = Family("Qwen3_5", (_LINEAR,), {"GatedDeltaNet": DeltaNet}, norm_offset=1)
_QWEN3_5_MOE = replace(_QWEN3_5, prefix="Qwen3_5Moe")
_UNWRAP_TEXT = {
    r"^language_model\.model\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
    r"^model\.language_model\.": "model.",
}
_GEMMA3 = Family("Gemma3", (_SLIDING,), renames=_UNWRAP_TEXT)
_GEMMA4 = Family("Gemma4", (_SLIDING,), renames=_UNWRAP_TEXT, attention="TextAttention")
_GEMMA4_UNIFIED = replace(_GEMMA4, prefix="Gemma4Unified")
_QWEN3_VL = Family("Qwen3VL", attention="TextAttention", norm_offset=0, wrapper="qwen3_vl")
_QWEN3_VL_MOE = replace(_QWEN3_VL, prefix="Qwen3VLMoe", wrapper="qwen3_vl_moe")
_SMOLVLM = Family(
    "Llama",
    renames={r"^model\.text_model\.": "model."},
    norm_offset=0,
    assumed={"model_type": "llama"},  # the wrapper takes a text config of any type
)
_MINIMAX_M2 = Family(
    "MiniMaxM2",
    norm_offset=0,
    assumed={
        "qk_norm_type": "per_layer",
        "scoring_func": "sigmoid",
        "shared_intermediate_size": 0,
        "sliding_window": None,
        "use_qk_norm": True,
        "use_routing_bias": True,
    },
)
_KIMI_LINEAR = Family(
    "KimiLinear",
    (_LINEAR,),
    {"DeltaAttention": KimiDelta, "Attention": LatentAttention},
    renames=_UNWRAP_TEXT,
    assumed={"moe_layer_freq": 1, "moe_router_activation_func": "sigmoid"},
    translate=kimi_text_config,
)
_STEP = Family(
    "Step3p7",
    (_SLIDING,),
    # Its experts are published as stacks, but quantisation tools may store them one by one.
    renames={r"\.moe\.experts\.": ".mlp.experts."},
    other_layout="qwen2_moe",
    assumed={
        "att_impl_type": "GQA",
        "gating": True,
        "moe_router_activation": "sigmoid",
        "norm_expert_weight": True,
        "scoring_func": "sigmoid",
        "zero_centered": True,
    },
    wrapper="step3p7",
    translate=step_text_config,
)
_DEEPSEEK_ROUTING = {"moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_DEEPSEEK_V3 = Family(
    "DeepseekV3",
    mixers={"Attention": RotaryLatentAttention},
    renames=_UNWRAP_TEXT,
    # Kimi K2.5 wraps a text config, which could be of any type.
    assumed=_DEEPSEEK_ROUTING | {"model_type": "deepseek_v3"},
)
_DEEPSEEK_V32 = Family(
    "DeepseekV32",
    ("indexed_attention",),
    {"Attention": SparseLatentAttention},
    assumed=_DEEPSEEK_ROUTING | {"rope_interleave": True, "indexer_rope_interleave": False},
)
_GLM_MOE_DSA = Family(
    "GlmMoeDsa",
    ("indexed_attention",),
    {"Attention": GlmSparseAttention},
    assumed=_DEEPSEEK_ROUTING | {"rope_interleave": True, "indexer_rope_interleave": True},
)
_DEEPSEEK_V4 = Family(
    "DeepseekV4",
    (_SLIDING, "compressed_sparse_attention", "heavily_compressed_attention"),
    {"Attention": CompressedAttention},
    assumed={
        "attention_bias": False,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "num_key_value_heads": 1,
        "topk_method": "noaux_tc",
    },
    translate=deepseek_v4_config,
)
_GLM5_NEXT = Family(
    "Glm5Next",
    (_LINEAR, "indexed_attention"),
    {"TextLinearAttention": BoundedDelta, "TextAttention": PooledLatentAttention},
    attention="TextAttention",
    assumed=_DEEPSEEK_ROUTING | {"mhc": True},
    wrapper="glm5_next",
)
_QWEN4_EXP = Family(
    "Qwen4Exp",
    (_LINEAR, "indexed_attention"),
    {
        "TextGatedDeltaNet": DeltaNet,
        "TextAttention": GroupSparseAttention,
        "TextPLELayer": PerLayerEmbedding,
    },
    attention="TextAttention",
    translate=require_indexer,
)
# These attention classes read their window from the config, and every layer has it.
_WINDOW_IN_CONFIG = ("MistralAttention", "Ministral3Attention", "MixtralAttention")

# The keys are the `model_type` of config.json.
FAMILIES = {
    "deepseek_v4": _DEEPSEEK_V4,
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V32,
    "falcon_h1": Family("FalconH1", ("hybrid",), {"Mixer": ScaledMamba2}),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "gemma4_unified": _GEMMA4_UNIFIED,
    "gemma4_unified_text": _GEMMA4_UNIFIED,
    "glm4_moe": Family("Glm4Moe", norm_offset=0),
    "glm5_next": _GLM5_NEXT,
    "glm5_next_text": _GLM5_NEXT,
    "glm_moe_dsa": _GLM_MOE_DSA,
    "gpt_oss": Family("GptOss", (_SLIDING,)),
    "granitemoehybrid": Family("GraniteMoeHybrid", (_LINEAR,), {"MambaLayer": Mamba2}),
    "idefics3": _SMOLVLM,
    "kimi_k2": replace(_DEEPSEEK_V3, translate=lambda raw: {**raw, "model_type": "deepseek_v3"}),
    "kimi_k25": _DEEPSEEK_V3,
    "kimi_linear": _KIMI_LINEAR,
    "lara_mini": Family("LaraMini", (_SLIDING, _LINEAR), {"GatedDeltaNet": DeltaNet}),
    "lfm2": Family("Lfm2", ("conv",), {"ShortConv": ShortConv}),
    "lfm2_moe": Family("Lfm2Moe", ("conv",), {"ShortConv": ShortConv}),
    "llama": Family("Llama", norm_offset=0),
    "minimax_m2": _MINIMAX_M2,
    "ministral": Family("Ministral", (_SLIDING,), renames=_UNWRAP_TEXT, norm_offset=0),
    "ministral3": Family("Ministral3", renames=_UNWRAP_TEXT),
    "mistral": Family("Mistral", renames=_UNWRAP_TEXT, norm_offset=0),
    "mixtral": Family("Mixtral", norm_offset=0),
    "nemotron_h": Family("NemotronH", (_LINEAR, "mlp", "moe"), {"Mamba2Mixer": Mamba2}),
    "qwen2": Family("Qwen2", (_SLIDING,), norm_offset=0),
    "qwen3": Family("Qwen3", (_SLIDING,), norm_offset=0),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5_MOE,
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_moe": Family("Qwen3Moe", norm_offset=0),
    "qwen3_next": Family(
        "Qwen3Next", (_LINEAR,), {"GatedDeltaNet": InterleavedDeltaNet}, norm_offset=1
    ),
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL_MOE,
    "qwen3_vl_moe_text": _QWEN3_VL_MOE,
    "qwen3_vl_text": _QWEN3_VL,
    "qwen4_exp": _QWEN4_EXP,
    "qwen4_exp_text": _QWEN4_EXP,
    "smolvlm": _SMOLVLM,
    "step3p5": _STEP,
    "step3p7": _STEP,
}


def family_of(model_type: object) -> Family:
    """Return the family of a `model_type`, or raise ModelError with the supported ones."""
    if isinstance(model_type, str) and model_type in FAMILIES:
        return FAMILIES[model_type]
    names = ", ".join(name for name in FAMILIES if not name.endswith("_text"))
    raise ModelError(
        f"the model family {model_type!r} is not supported; these are: {names}. "
        "Choose a model whose config.json has one of them as its model_type"
    )


def text_model_type(config: Mapping[str, Any]) -> object:
    """Return the `model_type` that says which family a parsed config.json belongs to."""
    model_type = config.get("model_type")
    text = config.get("text_config")
    if model_type == "mistral3":  # a multimodal wrapper around any of Mistral's text models
        return text.get("model_type", "mistral") if isinstance(text, dict) else "mistral"
    if model_type == "deepseek_ref" and config.get("architectures") == ["DeepseekV4ForCausalLM"]:
        return "deepseek_v4"
    if model_type == "mistral" and "layer_types" in config:  # transformers reads it so too
        return "ministral"
    if model_type == "kimi_k3":  # a multimodal wrapper that transformers does not have
        return "kimi_linear"
    return model_type


def query_heads(attention: Any) -> int:
    """Return an attention module's number of heads. Step's differs between types of layer."""
    return int(getattr(attention, "num_heads", None) or attention.config.num_attention_heads)


def sliding_window(attention: Any) -> int:
    """Return the length of an attention module's sliding window, or 0 for full attention."""
    owner = attention.config if type(attention).__name__ in _WINDOW_IN_CONFIG else attention
    return getattr(owner, "sliding_window", None) or 0

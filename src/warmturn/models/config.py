"""Reads a checkpoint's config, and refuses what warmturn would serve wrongly."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast, get_args

import transformers

from warmturn.core.spec import DType
from warmturn.errors import ConfigError, ModelError
from warmturn.models.families import Family, family_of

_DTYPES = get_args(DType)
# The frequencies of the last two change with the sequence's length, but only past a threshold.
_ROTARY = ("default", "linear", "llama3", "yarn", "proportional", "dynamic", "longrope")


@dataclass(frozen=True)
class Config:
    family: Family
    # transformers' config of the text model, without any multimodal wrapper.
    text: Any
    saved_dtype: str
    quantization: str | None
    context_length: int

    @property
    def stock_class(self) -> Any:
        return getattr(transformers, f"{self.family.prefix}ForCausalLM")

    def dtype(self, asked: str) -> DType:
        if asked == "auto":
            return cast(DType, self.saved_dtype if self.saved_dtype in _DTYPES else "float32")
        if asked not in _DTYPES:
            raise ConfigError(f"dtype must be auto, {', '.join(_DTYPES)}, not {asked!r}")
        return cast(DType, asked)

    def require_loadable(self) -> None:
        """Quantised weights stop a load, though the config still tells the state's shape."""
        if self.quantization and (self.quantization, self.text.model_type) != ("mxfp4", "gpt_oss"):
            raise ModelError(
                f"checkpoints quantised with {self.quantization!r} are not supported: "
                "use the model's unquantised checkpoint"
            )


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    if not isinstance(value, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return value


def read_config(path: Path) -> Config:
    raw = read_json(path)
    family = family_of(raw.get("model_type"))
    try:
        outer: Any = transformers.CONFIG_MAPPING[raw["model_type"]].from_json_file(path)
    except Exception as error:  # each config class raises what it likes
        raise ModelError(f"{path} is not a valid {raw['model_type']} config: {error}") from error
    text = outer.get_text_config()
    text.tie_word_embeddings = bool(outer.tie_word_embeddings)
    _check_task(raw.get("architectures") or [])
    _check_attention(text, family)
    quantization = _take_quantization(outer) or _take_quantization(text)
    dtype = text.dtype or outer.dtype or ("bfloat16" if quantization else "float32")
    saved = str(dtype).removeprefix("torch.")
    return Config(family, text, saved, quantization, _context_length(text))


def _take_quantization(config: Any) -> str | None:
    settings = vars(config).pop("quantization_config", None)
    if not settings:
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    return str(method or "an unnamed method")


def _check_task(architectures: list[str]) -> None:
    for name in map(str, architectures):
        if name.endswith(("Classification", "QuestionAnswering")):
            raise ModelError(f"{name} does not generate text")


def _check_attention(text: Any, family: Family) -> None:
    # With "vision", only the tokens of an image see ahead.
    bidirectional = getattr(text, "use_bidirectional_attention", None) or "vision"
    if bidirectional != "vision" or not getattr(text, "is_causal", True):
        raise ModelError("bidirectional attention is not supported: its history cannot be cached")
    if getattr(text, "attn_logit_softcapping", None):
        raise ModelError("attention with attn_logit_softcapping is not supported")
    if not getattr(text, "mla_use_nope", True):
        raise ModelError("latent attention with rotation (mla_use_nope: false) is not supported")
    if getattr(text, "num_kv_shared_layers", 0) >= text.num_hidden_layers:
        raise ModelError("num_kv_shared_layers leaves no layer with KV of its own to share")
    for kind in getattr(text, "layer_types", None) or ():
        if kind != "full_attention" and kind not in family.layers:
            raise ModelError(f"{kind!r} layers are not supported in {text.model_type} models")
        if kind == "sliding_attention" and (text.sliding_window or 0) < 1:
            raise ModelError("the config has sliding_attention layers but no sliding_window")


def _context_length(text: Any) -> int:
    """The longest sequence in which a token's rotation does not depend on what follows it."""
    length = int(text.max_position_embeddings)
    settings = getattr(text, "rope_parameters", None) or {}
    for rotary in [each for each in settings.values() if isinstance(each, dict)] or [settings]:
        kind = rotary.get("rope_type", "default")
        if kind not in _ROTARY:
            raise ModelError(f"rotary embeddings of type {kind!r} are not supported")
        if kind == "longrope":
            length = min(length, rotary["original_max_position_embeddings"])
    return length

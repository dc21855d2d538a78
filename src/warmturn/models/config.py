"""Reads a checkpoint's config, and refuses what warmturn would serve wrongly."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import Any, cast, get_args

import torch
import transformers
from transformers.utils.generic import ContextManagers

from warmturn.core.spec import DType
from warmturn.errors import ConfigError, ModelError
from warmturn.models.advice import damaged, unreadable, unsupported
from warmturn.models.causal_lm import causal_lm_class
from warmturn.models.families import Family, family_of, text_model_type

_DTYPES = get_args(DType)
# With the last two, the frequencies change once a sequence passes some length. `_context_length`
# ends the context there, since cached keys would no longer be valid.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional", "dynamic", "longrope")

# transformers patches torch for the whole process while it builds or initialises a model, so two
# threads must not do that at once.
BUILDING = Lock()


@dataclass(frozen=True)
class Config:
    """What warmturn needs from a checkpoint's config.json."""

    family: Family
    # transformers' config of the text model, without any multimodal wrapper.
    text: Any
    saved_dtype: str
    # The method with which the checkpoint itself is quantised. This is not `--quantization`.
    quantization: str | None
    context_length: int
    # What the fingerprint covers in place of `text`, if fields that only images depend on have been
    # added to that. So a GGUF model's state of text has the same keys with a projector and without.
    keyed_text: Any = None

    @property
    def hf_class(self) -> Any:
        """transformers' class for the text model."""
        if self.family.wrapper:
            return causal_lm_class(self.family.prefix, self.family.wrapper)
        return getattr(transformers, f"{self.family.prefix}ForCausalLM")

    def dtype(self, requested: str) -> DType:
        """Return the type to run in. "auto" is the checkpoint's if supported, and else float32."""
        if requested == "auto":
            return cast(DType, self.saved_dtype if self.saved_dtype in _DTYPES else "float32")
        if requested not in _DTYPES:
            raise ConfigError(f"dtype must be auto, {', '.join(_DTYPES)}, not {requested!r}")
        return cast(DType, requested)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise unreadable(f"cannot read {path}: {error}") from error
    if not isinstance(value, dict):
        raise damaged(f"{path} does not hold a JSON object")
    return value


def read_config(path: Path) -> Config:
    """Return the config in a config.json, or raise ModelError if the model is not supported."""
    return parse_config(read_json(path), path)


def parse_config(raw: dict[str, Any], path: Path) -> Config:
    """Return the config that a config.json would describe. `path` is only for messages."""
    model_type = text_model_type(raw)
    family = family_of(model_type)
    config_type: Any = raw["model_type"] if "text_config" in raw else model_type
    try:
        if family.translate:
            raw = family.translate(raw)
            config_type = raw["model_type"]
        config_class: Any = transformers.CONFIG_MAPPING[config_type]
        # transformers writes an infinity to JSON in a notation of its own.
        outer = config_class(**config_class._decode_special_floats(copy.deepcopy(raw)))
    except ModelError:
        raise
    except Exception as error:  # config classes raise errors of many types
        raise unreadable(f"{path} is not a valid {raw['model_type']} config: {error}") from error
    text = outer.get_text_config()
    text.tie_word_embeddings = bool(getattr(outer, "tie_word_embeddings", False))
    _check_task(raw.get("architectures") or [])
    _check_attention(text, family)
    _check_assumed(text, family)
    quantization = _pop_quantization(outer) or _pop_quantization(text)
    default_dtype = "bfloat16" if quantization else "float32"
    saved_dtype = str(text.dtype or outer.dtype or default_dtype).removeprefix("torch.")
    return Config(family, text, saved_dtype, quantization, _context_length(text))


def meta_model(config: Config, dtype: torch.dtype = torch.float32) -> Any:
    """Return transformers' model on the meta device, where its weights have shapes and no data."""
    text = copy.deepcopy(config.text)
    text.dtype = dtype
    text._attn_implementation = "eager"
    text._experts_implementation = "eager"
    try:
        contexts = config.hf_class.get_init_context(dtype, False, False, False)
        with BUILDING, ContextManagers(contexts):
            return config.hf_class(text)
    except Exception as error:  # sizes that do not fit together raise errors of many types
        raise unsupported(f"the config does not describe a valid model: {error}") from error


def _pop_quantization(config: Any) -> str | None:
    """Remove the quantisation settings from a transformers config, and return their method."""
    settings = vars(config).pop("quantization_config", None)
    if not settings:
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    return str(method or "an unnamed method")


def _check_task(architectures: list[str]) -> None:
    for name in map(str, architectures):
        if name.endswith(("Classification", "QuestionAnswering")):
            raise unsupported(f"{name} does not generate text")


def _check_assumed(text: Any, family: Family) -> None:
    for name, assumed in family.assumed.items():
        given = getattr(text, name, assumed)
        if given != assumed:
            raise unsupported(f"{text.model_type} models with {name}: {given!r} are not supported")


def _check_attention(text: Any, family: Family) -> None:
    # "vision" is allowed: only an image's tokens then see later ones, and text stays causal.
    bidirectional = getattr(text, "use_bidirectional_attention", None) or "vision"
    if bidirectional != "vision" or not getattr(text, "is_causal", True):
        raise unsupported("bidirectional attention is not supported: its history cannot be cached")
    if getattr(text, "attn_logit_softcapping", None):
        raise unsupported("attention with attn_logit_softcapping is not supported")
    if not getattr(text, "mla_use_nope", True):
        raise unsupported("latent attention with rotation (mla_use_nope: false) is not supported")
    if getattr(text, "num_kv_shared_layers", 0) >= text.num_hidden_layers:
        raise unsupported("num_kv_shared_layers leaves no layer with KV of its own to share")
    for kind in getattr(text, "layer_types", None) or ():
        if kind != "full_attention" and kind not in family.layer_types:
            raise unsupported(f"{kind!r} layers are not supported in {text.model_type} models")
        if kind == "sliding_attention" and (text.sliding_window or 0) < 1:
            raise unsupported("the config has sliding_attention layers but no sliding_window")


def _context_length(text: Any) -> int:
    """Return the longest length at which rotary embeddings do not depend on the length."""
    length = int(text.max_position_embeddings)
    settings = getattr(text, "rope_parameters", None) or {}
    # There is either one set of parameters, or one for each type of layer.
    by_layer_type = [value for value in settings.values() if isinstance(value, dict)]
    for rope in by_layer_type or [settings]:
        kind = rope.get("rope_type", "default")
        if kind not in _ROPE_TYPES:
            raise unsupported(f"rotary embeddings of type {kind!r} are not supported")
        if kind == "longrope":
            length = min(length, rope["original_max_position_embeddings"])
    return length

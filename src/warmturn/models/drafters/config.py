"""Reads a trained drafter's config, and refuses what is not implemented or is for another model."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import transformers
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from warmturn.errors import ModelError
from warmturn.models.advice import unreadable
from warmturn.models.config import Config
from warmturn.ops.elementwise import GateFunction

# Only a trained drafter's config has this field.
KIND_FIELD = "speculators_model_type"

_Positive = Annotated[int, msgspec.Meta(gt=0)]
_ACTIVATIONS: dict[str, GateFunction] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
}
# The others change their frequencies as a sequence grows.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
# The fields that turn on qwen4_exp's gated streams, and Kimi K3's attention over earlier outputs.
_SEVERAL_STREAMS = ("hc_count", "attn_res_block_size")
# Only a drafter in its authors' own format has one of these at the top of its config.
_OTHER_FORMATS = ("draft_vocab_size", "dflash_config", "target_layer_ids", "eagle_config")
# These two are checked before transformers builds anything of their size.
_LIMITS = {"num_hidden_layers": 64, "head_dim": 1024}
_LARGEST_BLOCK = 64


class _Options(msgspec.Struct, tag_field=KIND_FIELD, kw_only=True, frozen=True):
    """The fields of config.json that decide a drafter's guesses, with the format's defaults."""

    transformer_layer_config: dict[str, Any]
    draft_vocab_size: _Positive = 32000
    target_hidden_size: _Positive | None = None


class EagleOptions(_Options, tag="eagle3", kw_only=True, frozen=True):
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False  # one norm of all the tapped states together
    fc_norm: bool = False  # a norm of each tapped state
    norm_output: bool = False  # whether the next draft takes the output after the last norm


class DFlashOptions(_Options, tag="dflash", kw_only=True, frozen=True):
    aux_hidden_state_layer_ids: Annotated[list[int], msgspec.Meta(min_length=1)]
    mask_token_id: Annotated[int, msgspec.Meta(ge=0)]
    block_size: Annotated[int, msgspec.Meta(gt=0, le=_LARGEST_BLOCK)] = 8
    sliding_window_non_causal: bool = False
    # Whether each place of a block predicts the token after it, and not its own.
    sample_from_anchor: bool = False


class DSparkOptions(DFlashOptions, tag="dspark", kw_only=True, frozen=True):
    sample_from_anchor: bool = True
    markov_rank: Annotated[int, msgspec.Meta(ge=0)] = 256
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"
    enable_confidence_head: bool = True
    confidence_head_with_markov: bool = True


Options = EagleOptions | DFlashOptions | DSparkOptions
_KINDS = ("eagle3", "dflash", "dspark")


@dataclass(frozen=True)
class DrafterConfig:
    """What warmturn needs from a trained drafter's config.json."""

    name: str  # for messages
    options: Options
    layer: Any  # transformers' config of its decoder layers

    @property
    def width(self) -> int:
        return int(self.layer.hidden_size)

    @property
    def has_own_vocabulary(self) -> bool:
        """Whether it drafts only some of the target's tokens."""
        return bool(self.options.draft_vocab_size != self.layer.vocab_size)

    @property
    def activation(self) -> GateFunction:
        return _ACTIVATIONS[self.layer.hidden_act]

    @property
    def windows(self) -> list[int]:
        """Each layer's sliding window, or 0 for full attention."""
        kinds = getattr(self.layer, "layer_types", None) or [None] * self.layer.num_hidden_layers
        window = getattr(self.layer, "sliding_window", None) or 0
        return [window if kind == "sliding_attention" else 0 for kind in kinds]

    def rotary(self) -> tuple[Tensor, float]:
        """Return the rotary frequencies, and the factor of their cosines and sines."""
        embedding = LlamaRotaryEmbedding(self.layer)  # Qwen3's is the same
        return embedding.inv_freq.float().contiguous(), float(embedding.attention_scaling)

    def taps(self, target: Config) -> list[int]:
        """Return the layers whose inputs it reads. Raise if it was made for another model."""
        text = target.text
        count = text.num_hidden_layers
        if isinstance(self.options, EagleOptions):
            taps = self.options.eagle_aux_hidden_state_layer_ids or [2, count // 2, count - 3]
        else:
            taps = self.options.aux_hidden_state_layer_ids
        if has_several_streams(text):
            raise ModelError(
                f"a trained drafter cannot read the layers of {text.model_type} models, which "
                "pass on several hidden states: use --speculate ngram"
            )
        if self.width != text.hidden_size:
            fault = f"its hidden size is {self.width}, and the model's is {text.hidden_size}"
        elif self.layer.vocab_size != text.vocab_size:
            fault = f"it knows {self.layer.vocab_size} tokens, and the model {text.vocab_size}"
        elif min(taps) < 0 or max(taps) > count:
            fault = f"it reads the layers {taps}, and the model has {count}"
        else:
            return taps
        raise ModelError(
            f"the drafter {self.name} was trained for another model: {fault}. Choose one that "
            "was trained for this model, or use --speculate ngram"
        )


def has_several_streams(text: Any) -> bool:
    """Return whether a model's layers pass on several hidden states, which a tap cannot join."""
    return any(getattr(text, field, None) for field in _SEVERAL_STREAMS)


def refuse_other_formats(raw: dict[str, Any], name: str) -> None:
    """Raise if a config without `KIND_FIELD` is a trained drafter's, and not a whole model's."""
    if any(raw.get(field) for field in _OTHER_FORMATS):
        raise ModelError(
            f"the drafter {name} is not in the format of the speculators package, since its config "
            f"has no {KIND_FIELD}. Use one that is, or convert it with `speculators convert`"
        )


def parse_drafter_config(raw: dict[str, Any], path: Path, name: str) -> DrafterConfig:
    """Return the config that a config.json describes. `path` and `name` are for messages."""
    if raw[KIND_FIELD] not in _KINDS:
        raise _not_supported(name, f"the {KIND_FIELD} {raw[KIND_FIELD]!r}")
    if raw.get("quantization_config"):
        raise _not_supported(name, "quantised weights")
    try:
        options: Options = msgspec.convert(raw, Options)
    except msgspec.ValidationError as error:
        raise unreadable(f"{path} is not a valid drafter's config: {error}") from error
    if isinstance(options, DSparkOptions) and _is_early_dspark(raw, options.block_size):
        options = msgspec.structs.replace(options, sample_from_anchor=False)
    config = DrafterConfig(name, options, _layer_config(options, path, name))
    if fault := _contradiction(config):
        raise unreadable(f"{path} is not a valid drafter's config: {fault}")
    if feature := _missing_feature(config):
        raise _not_supported(name, feature)
    return config


def _is_early_dspark(raw: dict[str, Any], block_size: int) -> bool:
    """Return whether a DSpark was saved before the format had `sample_from_anchor`.

    Its anchor drafts nothing, so with today's default each draft would be one place off. It shows
    this by proposing one draft fewer than its block has places.
    """
    match raw.get("speculators_config"):
        case {"proposal_methods": [{"speculative_tokens": int(drafts)}, *_]}:
            return "sample_from_anchor" not in raw and drafts == block_size - 1
        case _:
            return False


def _layer_config(options: Options, path: Path, name: str) -> Any:
    fields = copy.deepcopy(options.transformer_layer_config)
    model_type = fields.pop("model_type", "qwen3")
    if model_type not in ("llama", "qwen3"):
        raise _not_supported(name, f"layers of the type {model_type!r}")
    for field, limit in _LIMITS.items():
        if isinstance(fields.get(field), int) and not 0 < fields[field] <= limit:
            raise _not_supported(name, f"a {field} of {fields[field]}")
    try:
        # Of rotary settings for each type of layer, the format gives all layers the sliding ones.
        if "sliding_attention" in (fields.get("rope_parameters") or {}):
            fields["rope_parameters"] = fields["rope_parameters"]["sliding_attention"]
        layer: Any = transformers.AutoConfig.for_model(model_type, **fields)
        LlamaRotaryEmbedding(layer)
    except Exception as error:  # config classes raise errors of many types
        raise unreadable(f"{path} has no valid transformer_layer_config: {error}") from error
    return layer


def _contradiction(config: DrafterConfig) -> str | None:
    """Return what makes the config one that the format itself does not allow, if anything."""
    options, layer = config.options, config.layer
    if min(layer.num_key_value_heads, layer.head_dim, layer.intermediate_size) < 1:
        return "a size in transformer_layer_config is not positive"
    if layer.num_attention_heads % layer.num_key_value_heads or layer.head_dim % 2:
        return "its numbers of heads, or its head_dim, do not fit together"
    if len(config.windows) != layer.num_hidden_layers:
        return "layer_types does not have an entry for each layer"
    if not all(isinstance(window, int) and window >= 0 for window in config.windows):
        return "sliding_window is not a length"
    if options.draft_vocab_size > layer.vocab_size:
        return "draft_vocab_size exceeds vocab_size"
    if isinstance(options, EagleOptions):
        both = options.norm_before_fc and options.fc_norm
        return "norm_before_fc and fc_norm are both set" if both else None
    if options.mask_token_id >= layer.vocab_size:
        return "mask_token_id is not in the vocabulary"
    if options.block_size == 1 and not options.sample_from_anchor:
        return "a block_size of 1 leaves no place for a draft"
    if isinstance(options, DSparkOptions) and options.enable_confidence_head:
        lacks_markov = options.confidence_head_with_markov and not options.markov_rank
        return "confidence_head_with_markov needs a markov_rank" if lacks_markov else None
    return None


def _missing_feature(config: DrafterConfig) -> str | None:
    """Return what the config asks for that is not implemented, if anything."""
    layer = config.layer
    rope = layer.rope_parameters
    if config.options.target_hidden_size not in (None, config.width):
        return "a target_hidden_size that differs from its own"
    if layer.hidden_act not in _ACTIVATIONS:
        return f"the activation {layer.hidden_act!r}"
    if rope["rope_type"] not in _ROPE_TYPES:
        return f"rotary embeddings of the type {rope['rope_type']!r}"
    if rope.get("partial_rotary_factor", 1) != 1:
        return "a partial_rotary_factor"
    if isinstance(config.options, EagleOptions) and len(set(config.windows)) > 1:
        return "both sliding and full attention in one EAGLE-3 head"
    return None


def _not_supported(name: str, feature: str) -> ModelError:
    return ModelError(
        f"the drafter {name} has {feature}, which is not supported. Use another one: see "
        "docs/speculation.md"
    )

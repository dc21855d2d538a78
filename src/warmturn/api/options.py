"""The sampling options of a request, their limits, and the base of all validated input."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from warmturn.api.foreign_fields import translate_foreign_fields
from warmturn.core.request import Sampling
from warmturn.errors import RequestError

MAX_REPLIES = 128  # in one request: the number of prompts times n
MAX_TOP_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 256
MAX_STOP_TOKENS = 1024
MAX_LOGIT_BIASES = 1024
MAX_SALT_LENGTH = 256
MAX_CHUNKS = 256
MAX_FIELDS = 1024  # in one object that the API defines, counting fields that it does not know

# Added to the seed for each further reply to a prompt, so that the replies differ.
_SEED_STEP = 0x9E3779B97F4A7C15
# An error message quotes at most this many characters of a field's name, and of pydantic's reason.
_MAX_QUOTED_NAME = 64
_MAX_QUOTED_REASON = 400


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must have more than white space")
    return text


TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
Stops = Annotated[list[_Stop], Field(max_length=MAX_STOPS, fail_fast=True)]
_StopTokens = Annotated[
    list[Annotated[int, Field(ge=0)]], Field(max_length=MAX_STOP_TOKENS, fail_fast=True)
]
Salt = Annotated[str, Field(max_length=MAX_SALT_LENGTH)]
_ChunkText = Annotated[str, AfterValidator(_not_blank)]
_Model = TypeVar("_Model", bound=BaseModel)


class Fields(BaseModel):
    """The base of request models. A null field counts as absent, and unknown fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            raise ValueError("must be an object")
        if len(data) > MAX_FIELDS:
            raise ValueError(f"must have at most {MAX_FIELDS} fields")
        return {name: value for name, value in data.items() if value is not None}


class BlendOptions(Fields):
    """Texts in the prompt whose KV is reused at any position, and the share of it to recompute."""

    model_config = ConfigDict(extra="forbid")

    chunks: list[_ChunkText] = Field(max_length=MAX_CHUNKS, fail_fast=True)
    recompute: float = Field(0.15, ge=0, le=1, strict=True)


class Options(Fields):
    """How to sample and when to stop. A field that is not given takes the model's default."""

    # The engine checks the ranges of the sampling fields.
    max_tokens: int | None = None  # -1 means until the context is full
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    logprobs: TopLogprobs | None = None
    prompt_logprobs: TopLogprobs | None = None
    n: int = Field(1, ge=1, le=MAX_REPLIES)
    stop: Stops = Field([])
    stop_token_ids: _StopTokens = Field([])
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None  # a raw prompt gets them unless this is false
    cache_salt: Salt = ""
    blend: BlendOptions | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_foreign_fields(cls, data: Any) -> Any:
        return translate_foreign_fields(data) if isinstance(data, Mapping) else data

    @field_validator("stop", mode="before")
    @classmethod
    def _list_one_stop(cls, stop: Any) -> Any:
        if not isinstance(stop, str):
            return stop
        return [stop] if stop else []

    @field_validator("top_k")
    @classmethod
    def _minus_one_is_off(cls, top_k: int) -> int:
        return 0 if top_k == -1 else top_k

    @field_validator("seed")
    @classmethod
    def _minus_one_is_random(cls, seed: int) -> int | None:
        return None if seed == -1 else seed

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_biases_first(cls, biases: Any) -> Any:
        if isinstance(biases, Mapping) and len(biases) > MAX_LOGIT_BIASES:
            raise ValueError(f"must have at most {MAX_LOGIT_BIASES} entries")
        return biases

    def sampling(self, defaults: Sampling, reply: int) -> Sampling:
        """Return how to sample reply number `reply` to a prompt. Reply 0 uses the seed as given."""
        given = {field.name: getattr(self, field.name, None) for field in fields(Sampling)}
        if self.seed is not None:
            given["seed"] = (self.seed + reply * _SEED_STEP) % 2**64
        overrides: dict[str, Any] = {
            name: value for name, value in given.items() if value is not None
        }
        if self.max_tokens == -1:
            overrides["max_tokens"] = None
        stop_tokens = frozenset(self.stop_token_ids)
        if self.ignore_eos:
            overrides["ignored_end_tokens"] = defaults.stop_tokens - stop_tokens
        else:
            stop_tokens |= defaults.stop_tokens
        return replace(defaults, stop_tokens=stop_tokens, **overrides)


def validate(model: type[_Model], data: Any) -> _Model:
    """Validate `data`, or raise a RequestError that names the first field at fault."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        refusal = first.get("ctx", {}).get("error")
        if isinstance(refusal, RequestError) and refusal.param and not first["loc"]:
            raise refusal from None  # a check of the whole request, which has named the field
        # The field's path and the reason may both quote the input, so they are cut short.
        param = ".".join(ascii(part).strip("'")[:_MAX_QUOTED_NAME] for part in first["loc"])
        reason = first["msg"].removeprefix("Value error, ")[:_MAX_QUOTED_REASON]
        raise RequestError(f"{param or 'the request'}: {reason}", param or None) from None

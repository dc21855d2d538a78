"""Every field of Dynamo 1.6.1's preprocessed request, and what a worker does with it.

A field is honoured, refused, or harmless. One that is not listed is refused too, since it might
change the reply. Only among the hints for routers is it logged instead.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from warmturn.errors import RequestError

log = logging.getLogger(__name__)

Body = Mapping[str, Any]

NOTE = "warmturn"  # in `extra_args` and `engine_data`, the key of what workers tell each other

_MAX_QUOTED_NAME = 64
_NO_MEDIA = "a Dynamo worker reads only text: send no images, audio or video"
# With any of these, the client or a router before Dynamo's has chosen among the workers.
_PINS = ("backend_instance_id", "prefill_worker_id", "decode_worker_id", "allowed_worker_ids")


@dataclass(frozen=True)
class _Section:
    """The fields of one object in a request."""

    honoured: tuple[str, ...] = ()
    harmless: tuple[str, ...] = ()
    refused: Mapping[str, str] = field(default_factory=dict)  # each with its error's message
    sections: Mapping[str, "_Section"] = field(default_factory=dict)
    only_hints: bool = False  # no field of it, known or not, can change a reply


_GUIDED_DECODING = _Section(
    honoured=("json", "regex", "choice", "grammar", "whitespace_pattern"),
    harmless=("backend",),  # it names a library, and any library enforces the same grammar
    refused={
        "structural_tag": "warmturn does not enforce structural tags: use response_format or "
        "tool_choice, with a tool call parser that needs no such tag"
    },
)
_SAMPLING_OPTIONS = _Section(
    honoured=(
        *("n", "seed", "temperature", "top_p", "top_k", "min_p", "logit_bias"),
        *("presence_penalty", "frequency_penalty", "repetition_penalty"),
        *("allowed_token_ids", "bad_words_token_ids"),
        "best_of",  # if it equals n. `Options` refuses any other value.
    ),
    harmless=(
        *("include_stop_str_in_output", "detokenize"),  # the front end makes the text
        "length_penalty",  # it only tunes beam search
    ),
    refused={
        "use_beam_search": "warmturn has no beam search: leave out use_beam_search",
        "logprob_token_ids": "warmturn does not take logprob_token_ids: use top_logprobs instead",
    },
    sections={"guided_decoding": _GUIDED_DECODING},
)
_STOP_CONDITIONS = _Section(
    honoured=(
        *("max_tokens", "min_tokens", "max_thinking_tokens", "ignore_eos"),
        *("stop_token_ids", "stop_token_ids_visible", "stop_token_ids_hidden"),
    ),
    harmless=("stop",),  # the front end finds these in the text, and cancels the request
)
_OUTPUT_OPTIONS = _Section(
    honoured=("logprobs", "prompt_logprobs", "return_tokens_as_token_ids"),
    harmless=("skip_special_tokens", "no_stop_trim", "formatted_prompt"),  # the front end's work
)
_ROUTING = _Section(
    honoured=("cache_salt", "routing_constraints", *_PINS),
    harmless=(
        *("dp_rank", "prefill_dp_rank"),  # a worker has one rank
        "expected_output_tokens",  # for the router's estimate of load
        *("priority", "priority_jump", "strict_priority"),  # they order only the router's queue
    ),
    refused={"lora_name": "warmturn has no LoRA adapters: merge the adapter into the model"},
    only_hints=True,
)
_AGENT_CONTEXT = _Section(
    honoured=("session_id", "parent_session_id"),
    harmless=("session_final", "agent_headers", "input_trigger"),  # for routers and tracing
    only_hints=True,
)
_NVEXT = _Section(
    honoured=("cache_salt",),
    harmless=(
        "extra_fields",  # the worker always sends them, and the front end picks
        "token_in",  # the prompt came as tokens, as every prompt does here
    ),
    refused={"metadata_upload": "warmturn uploads nothing: leave out nvext.metadata_upload"},
)
_EXTRA_ARGS = _Section(
    honoured=("reasoning_ended", NOTE),
    harmless=(
        "reasoning_parser_kwargs",  # the template's variables, whose effect the prompt shows
        *("messages", "formatted_prompt"),  # other forms of the prompt
        "kv_transfer_params",  # where vLLM could fetch state, which is computed here instead
        "skip_reading_prefix_cache",  # a hit never changes an answer
    ),
    sections={"nvext": _NVEXT, "sampling_options": _SAMPLING_OPTIONS},
)
_REQUEST = _Section(
    honoured=("token_ids", "require_reasoning", "prefill_result", "_HEALTH_CHECK"),
    harmless=(
        *("model", "mdc_sum"),  # the front end has chosen the worker by these
        "eos_token_ids",  # they are among the stop conditions too, unless they are to be ignored
        "annotations",  # the front end answers them
        *("router", "router_config_override"),  # for routers
        *("migration_link", "request_timestamp_ms"),  # for tracing
        *("bootstrap_info", "kv_hint"),  # where another engine could fetch state
        # These only describe media, and a request with media is refused.
        *("mm_routing_info", "mm_processor_kwargs", "media_io_kwargs", "image_cache_scope"),
    ),
    refused={
        "multi_modal_data": _NO_MEDIA,
        "multi_modal_uuids": _NO_MEDIA,
        "encoder_result": _NO_MEDIA,
        "prompt_embeds": "warmturn does not take prompt_embeds: send text or token ids",
    },
    sections={
        "sampling_options": _SAMPLING_OPTIONS,
        "stop_conditions": _STOP_CONDITIONS,
        "output_options": _OUTPUT_OPTIONS,
        "routing": _ROUTING,
        "agent_context": _AGENT_CONTEXT,
        "nvext": _NVEXT,
        "extra_args": _EXTRA_ARGS,
    },
)


def check_fields(request: Body) -> None:
    """Raise RequestError if a request sets a field that is refused or unknown."""
    _check(request, _REQUEST, "")


def is_pinned(request: Body) -> bool:
    """Return whether a request limits which workers may serve it."""
    routing = request.get("routing") or {}
    constraints = routing.get("routing_constraints") or {}
    return any(routing.get(name) is not None for name in _PINS) or any(constraints.values())


def _check(values: Body, section: _Section, prefix: str) -> None:
    for name, value in values.items():
        if value is None or name in section.honoured or name in section.harmless:
            continue
        path = prefix + ascii(name).strip("'")[:_MAX_QUOTED_NAME]
        if name in section.sections:
            if not isinstance(value, Mapping):
                raise RequestError(f"{path} must be an object", path)
            _check(value, section.sections[name], f"{path}.")
        elif name in section.refused:
            if value:
                raise RequestError(section.refused[name], path)
        elif section.only_hints:
            _warn_once(path)
        else:
            raise RequestError(
                f"warmturn does not know the field {path}, which may change the reply: leave it "
                "out, or use the release of Dynamo that docs/fleet.md names",
                path,
            )


@lru_cache(maxsize=256)
def _warn_once(path: str) -> None:
    log.warning("Dynamo sent the hint %s, which warmturn does not know and so ignores", path)

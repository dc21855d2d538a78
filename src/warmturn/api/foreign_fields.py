"""The sampling fields of other servers: those that go by another name here, and those we lack.

A field that could change the reply is never ignored. If it is not implemented, it is refused,
unless its value turns it off. Fields that only tune such a feature, such as `dry_base` or
`length_penalty`, cannot matter while it is off, and so are not listed.
"""

from collections.abc import Mapping
from typing import Any

from warmturn.errors import RequestError

# Our names for llama.cpp's and SGLang's fields.
_OUR_NAMES = {
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "repeat_penalty": "repetition_penalty",
    "min_new_tokens": "min_tokens",
    "no_stop_trim": "include_stop_str_in_output",
}

_EMPTY: tuple[Any, ...] = (False, "", [], {})  # False also equals 0

# The fields that are not implemented, each with the values that turn it off.
_LACKING: dict[str, tuple[Any, ...]] = {
    # OpenAI's Completions. That dialect implements `echo`, and does not pass it on to here.
    "echo": _EMPTY,
    "suffix": _EMPTY,
    # vLLM
    "allowed_token_ids": _EMPTY,
    "bad_words": _EMPTY,
    "guided_whitespace_pattern": (),
    "logits_processors": _EMPTY,
    "logprob_token_ids": _EMPTY,
    "prompt_embeds": _EMPTY,
    "repetition_detection": _EMPTY,
    "return_token_ids": _EMPTY,
    "return_tokens_as_token_ids": _EMPTY,
    "structural_tag": _EMPTY,
    "truncate_prompt_tokens": (),
    "use_beam_search": _EMPTY,
    "vllm_xargs": _EMPTY,
    "watermarking": _EMPTY,
    # llama.cpp
    "adaptive_target": (-1,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar_lazy": _EMPTY,
    "lora": _EMPTY,
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_indent": (0,),
    "n_probs": (0,),
    "post_sampling_probs": _EMPTY,
    "response_fields": _EMPTY,
    "return_tokens": _EMPTY,
    "samplers": (),
    "t_max_predict_ms": (0, -1),
    "tfs_z": (1,),
    "top_n_sigma": (0, -1),
    "typical_p": (1,),
    "xtc_probability": (0,),
    # SGLang
    "custom_logit_processor": _EMPTY,
    "ebnf": _EMPTY,
    "lora_path": _EMPTY,
    "regex": _EMPTY,
    "stop_regex": _EMPTY,
    # OpenRouter
    "top_a": (0,),
}

_ADVICE = {
    "allowed_token_ids": "use logit_bias or guided_choice instead",
    "bad_words": "use logit_bias instead",
    "ebnf": "use guided_grammar instead",
    "n_probs": "use logprobs instead",
    "regex": "use guided_regex instead",
    "truncate_prompt_tokens": "shorten the prompt instead, with the help of /tokenize",
}


def translate_foreign_fields(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return a request's fields under our names, or raise RequestError for one that we lack."""
    fields = dict(data)
    for foreign, ours in _OUR_NAMES.items():
        value = fields.pop(foreign, None)
        if value is None:
            continue
        if fields.get(ours) not in (None, value):
            raise RequestError(f"{foreign} and {ours} mean the same, but differ: give one", foreign)
        fields[ours] = value
    for name, turns_off in (_LACKING | _lacking_given(fields)).items():
        value = fields.get(name)
        if value is not None and value not in turns_off:
            advice = _ADVICE.get(name, "leave it out")
            raise RequestError(f"{name} is not supported with this value: {advice}", name)
    return fields


def _lacking_given(fields: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    """Return more entries for `_LACKING`, for the fields whose effect depends on other fields."""
    lacking: dict[str, tuple[Any, ...]] = {"best_of": (1, fields.get("n"))}
    has_penalty = (
        fields.get("repetition_penalty") not in (None, 1)
        or fields.get("presence_penalty")
        or fields.get("frequency_penalty")
    )
    if has_penalty:
        lacking["repeat_last_n"] = (-1,)  # our penalties have no window
    return lacking

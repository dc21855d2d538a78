"""Turns the requests that Dynamo's front end has tokenised into prompts and sampling settings."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from dynamo.common.backend.agent_context import session_id_from_request
from dynamo.common.utils.token_ids import token_ids_to_list
from llguidance import LLMatcher, grammar_from

from warmturn.api.caller import Caller
from warmturn.api.options import Options, validate
from warmturn.chat.grammar.masks import Compiler
from warmturn.chat.prompt.sampling_defaults import default_sampling
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.chat.tools.schemas import check_size
from warmturn.core.request import Constraint, Hints, Prompt, Sampling
from warmturn.errors import RequestError
from warmturn.integrations.boundaries import Boundaries

# Dynamo's router recognises a salt in a KV event only if it has this prefix.
_SALT_PREFIX = "dynamo-cache-salt:"
# JSON's white space is fixed, since a model that may choose it can emit it for ever.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_TOKEN_ID = 2**31 - 1
_MAX_ERROR_LENGTH = 400  # a grammar's error may quote the grammar

Body = Mapping[str, Any]


class RequestParser:
    """Parses Dynamo's requests for one model. It owns the tokenizer and the grammar compiler."""

    def __init__(self, path: Path, vocab_size: int) -> None:
        self.tokenizer = Tokenizer(path)
        self.boundaries = Boundaries(self.tokenizer.hf_tokenizer)
        self._defaults = default_sampling(path, self.tokenizer)
        self._grammars = Compiler(self.tokenizer, vocab_size, self._defaults.stop_tokens, ())

    def parse(self, body: Body, caller: Caller) -> tuple[Prompt, list[Sampling]]:
        """Return a request's prompt, and the sampling settings for each of its replies."""
        caller.raise_if_hung_up()
        stops = body.get("stop_conditions") or {}
        sampling = body.get("sampling_options") or {}
        output = body.get("output_options") or {}
        unsupported = {
            "images and audio": body.get("multi_modal_data"),
            "prompt_embeds": body.get("prompt_embeds"),
            "prompt_logprobs": output.get("prompt_logprobs") is not None,
        }
        for feature, requested in unsupported.items():
            if requested:
                raise RequestError(f"warmturn does not take {feature}")
        fields = {
            **sampling,
            "max_tokens": stops.get("max_tokens"),
            "min_tokens": stops.get("min_tokens"),
            "stop_token_ids": stops.get("stop_token_ids"),
            "ignore_eos": stops.get("ignore_eos"),
            "logprobs": output.get("logprobs"),
            "cache_salt": _cache_salt(body),
        }
        options = validate(Options, fields)
        end_tokens = self._defaults.stop_tokens.union(stops.get("stop_token_ids_hidden") or ())
        constraint = self._constraint(sampling.get("guided_decoding") or {}, caller)
        defaults = replace(self._defaults, stop_tokens=end_tokens, constraint=constraint)
        prompt = self._prompt(body, options)
        return prompt, [options.sampling(defaults, index) for index in range(options.n)]

    def close(self) -> None:
        """End the processes that enforce grammars."""
        self._grammars.close()

    def _prompt(self, body: Body, options: Options) -> Prompt:
        # An id that does not fit an int32 is clipped instead of wrapping round. So it stays outside
        # the vocabulary, and the engine refuses it.
        ids = np.array(token_ids_to_list(body["token_ids"]), np.int64)
        tokens = ids.clip(-1, _MAX_TOKEN_ID).astype(np.int32)
        salt = options.cache_salt
        if salt:
            salt = _SALT_PREFIX + salt
        parent_session = (body.get("agent_context") or {}).get("parent_session_id")
        hints = Hints(session_id_from_request(body) or "", subagent=bool(parent_session))
        return Prompt(tokens, self.boundaries.marks(tokens), salt, hints)

    def _constraint(self, guide: Body, caller: Caller) -> Callable[[], Constraint] | None:
        """Compile a request's `guided_decoding`. Return None if it asks for no grammar."""
        if guide.get("structural_tag"):
            raise RequestError("warmturn does not take structural tags")
        check_size([guide.get(kind) for kind in ("choice", "regex", "grammar")], "guided_decoding")
        try:
            if (schema := guide.get("json")) is not None:
                if isinstance(schema, str):
                    schema = json.loads(schema)
                check_size(schema, "guided_json")
                grammar = LLMatcher.grammar_from_json_schema(schema, _JSON_STYLE)
            elif guide.get("choice"):
                grammar = grammar_from("choice", json.dumps(guide["choice"]))
            elif guide.get("regex"):
                grammar = grammar_from("regex", guide["regex"])
            elif guide.get("grammar"):
                grammar = grammar_from("grammar", guide["grammar"])
            else:
                return None
        except ValueError as error:
            message = f"the grammar cannot be read: {error}"
            raise RequestError(message[:_MAX_ERROR_LENGTH]) from None
        return self._grammars.compile(
            grammar, "guided_decoding", check_wanted=caller.raise_if_hung_up
        )


def _cache_salt(body: Body) -> Any:
    """Return the salt from the first of the three places where Dynamo may put it, or no salt."""
    extra_args = body.get("extra_args") or {}
    for section in (body.get("routing"), body.get("nvext"), extra_args.get("nvext")):
        if section and section.get("cache_salt"):
            return section["cache_salt"]
    return ""

"""Reads the requests that Dynamo's front end has tokenised."""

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
from warmturn.chat.prompt.defaults import default_sampling
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.chat.tools.schemas import check_size
from warmturn.core.request import Constraint, Hints, Prompt, Sampling
from warmturn.errors import RequestError
from warmturn.integrations.boundaries import Boundaries

# The router takes a salt from KV events only under this tag.
_SALT_TAG = "dynamo-cache-salt:"
# Free white space lets a model go on for ever.
_COMPACT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

Body = Mapping[str, Any]


class Requests:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        self.tokenizer = Tokenizer(folder)
        self.boundaries = Boundaries(self.tokenizer.stock)
        self._defaults = default_sampling(folder, self.tokenizer)
        self._grammars = Compiler(self.tokenizer, vocab_size, self._defaults.stop_tokens, ())

    def read(self, body: Body, caller: Caller) -> tuple[Prompt, list[Sampling]]:
        """The prompt, and how to sample each of its replies."""
        caller.check_present()
        stops, sampling = body.get("stop_conditions") or {}, body.get("sampling_options") or {}
        output = body.get("output_options") or {}
        for name, given in (
            ("images and audio", body.get("multi_modal_data")),
            ("prompt_embeds", body.get("prompt_embeds")),
            ("min_tokens", stops.get("min_tokens")),
            ("prompt_logprobs", output.get("prompt_logprobs") is not None),
        ):
            if given:
                raise RequestError(f"warmturn does not take {name}")
        limits = {"max_tokens": stops.get("max_tokens"), "logprobs": output.get("logprobs")}
        options = validate(Options, {**sampling, **limits, "cache_salt": _salt(body)})
        ends = {*(stops.get("stop_token_ids") or ())}
        if not stops.get("ignore_eos"):
            ends |= {*self._defaults.stop_tokens, *(stops.get("stop_token_ids_hidden") or ())}
        constraint = self._constraint(sampling.get("guided_decoding") or {}, caller)
        defaults = replace(self._defaults, stop_tokens=frozenset(ends), constraint=constraint)
        # Ids too large for the array stay out of range, for the engine to refuse.
        ids = np.array(token_ids_to_list(body["token_ids"]), np.int64)
        tokens = ids.clip(-1, 2**31 - 1).astype(np.int32)
        salt = options.cache_salt and _SALT_TAG + options.cache_salt
        parent = (body.get("agent_context") or {}).get("parent_session_id")
        hints = Hints(session_id_from_request(body) or "", bool(parent))
        prompt = Prompt(tokens, self.boundaries.marks(tokens), salt, hints)
        return prompt, [options.sampling(defaults, number) for number in range(options.n)]

    def close(self) -> None:
        """End the processes that enforce grammars."""
        self._grammars.close()

    def _constraint(self, guide: Body, caller: Caller) -> Callable[[], Constraint] | None:
        if guide.get("structural_tag"):
            raise RequestError("warmturn does not take structural tags")
        check_size([guide.get(kind) for kind in ("choice", "regex", "grammar")], "guided_decoding")
        try:
            if (schema := guide.get("json")) is not None:
                schema = json.loads(schema) if isinstance(schema, str) else schema
                check_size(schema, "guided_json")
                grammar = LLMatcher.grammar_from_json_schema(schema, _COMPACT)
            elif guide.get("choice"):
                grammar = grammar_from("choice", json.dumps(guide["choice"]))
            elif guide.get("regex"):
                grammar = grammar_from("regex", guide["regex"])
            elif guide.get("grammar"):
                grammar = grammar_from("grammar", guide["grammar"])
            else:
                return None
        except ValueError as error:
            raise RequestError(f"the grammar cannot be read: {error}"[:400]) from None
        return self._grammars.compile(grammar, "guided_decoding", check_wanted=caller.check_present)


def _salt(body: Body) -> str:
    extensions = body.get("nvext") or {}, (body.get("extra_args") or {}).get("nvext") or {}
    salts = (each.get("cache_salt") for each in (body.get("routing") or {}, *extensions))
    return next(filter(None, salts), "")

"""Writes a Messages reply as content blocks."""

import json
import math
from collections.abc import Iterator
from typing import Any

from warmturn.api.caller import Caller
from warmturn.api.generation import Deliver, Generation
from warmturn.api.options import pick_options, validate
from warmturn.api.reply import needs_grammar
from warmturn.api.results import Chunk, Result, ToolCall, Usage
from warmturn.errors import RequestError
from warmturn.server.dialects.anthropic.request import Body
from warmturn.server.dialects.base import (
    Exchange,
    Json,
    Refusal,
    Site,
    as_chunk,
    explanation,
    new_id,
    pack,
    server_sent,
)

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class Messages(Exchange):
    fields = (Body,)

    def __init__(self, site: Site, data: Any) -> None:
        body = validate(Body, data)
        if body.messages[-1].role == "assistant":
            raise RequestError(
                "assistant message prefill is not supported: the last message must not be the "
                "assistant's. To fix the reply's form, use output_config.format",
                "messages",
            )
        self.streamed = body.stream
        self._service = site.service
        self._options = pick_options(body)
        self._conversation = body.conversation(site)
        self.needs_grammar = needs_grammar(self._conversation)
        self._hide_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
        self._head["model"] = site.name
        self._prompt_tokens = 0
        self._index = -1  # of the last block begun
        self._open: str | None = None  # its type, until it ends
        self._thoughts: list[str] = []

    def start(self, deliver: Deliver, caller: Caller) -> Generation:
        generation = self._service.chat(self._conversation, self._options, deliver, caller)
        self._prompt_tokens = generation.prompt_tokens
        return generation

    def whole(self, result: Result) -> Json:
        reply = as_chunk(0, result.choices[0])
        content: list[Json] = []
        if reply.reasoning:
            shown = "" if self._hide_thinking else reply.reasoning
            signature = self._sign(reply.reasoning)
            content.append({"type": "thinking", "thinking": shown, "signature": signature})
        if reply.text:
            content.append({"type": "text", "text": reply.text})
        content += [_tool_use(call, _input(call)) for call in reply.tool_calls]
        return {**self._head, "content": content, **_ending(reply), "usage": _usage(result.usage)}

    def opening(self) -> Iterator[str]:
        # The hit is not known yet. The usage in message_delta replaces this one.
        usage = _counts(Usage(self._prompt_tokens, 0, 0))
        message = {**self._head, "content": [], **_ending(Chunk(0, "")), "usage": usage}
        yield _event("message_start", message=message)

    def events(self, chunk: Chunk) -> Iterator[str]:
        if chunk.reasoning:
            if self._open != "thinking":
                yield from self._begin({"type": "thinking", "thinking": "", "signature": ""})
            self._thoughts.append(chunk.reasoning)
            if not self._hide_thinking:
                yield self._delta(type="thinking_delta", thinking=chunk.reasoning)
        if chunk.text:
            if self._open != "text":
                yield from self._begin({"type": "text", "text": ""})
            yield self._delta(type="text_delta", text=chunk.text)
        for call in chunk.tool_calls:
            yield from self._begin(_tool_use(call, {}))
            yield self._delta(type="input_json_delta", partial_json=call.arguments)
            yield from self._end()
        if chunk.usage:
            yield from self._end()
            yield _event("message_delta", delta=_ending(chunk), usage=_usage(chunk.usage))
            yield _event("message_stop")

    def keep_alive(self) -> str:
        return _event("ping")

    def failure(self, refusal: Refusal) -> str:
        return server_sent(error_body(refusal), named=True)

    def _begin(self, block: Json) -> Iterator[str]:
        yield from self._end()
        self._index, self._open = self._index + 1, block["type"]
        yield _event("content_block_start", index=self._index, content_block=block)

    def _delta(self, **delta: str) -> str:
        return _event("content_block_delta", index=self._index, delta=delta)

    def _end(self) -> Iterator[str]:
        if self._open == "thinking":
            yield self._delta(type="signature_delta", signature=self._sign("".join(self._thoughts)))
        if self._open:
            yield _event("content_block_stop", index=self._index)
        self._open, self._thoughts = None, []

    def _sign(self, reasoning: str) -> str:
        """Clients send back only signed thinking. Where it is not shown, this carries it."""
        return pack(reasoning if self._hide_thinking else "")


def error_body(refusal: Refusal) -> Json:
    kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": refusal.message}}


def _event(kind: str, **fields: Any) -> str:
    return server_sent({"type": kind, **fields}, named=True)


def _tool_use(call: ToolCall, arguments: Any) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _input(call: ToolCall) -> Any:
    """A number too large for a float stays text, since JSON has no infinity."""

    def number(text: str) -> float | str:
        return value if math.isfinite(value := float(text)) else text

    return json.loads(call.arguments, parse_float=number, parse_constant=str)


def _ending(chunk: Chunk) -> Json:
    if chunk.finish_reason == "stop" and chunk.stop_string:
        return {"stop_reason": "stop_sequence", "stop_sequence": chunk.stop_string}
    return {"stop_reason": _STOP_REASONS.get(chunk.finish_reason or ""), "stop_sequence": None}


def _counts(usage: Usage) -> Json:
    """The input counts add up to the prompt. Storing costs nothing extra, so none is creation."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def _usage(usage: Usage) -> Json:
    return _counts(usage) | explanation(usage)

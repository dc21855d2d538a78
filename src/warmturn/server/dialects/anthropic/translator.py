"""Starts a Messages request, and formats its reply as content blocks."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from warmturn.api.caller import DEFAULT_CALLER, Caller
from warmturn.api.entries import validate_history
from warmturn.api.generation import Deliver, Generation
from warmturn.api.options import Options
from warmturn.api.reply import needs_grammar
from warmturn.api.results import Chunk, Result, ToolCall, Usage
from warmturn.server.dialects.anthropic.request import Body
from warmturn.server.dialects.base import (
    ErrorInfo,
    Json,
    ServedModel,
    Translator,
    cache_explanation,
    choice_as_chunk,
    new_id,
    pack_reasoning,
    sse_event,
)
from warmturn.server.dialects.call_stream import CallPiece, CallStream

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


class Messages(Translator):
    """Owns the state of the stream's content blocks, of which one is open at a time."""

    body_models = (Options, Body)

    def __init__(self, model: ServedModel, data: Any, caller: Caller = DEFAULT_CALLER) -> None:
        body = validate_history(Body, data, "messages", model.memo(caller))
        self.streamed = body.stream
        self._service = model.service
        self._options = body.options(data)
        prompt = body.read(model, caller)
        self._conversation = prompt.conversation
        self._edit_report: Json = {}
        if prompt.applied_edits:
            self._edit_report["context_management"] = {"applied_edits": prompt.applied_edits}
        self.needs_grammar = needs_grammar(self._conversation)
        self._hide_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._envelope = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model.name,
        }
        self._prompt_tokens = 0  # set by `start`
        self._block_index = 0  # of the open block, or of the next one if none is open
        self._open_block_type: str | None = None
        self._open_reasoning: list[str] = []  # the pieces of an open thinking block
        self._calls = CallStream(prompt.sent_whole)
        self._call_abandoned = False

    def start(self, deliver: Deliver, caller: Caller) -> Generation:
        generation = self._service.chat(self._conversation, self._options, deliver, caller)
        self._prompt_tokens = generation.prompt_tokens
        return generation

    def response_body(self, result: Result) -> Json:
        reply = choice_as_chunk(0, result.choices[0])
        content: list[Json] = []
        if reply.reasoning:
            shown = "" if self._hide_thinking else reply.reasoning
            signature = self._signature(reply.reasoning)
            content.append({"type": "thinking", "thinking": shown, "signature": signature})
        if reply.text:
            content.append({"type": "text", "text": reply.text})
        content += [_tool_use_block(call, _parse_arguments(call)) for call in reply.tool_calls]
        ending = {**_stop_fields(reply), "usage": _usage(result.usage), **self._edit_report}
        return {**self._envelope, "content": content, **ending}

    def opening_events(self) -> Iterator[str]:
        # The cache hit is not known yet. The usage in message_delta replaces this one.
        usage = _token_counts(Usage(self._prompt_tokens, cached_tokens=0, completion_tokens=0))
        not_stopped = {"stop_reason": None, "stop_sequence": None}
        message: Json = {**self._envelope, "content": [], **not_stopped, "usage": usage}
        yield _event("message_start", message=message)

    def chunk_events(self, chunk: Chunk) -> Iterator[str]:
        # The SDKs close unfinished JSON themselves, and run a call once another block follows it.
        # They know a call to be unfinished only if it is the last block of a reply that was cut
        # short. So a reply with such a call is made to end in that way.
        self._call_abandoned = self._call_abandoned or self._calls.abandons_call(chunk)
        if not self._call_abandoned:
            yield from self._content_events(chunk)
        if chunk.usage:
            yield from self._end_block()
            last = replace(chunk, finish_reason="length") if self._calls.in_call else chunk
            ending = {"delta": _stop_fields(last), "usage": _usage(chunk.usage)}
            yield _event("message_delta", **ending, **self._edit_report)
            yield _event("message_stop")

    def keep_alive_event(self) -> str:
        return _event("ping")

    def error_event(self, error: ErrorInfo) -> str:
        return sse_event(error_body(error), named=True)

    def _content_events(self, chunk: Chunk) -> Iterator[str]:
        pieces = self._calls.pieces(chunk)
        if pieces and not pieces[0].first:  # its block is open, so it cannot wait for any text
            yield from self._call_events(pieces.pop(0))
        if chunk.reasoning:
            if self._open_block_type != "thinking":
                yield from self._begin_block({"type": "thinking", "thinking": "", "signature": ""})
            self._open_reasoning.append(chunk.reasoning)
            if not self._hide_thinking:
                yield self._delta(type="thinking_delta", thinking=chunk.reasoning)
        if chunk.text:
            if self._open_block_type != "text":
                yield from self._begin_block({"type": "text", "text": ""})
            yield self._delta(type="text_delta", text=chunk.text)
        for piece in pieces:
            yield from self._call_events(piece)

    def _call_events(self, piece: CallPiece) -> Iterator[str]:
        if piece.first:
            yield from self._begin_block(_tool_use_block(piece, {}))
        yield self._delta(type="input_json_delta", partial_json=piece.arguments)
        if piece.last:
            yield from self._end_block()

    def _begin_block(self, block: Json) -> Iterator[str]:
        yield from self._end_block()
        self._open_block_type = block["type"]
        yield _event("content_block_start", index=self._block_index, content_block=block)

    def _delta(self, **delta: str) -> str:
        return _event("content_block_delta", index=self._block_index, delta=delta)

    def _end_block(self) -> Iterator[str]:
        """End the open block, if there is one."""
        if self._open_block_type is None:
            return
        if self._open_block_type == "thinking":
            signature = self._signature("".join(self._open_reasoning))
            yield self._delta(type="signature_delta", signature=signature)
        yield _event("content_block_stop", index=self._block_index)
        self._block_index += 1
        self._open_block_type = None
        self._open_reasoning = []

    def _signature(self, reasoning: str) -> str:
        """Return a thinking block's signature, without which clients do not send the block back.

        If the request hides the thinking, the signature carries it to the next turn.
        """
        return pack_reasoning(reasoning if self._hide_thinking else "")


def error_body(error: ErrorInfo) -> Json:
    error_type = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": error_type, "message": error.message}}


def _event(kind: str, **fields: Any) -> str:
    return sse_event({"type": kind, **fields}, named=True)


def _tool_use_block(call: ToolCall | CallPiece, arguments: Any) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _parse_arguments(call: ToolCall) -> Any:
    """Parse a call's arguments. A number too large for a float stays text: JSON has no infinity."""

    def parse_float(text: str) -> float | str:
        value = float(text)
        return value if math.isfinite(value) else text

    return json.loads(call.arguments, parse_float=parse_float, parse_constant=str)


def _stop_fields(chunk: Chunk) -> Json:
    """Return the fields that say why a reply ended, given its last chunk."""
    if chunk.finish_reason == "stop" and chunk.stop_string:
        return {"stop_reason": "stop_sequence", "stop_sequence": chunk.stop_string}
    if chunk.finish_reason == "length" and chunk.context_full:
        return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
    reason = _STOP_REASONS[chunk.finish_reason] if chunk.finish_reason else None
    return {"stop_reason": reason, "stop_sequence": None}


def _token_counts(usage: Usage) -> Json:
    """Return Anthropic's token counts, in which the three input counts add up to the prompt.

    Storing a prompt costs nothing extra here, so no token counts as cache creation.
    """
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def _usage(usage: Usage) -> Json:
    return _token_counts(usage) | cache_explanation(usage)

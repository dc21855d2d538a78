"""Starts a Responses request, and formats its reply as output items."""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from warmturn.api.caller import Caller
from warmturn.api.generation import Deliver, Generation
from warmturn.api.options import pick_options, validate
from warmturn.api.reply import needs_grammar
from warmturn.api.results import Chunk, Result, ToolCall, Usage
from warmturn.errors import ContextOverflowError, WarmturnError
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
from warmturn.server.dialects.responses.request import Body, State
from warmturn.server.dialects.responses.tools import CUSTOM_INPUT, ToolAdapter


class _ItemNames(NamedTuple):
    id_prefix: str
    # The item's text goes out as `response.<event_stem>.delta` and `response.<event_stem>.done`.
    # For reasoning and messages, this is also the type of the content part.
    event_stem: str


_NAMES_BY_ITEM_TYPE = {
    "reasoning": _ItemNames("rs_", "reasoning_text"),
    "message": _ItemNames("msg_", "output_text"),
    "function_call": _ItemNames("fc_", "function_call_arguments"),
    "custom_tool_call": _ItemNames("ctc_", "custom_tool_call_input"),
}


class FailedStream(WarmturnError):
    """A refusal that the client must receive as a stream with status 200, not as an HTTP error."""

    def __init__(self, message: str, events: str) -> None:
        super().__init__(message)
        self.events = events  # the text of the whole stream


class Responses(Translator):
    """Owns the response object, which grows as chunks arrive, and the item that is being written.

    Reasoning, text and each tool call are separate output items, and one is open at a time.
    """

    body_models = (State, Body)

    def __init__(self, model: ServedModel, data: Any) -> None:
        validate(State, data).check()
        body = validate(Body, data)
        self.streamed = body.stream
        self._service = model.service
        self._options = pick_options(body)
        self._tools = ToolAdapter(model, body.tools)
        self._conversation = body.conversation(self._tools)
        self.needs_grammar = needs_grammar(self._conversation)
        self._include_packed_reasoning = "reasoning.encrypted_content" in body.include
        self._finished_items: list[Json] = []
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "status": "in_progress",
            "output": self._finished_items,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            # SDKs need this field. It stays empty, or several events would repeat every definition.
            "tools": [],
            **body.model_dump(include={"tool_choice", "parallel_tool_calls"}, exclude_none=True),
        }
        self._sequence_numbers = count()
        self._open_item: Json | None = None
        self._open_text: list[str] = []  # the pieces of the open item's text

    def start(self, deliver: Deliver, caller: Caller) -> Generation:
        try:
            return self._service.chat(self._conversation, self._options, deliver, caller)
        except ContextOverflowError as error:
            if not self.streamed:
                raise
            # Codex compacts its history only if it learns of the overflow from an event.
            events = list(self.opening_events())
            events.append(self.error_event(ErrorInfo.from_exception(error, healthy=True)))
            raise FailedStream(str(error), "".join(events)) from None

    def response_body(self, result: Result) -> Json:
        # Making the events fills in the response, so make them for the whole reply and drop them.
        whole_reply = replace(choice_as_chunk(0, result.choices[0]), usage=result.usage)
        for _ in self.chunk_events(whole_reply):
            pass
        return self._response

    def opening_events(self) -> Iterator[str]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def chunk_events(self, chunk: Chunk) -> Iterator[str]:
        if chunk.reasoning:
            yield from self._write_text(chunk.reasoning, {"type": "reasoning", "summary": []})
        if chunk.text:
            yield from self._write_text(chunk.text, {"type": "message", "role": "assistant"})
        for call in chunk.tool_calls:
            yield from self._write_call(call)
        if chunk.usage:
            if chunk.finish_reason == "length":
                status = "incomplete"
                details = {"reason": "max_output_tokens"}
            else:
                status = "completed"
                details = None
            yield from self._end_text_item(status)
            usage = _usage(chunk.usage)
            self._response.update(status=status, incomplete_details=details, usage=usage)
            yield self._event(status, response=self._response)

    def keep_alive_event(self) -> str:
        return self._event("in_progress", response=self._response)

    def error_event(self, error: ErrorInfo) -> str:
        details = {"code": _error_code(error), "message": error.message}
        failed = self._response | {"status": "failed", "error": details}
        return self._event("failed", response=failed)

    def _write_text(self, text: str, fields: Json) -> Iterator[str]:
        """Add text to the open item. If that is of another type, first begin one with `fields`."""
        item = self._open_item
        if item is None or item["type"] != fields["type"]:
            item = _new_item(fields | {"content": []})
            yield from self._begin_item(item)
            yield self._text_event(item, "content_part.added", part=_content_part(item, ""))
        self._open_text.append(text)
        yield self._text_event(item, f"{_event_stem(item)}.delta", delta=text, logprobs=[])

    def _end_text_item(self, status: str = "completed") -> Iterator[str]:
        """End the open item, if there is one. Only reasoning and messages are ever left open."""
        item = self._open_item
        if item is None:
            return
        text = "".join(self._open_text)
        part = _content_part(item, text)
        yield self._text_event(item, f"{_event_stem(item)}.done", text=text, logprobs=[])
        yield self._text_event(item, "content_part.done", part=part)
        if self._include_packed_reasoning and item["type"] == "reasoning":
            item["encrypted_content"] = pack_reasoning(text)
        yield self._end_item(item | {"content": [part], "status": status})

    def _write_call(self, call: ToolCall) -> Iterator[str]:
        """Write a tool call as a whole item, with all its arguments in one delta."""
        fields = self._tools.output_item(call)
        key = CUSTOM_INPUT if CUSTOM_INPUT in fields else "arguments"
        arguments = fields[key]
        item = _new_item(fields | {key: ""})
        stem = _event_stem(item)
        yield from self._begin_item(item)
        yield self._item_event(item, f"{stem}.delta", delta=arguments)
        yield self._item_event(item, f"{stem}.done", name=item["name"], **{key: arguments})
        yield self._end_item(item | {key: arguments, "status": "completed"})

    def _begin_item(self, item: Json) -> Iterator[str]:
        yield from self._end_text_item()
        self._open_item = item
        yield self._event("output_item.added", output_index=len(self._finished_items), item=item)

    def _end_item(self, finished: Json) -> str:
        """Add the open item to the response in its `finished` form, and return the event for it."""
        index = len(self._finished_items)
        self._finished_items.append(finished)
        self._open_item = None
        self._open_text = []
        return self._event("output_item.done", output_index=index, item=finished)

    def _text_event(self, item: Json, kind: str, **fields: Any) -> str:
        return self._item_event(item, kind, content_index=0, **fields)

    def _item_event(self, item: Json, kind: str, **fields: Any) -> str:
        index = len(self._finished_items)
        return self._event(kind, item_id=item["id"], output_index=index, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        number = next(self._sequence_numbers)
        data = {"type": f"response.{kind}", "sequence_number": number, **fields}
        return sse_event(data, named=True)


def _error_code(error: ErrorInfo) -> str:
    """Return the code of a failed response. By it, Codex chooses to compact, give up or retry."""
    if error.code == "context_length_exceeded":
        return error.code
    if error.code == "overloaded":
        return "rate_limit_exceeded"
    return "invalid_prompt" if error.status == 400 else "server_error"


def _new_item(fields: Json) -> Json:
    prefix = _NAMES_BY_ITEM_TYPE[fields["type"]].id_prefix
    return {"id": new_id(prefix), **fields, "status": "in_progress"}


def _event_stem(item: Json) -> str:
    return _NAMES_BY_ITEM_TYPE[item["type"]].event_stem


def _content_part(item: Json, text: str) -> Json:
    part: Json = {"type": _event_stem(item), "text": text}
    if item["type"] == "message":
        part["annotations"] = []
    return part


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        **cache_explanation(usage),
    }

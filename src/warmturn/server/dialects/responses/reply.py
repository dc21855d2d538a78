"""Writes a response as output items."""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from warmturn.api.caller import Caller
from warmturn.api.generation import Deliver, Generation
from warmturn.api.options import pick_options, validate
from warmturn.api.reply import needs_grammar
from warmturn.api.results import Chunk, Result, ToolCall, Usage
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
from warmturn.server.dialects.responses.request import Body, State
from warmturn.server.dialects.responses.tools import INPUT, Toolbox

# By the item's type: how its id begins, and the stem of the events for its text.
_KINDS = {
    "reasoning": ("rs_", "reasoning_text"),
    "message": ("msg_", "output_text"),
    "function_call": ("fc_", "function_call_arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input"),
}


class Responses(Exchange):
    fields = (State, Body)

    def __init__(self, site: Site, data: Any) -> None:
        validate(State, data).check()
        body = validate(Body, data)
        self.streamed = body.stream
        self._service = site.service
        self._options = pick_options(body)
        self._toolbox = Toolbox(site, body.tools)
        self._conversation = body.conversation(self._toolbox)
        self.needs_grammar = needs_grammar(self._conversation)
        self._pack = "reasoning.encrypted_content" in body.include
        self._output: list[Json] = []  # the items that have ended
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": site.name,
            "status": "in_progress",
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "tools": [],  # SDKs need the field. Several events would each repeat the definitions
            **body.model_dump(include={"tool_choice", "parallel_tool_calls"}, exclude_none=True),
        }
        self._numbers = count()
        self._item: Json = {}  # the one being written
        self._pieces: list[str] = []  # of its text

    def start(self, deliver: Deliver, caller: Caller) -> Generation:
        return self._service.chat(self._conversation, self._options, deliver, caller)

    def whole(self, result: Result) -> Json:
        for _ in self.events(replace(as_chunk(0, result.choices[0]), usage=result.usage)):
            pass
        return self._response

    def opening(self) -> Iterator[str]:
        yield self._event("created", response=self._response)
        yield self.keep_alive()

    def events(self, chunk: Chunk) -> Iterator[str]:
        yield from self._write(chunk.reasoning, {"type": "reasoning", "summary": []})
        yield from self._write(chunk.text, {"type": "message", "role": "assistant"})
        for call in chunk.tool_calls:
            yield from self._call(call)
        if chunk.usage:
            status = "incomplete" if chunk.finish_reason == "length" else "completed"
            yield from self._end_text(status)
            details = {"reason": "max_output_tokens"} if status == "incomplete" else None
            usage = _usage(chunk.usage)
            self._response.update(status=status, incomplete_details=details, usage=usage)
            yield self._event(status, response=self._response)

    def keep_alive(self) -> str:
        return self._event("in_progress", response=self._response)

    def failure(self, refusal: Refusal) -> str:
        error = {"code": "server_error", "message": refusal.message}
        return self._event("failed", response=self._response | {"status": "failed", "error": error})

    def _write(self, text: str, item: Json) -> Iterator[str]:
        if not text:
            return
        if self._item.get("type") != item["type"]:
            yield from self._begin(item | {"content": []})
            yield self._text_event("content_part.added", part=self._part(""))
        self._pieces.append(text)
        yield self._text_event(f"{self._stem}.delta", delta=text, logprobs=[])

    def _end_text(self, status: str = "completed") -> Iterator[str]:
        if not self._item:
            return
        text = "".join(self._pieces)
        part = self._part(text)
        yield self._text_event(f"{self._stem}.done", text=text, logprobs=[])
        yield self._text_event("content_part.done", part=part)
        if self._pack and self._item["type"] == "reasoning":
            self._item["encrypted_content"] = pack(text)
        yield self._end({"content": [part], "status": status})

    def _call(self, call: ToolCall) -> Iterator[str]:
        item = self._toolbox.item(call)
        field = INPUT if INPUT in item else "arguments"
        yield from self._begin(item | {field: ""})
        yield self._item_event(f"{self._stem}.delta", delta=item[field])
        yield self._item_event(f"{self._stem}.done", name=item["name"], **{field: item[field]})
        yield self._end(item | {"status": "completed"})

    def _begin(self, item: Json) -> Iterator[str]:
        yield from self._end_text()
        self._item = {"id": new_id(_KINDS[item["type"]][0]), **item, "status": "in_progress"}
        yield self._event("output_item.added", output_index=len(self._output), item=self._item)

    def _end(self, fields: Json) -> str:
        item, self._item, self._pieces = self._item | fields, {}, []
        self._output.append(item)
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    @property
    def _stem(self) -> str:
        return _KINDS[self._item["type"]][1]

    def _part(self, text: str) -> Json:
        part = {"type": self._stem, "text": text}
        return {**part, "annotations": []} if self._item["type"] == "message" else part

    def _text_event(self, kind: str, **fields: Any) -> str:
        return self._item_event(kind, content_index=0, **fields)

    def _item_event(self, kind: str, **fields: Any) -> str:
        return self._event(kind, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        data = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        return server_sent(data, named=True)


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        **explanation(usage),
    }

"""Writes a reply as output items, and makes the events that stream them."""

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from warmturn.api.results import Chunk, PartialCall, ToolCall
from warmturn.api.tools import CUSTOM_INPUT
from warmturn.server.dialects.base import Json, new_id, pack_reasoning, sse_event
from warmturn.server.dialects.responses.custom_tools import InputDecoder
from warmturn.server.dialects.responses.tools import ToolAdapter


class _ItemNames(NamedTuple):
    id_prefix: str
    # The item's text goes out as `response.<event_stem>.delta` and `response.<event_stem>.done`.
    # For reasoning and messages, this is also the type of the content part. An item that has no
    # stem goes out whole.
    event_stem: str = ""
    text_field: str = ""  # the field of a call that holds that text


_NAMES_BY_ITEM_TYPE = {
    "reasoning": _ItemNames("rs_", "reasoning_text"),
    "message": _ItemNames("msg_", "output_text"),
    "function_call": _ItemNames("fc_", "function_call_arguments", "arguments"),
    "custom_tool_call": _ItemNames("ctc_", "custom_tool_call_input", CUSTOM_INPUT),
    "shell_call": _ItemNames("sh_"),
    "local_shell_call": _ItemNames("lsh_"),
    "apply_patch_call": _ItemNames("apc_"),
    "tool_search_call": _ItemNames("tsc_"),
}


class OutputWriter:
    """Owns a response's output items, the one that is being written, and the events' numbers.

    Reasoning, text and each tool call are separate items, and one is open at a time.
    """

    def __init__(
        self, tools: ToolAdapter, packs_reasoning: bool, max_built_in_calls: int | None
    ) -> None:
        self.items: list[Json] = []  # those that have ended
        self._tools = tools
        self._packs_reasoning = packs_reasoning
        self._built_in_calls_left = max_built_in_calls
        self._sequence_numbers = count()
        self._open_item: Json | None = None
        self._open_text: list[str] = []  # the pieces of the open item's text that have been sent
        self._input_decoder = InputDecoder()  # for the open item, if it is a custom tool's call

    def event(self, kind: str, **fields: Any) -> str:
        """Return the stream's next event."""
        number = next(self._sequence_numbers)
        data = {"type": f"response.{kind}", "sequence_number": number, **fields}
        return sse_event(data, named=True)

    def write(self, chunk: Chunk) -> Iterator[str]:
        if chunk.reasoning:
            yield from self._write_text(chunk.reasoning, {"type": "reasoning", "summary": []})
        if chunk.text:
            yield from self._write_text(chunk.text, {"type": "message", "role": "assistant"})
        for call in chunk.tool_calls:
            yield from self._write_call(call)
        if chunk.partial_call:
            yield from self._write_partial_call(chunk.partial_call)

    def end_open_item(self, status: str = "completed") -> Iterator[str]:
        """End the open item, if there is one. A call that is still open was never finished."""
        item = self._open_item
        if item is None:
            return
        if "call_id" in item:
            self._abandon_call(item)
            return
        text = "".join(self._open_text)
        part = _content_part(item, text)
        yield self._text_event(item, f"{_event_stem(item)}.done", text=text, logprobs=[])
        yield self._text_event(item, "content_part.done", part=part)
        if self._packs_reasoning and item["type"] == "reasoning":
            item["encrypted_content"] = pack_reasoning(text)
        yield self._finish_item(item | {"content": [part], "status": status})

    def _write_text(self, text: str, fields: Json) -> Iterator[str]:
        """Add text to the open item. If that is of another type, first begin one with `fields`."""
        if self._open_item is None or self._open_item["type"] != fields["type"]:
            item = _new_item(fields | {"content": []})
            yield from self._begin_item(item)
            yield self._text_event(item, "content_part.added", part=_content_part(item, ""))
        else:
            item = self._open_item
        self._open_text.append(text)
        yield self._text_event(item, f"{_event_stem(item)}.delta", delta=text, logprobs=[])

    def _write_partial_call(self, call: PartialCall) -> Iterator[str]:
        if self._tools.is_built_in(call.name):
            return  # only the whole call shows which type of item can hold it
        item = self._open_call(call.id)
        if item is None:
            item = _new_item(self._tools.empty_item(call.id, call.name))
            yield from self._begin_item(item)
        is_custom = CUSTOM_INPUT in item
        delta = self._input_decoder.push(call.arguments) if is_custom else call.arguments
        if delta:
            yield self._call_delta(item, delta)

    def _write_call(self, call: ToolCall) -> Iterator[str]:
        """Write a whole call, or the rest of one that has been streamed."""
        if self._built_in_calls_left is not None and self._tools.is_built_in(call.name):
            if self._built_in_calls_left == 0:
                return
            self._built_in_calls_left -= 1
        fields = self._tools.output_item(call)
        key = _NAMES_BY_ITEM_TYPE[fields["type"]].text_field
        item = self._open_call(call.id)
        if item is None:
            item = _new_item(fields | {key: ""} if key else fields)
            yield from self._begin_item(item)
        if key:
            text = fields[key]
            if rest := text[len("".join(self._open_text)) :]:
                yield self._call_delta(item, rest)
            done = f"{_event_stem(item)}.done"
            yield self._item_event(item, done, name=item["name"], **{key: text})
        yield self._finish_item(item | fields | {"status": "completed"})

    def _abandon_call(self, item: Json) -> None:
        """End a call without `output_item.done`, since Codex runs whatever that event holds.

        The item stays in the output. The SDK's stream helper needs it there, and later items keep
        their indices. Its arguments are not valid JSON, so they cannot be run by mistake. A part
        of a custom tool's input could be, so that is left out.
        """
        if "arguments" in item:
            item = item | {"arguments": "".join(self._open_text)}
        self._close_item(item | {"status": "incomplete"})

    def _open_call(self, call_id: str) -> Json | None:
        """Return the open item if it is this call."""
        item = self._open_item
        return item if item is not None and item.get("call_id") == call_id else None

    def _begin_item(self, item: Json) -> Iterator[str]:
        yield from self.end_open_item()
        self._open_item = item
        yield self.event("output_item.added", output_index=len(self.items), item=item)

    def _finish_item(self, finished: Json) -> str:
        index = len(self.items)
        self._close_item(finished)
        return self.event("output_item.done", output_index=index, item=finished)

    def _close_item(self, final_form: Json) -> None:
        self.items.append(final_form)
        self._open_item = None
        self._open_text = []
        self._input_decoder = InputDecoder()

    def _call_delta(self, item: Json, delta: str) -> str:
        self._open_text.append(delta)
        return self._item_event(item, f"{_event_stem(item)}.delta", delta=delta)

    def _text_event(self, item: Json, kind: str, **fields: Any) -> str:
        return self._item_event(item, kind, content_index=0, **fields)

    def _item_event(self, item: Json, kind: str, **fields: Any) -> str:
        return self.event(kind, item_id=item["id"], output_index=len(self.items), **fields)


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

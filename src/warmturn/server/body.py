"""Reads a request's body and parses it, within limits that keep both steps quick."""

import asyncio
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from warmturn.api.image_parts import image_characters
from warmturn.api.messages import MAX_MESSAGES
from warmturn.api.surrogates import parse_json
from warmturn.errors import RequestError
from warmturn.server.dialects.responses.items import MAX_ITEMS
from warmturn.server.quota import Take

SLOWEST_RATE = 4 << 10  # bytes a second at which a body must arrive
# A body may fall this far behind that rate, so this is also the longest that it may pause.
BODY_SECONDS = 15.0
# Parsing is one call that holds the GIL, and its cost grows with the number of JSON values.
MAX_VALUES = 500_000
# The limit for a raw prompt, which may be a list of token ids. Numbers are cheap to parse.
MAX_TOKEN_IDS = 4_000_000
MAX_ALL_PARTS = 65_536  # content parts and tool calls in a whole conversation

# These fields keep their lone surrogates, so that the chat template's intake reports them as it
# replaces them, and a raw prompt is refused. In all the others they are replaced at once, since
# much code cannot encode them.
_PROMPT_FIELDS = (
    "messages",
    "system",
    "input",
    "instructions",
    "tools",
    "chat_template_kwargs",
    "prompt",
)
# The fields of a message or an input item that may hold a list of parts, in any dialect.
_PART_FIELDS = ("content", "tool_calls", "output", "summary")
# This much of each body is outside the quota, so that large bodies cannot lock small ones out.
_QUOTA_FREE_BYTES = 32 << 10
_ESCAPED_GROWTH = 1.125  # the bytes for a character of base64, whose slashes JSON may escape
_SLICE_BYTES = 128 << 10  # how much text `count_values` looks at in one step
# Counting needs only quotes, commas and opening brackets. These are all the other bytes.
_IRRELEVANT_BYTES = bytes(byte for byte in range(256) if byte not in b'",[{')


class JsonCounts(NamedTuple):
    values: int  # an empty array or object counts as two
    containers: int  # arrays and objects
    strings: int  # including keys


async def read_body(request: Request, max_bytes: int, take_from_quota: Take) -> bytearray:
    """Return the whole body, or raise if it is too large or too slow.

    `take_from_quota` is called with the size of each piece as it arrives.
    """
    too_large = f"the body is larger than the limit of {max_bytes >> 20} MiB"
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise HTTPException(413, too_large)
    now = asyncio.get_running_loop().time
    body = bytearray()
    deadline = now() + BODY_SECONDS
    try:
        async with asyncio.timeout_at(deadline) as timeout:
            async for piece in request.stream():
                new_size = len(body) + len(piece)
                if new_size > max_bytes:
                    raise HTTPException(413, too_large)
                if new_size > _QUOTA_FREE_BYTES:
                    take_from_quota(new_size - max(len(body), _QUOTA_FREE_BYTES))
                body += piece
                # Each piece earns more time, but a fast start cannot save up for a long pause.
                earned_seconds = len(piece) / SLOWEST_RATE
                deadline = min(deadline + earned_seconds, now() + BODY_SECONDS)
                timeout.reschedule(deadline)
    except ClientDisconnect:
        raise RequestError("the connection closed before the body ended") from None
    except TimeoutError:
        message = (
            f"the body stopped for {BODY_SECONDS:g} seconds, or came slower than the limit of "
            f"{SLOWEST_RATE >> 10} KiB a second"
        )
        raise HTTPException(408, message, {"Connection": "close"}) from None
    return body


def parse_body(body: bytearray, takes_token_ids: bool) -> tuple[Any, int]:
    """Return the parsed JSON and the number of values in it, or raise if it has too many.

    With `takes_token_ids`, the body holds raw prompts, and may have long lists of numbers.
    """
    max_values = MAX_TOKEN_IDS if takes_token_ids else MAX_VALUES
    counts = count_values(body, max_values)
    _check_count(counts.values, max_values, "JSON values")
    if takes_token_ids:
        _check_count(counts.containers + counts.strings, MAX_VALUES, "strings, arrays and objects")
    data = _parse(body)
    if takes_token_ids:
        return data, counts.values
    _check_conversation_length(data, counts.values)
    values = counts.values
    for arguments in _tool_call_arguments(data):
        values += count_values(arguments.encode(errors="replace")).values
        _check_count(values, max_values, "JSON values, with those in its tool calls' arguments")
    return data, values


def check_size_without_images(data: Any, size: int, max_bytes: int) -> None:
    """Raise if a parsed body of `size` bytes has over `max_bytes` that are not images."""
    if size > max_bytes and size - _ESCAPED_GROWTH * image_characters(data) > max_bytes:
        limit = f"the limit of {max_bytes >> 20} MiB"
        raise HTTPException(413, f"apart from its images, the body is larger than {limit}")


def _parse(body: bytearray) -> Any:
    try:
        as_sent, data = parse_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if isinstance(data, dict):
        data.update({name: as_sent[name] for name in _PROMPT_FIELDS if name in data})
    return data


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise HTTPException(413, f"the body holds more than the limit of {limit} {what}")


def _check_conversation_length(data: Any, value_count: int) -> None:
    """Refuse too many messages or parts before pydantic sees them.

    pydantic would validate every entry of a list, which is slow, before it checked the length.
    """
    for name, max_entries in (("messages", MAX_MESSAGES), ("input", MAX_ITEMS)):
        entries = _list_field(data, name)
        if len(entries) > max_entries:
            raise RequestError(f"{name}: must have at most {max_entries} entries", name)
        if value_count <= MAX_ALL_PARTS:
            continue  # each part is a value
        parts: list[Any] = []
        for entry in entries:
            for key in _PART_FIELDS:
                parts += _list_field(entry, key)
        part_count = len(parts)
        if part_count <= MAX_ALL_PARTS:
            # A tool result is a part that has parts of its own.
            part_count += sum(len(_list_field(part, "content")) for part in parts)
        if part_count > MAX_ALL_PARTS:
            raise RequestError(
                f"{name}: must have at most {MAX_ALL_PARTS} parts and tool calls in all", name
            )


def _tool_call_arguments(data: Any) -> Iterator[str]:
    """Yield each tool call's arguments that are JSON inside a string, as OpenAI's APIs send them.

    Those strings are parsed later, so the values in them count towards the limit too.
    """
    calls = list(_list_field(data, "input"))
    for message in _objects(_list_field(data, "messages")):
        if "tool_calls" in message:
            calls += [call.get("function") for call in _objects(_list_field(message, "tool_calls"))]
        if "function_call" in message:
            calls.append(message["function_call"])
        if isinstance(content := message.get("content"), list):
            calls += content  # Anthropic's calls are among these
    for call in _objects(calls):
        arguments = call.get("input" if call.get("type") == "tool_use" else "arguments")
        if isinstance(arguments, str):
            yield arguments


def _objects(values: list[Any]) -> list[dict[str, Any]]:
    return [value for value in values if isinstance(value, dict)]


def _field(data: Any, key: str) -> Any:
    """Return a field of JSON that has not been validated, or None if there is no such field."""
    return data.get(key) if isinstance(data, dict) else None


def _list_field(data: Any, key: str) -> list[Any]:
    value = _field(data, key)
    return value if isinstance(value, list) else []


def count_values(text: bytes | bytearray, stop_after: int = MAX_VALUES) -> JsonCounts:
    """Count the values in JSON text without parsing it. Stop once there are over `stop_after`.

    Every value but the outermost follows a comma or an opening bracket that is outside any string.
    """
    commas = 0
    containers = 0
    quotes = 0
    start = 0
    while start < len(text) and commas + containers < stop_after:
        piece = bytes(text[start : start + _SLICE_BYTES])
        start += _SLICE_BYTES
        if b"\\" in piece:
            # With these two escapes gone, every quote begins or ends a string.
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            if piece.endswith(b"\\"):
                start += 1  # skip the escaped character, which begins the next slice
        # Between quotes, the runs lie outside and inside strings by turns. After an odd number of
        # quotes, the slice begins inside a string.
        runs = piece.translate(None, _IRRELEVANT_BYTES).split(b'"')
        outside_strings = b"".join(runs[quotes % 2 :: 2])
        quotes += len(runs) - 1
        new_commas = outside_strings.count(b",")
        commas += new_commas
        containers += len(outside_strings) - new_commas
    return JsonCounts(values=1 + commas + containers, containers=containers, strings=quotes // 2)

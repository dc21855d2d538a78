"""Reads a request's body, and parses it if that can be done quickly."""

import asyncio
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastapi import Request
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from warmturn.api.messages import MAX_MESSAGES
from warmturn.errors import RequestError
from warmturn.server.budget import Take
from warmturn.server.dialects.responses.request import MAX_ITEMS

# A body may fall this far behind the slowest rate, so it may also pause for this long.
BODY_SECONDS = 15.0
SLOWEST_RATE = 4 << 10  # bytes a second
# Parsing is one call that holds the interpreter lock, and its cost follows the number of values.
MAX_VALUES = 500_000
MAX_TOKEN_IDS = 4_000_000  # numbers are cheap, and a raw prompt may be made of them
MAX_ALL_PARTS = 65_536  # in a whole history
_PARTS = ("content", "tool_calls", "output", "summary")
# So much of each body is outside the budget, so that large bodies cannot lock small ones out.
_UNCOUNTED = 32 << 10
_SLICE = 128 << 10
_NOT_COUNTED = bytes(byte for byte in range(256) if byte not in b'",[{')


class Counts(NamedTuple):
    """Of JSON text. An empty array or object counts as two values."""

    values: int
    containers: int  # arrays and objects
    strings: int  # keys too


async def read_body(request: Request, limit: int, take: Take) -> bytearray:
    """`take` is given the bytes as they arrive."""
    too_large = f"the body is larger than the limit of {limit >> 20} MiB"
    if int(request.headers.get("content-length", 0)) > limit:
        raise HTTPException(413, too_large)
    now = asyncio.get_running_loop().time
    body = bytearray()
    due = now() + BODY_SECONDS
    try:
        async with asyncio.timeout_at(due) as deadline:
            async for piece in request.stream():
                size = len(body) + len(piece)
                if size > limit:
                    raise HTTPException(413, too_large)
                if size > _UNCOUNTED:
                    take(size - max(len(body), _UNCOUNTED))
                body += piece
                due = min(due + len(piece) / SLOWEST_RATE, now() + BODY_SECONDS)
                deadline.reschedule(due)
    except ClientDisconnect:
        raise RequestError("the connection closed before the body ended") from None
    except TimeoutError:
        message = (
            f"the body stopped for {BODY_SECONDS:g} seconds, or came slower than the limit of "
            f"{SLOWEST_RATE >> 10} KiB a second"
        )
        raise HTTPException(408, message, {"Connection": "close"}) from None
    return body


def parse_body(body: bytearray, token_ids: bool) -> tuple[Any, int]:
    """Return the data and how many values it has. `token_ids` allows for long lists of numbers."""
    most = MAX_TOKEN_IDS if token_ids else MAX_VALUES
    values, containers, strings = count_values(body, most)
    _check_count(values, most, "JSON values")
    if token_ids:
        _check_count(containers + strings, MAX_VALUES, "strings, arrays and objects")
    try:
        # This parser also refuses lone surrogates and very deep nesting.
        data = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if token_ids:
        return data, values
    _check_history(data)
    for arguments in _argument_texts(data):
        values += count_values(arguments.encode()).values
        _check_count(values, most, "JSON values, with those in its tool calls' arguments")
    return data, values


def _check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise HTTPException(413, f"the body holds more than the limit of {most} {what}")


def _check_history(data: Any) -> None:
    """pydantic would validate a list's entries, which is slow, before it looked at its length."""
    for name, most in (("messages", MAX_MESSAGES), ("input", MAX_ITEMS)):
        entries = _list_at(data, name)
        if len(entries) > most:
            raise RequestError(f"{name}: must have at most {most} entries", name)
        parts = [part for entry in entries for key in _PARTS for part in _list_at(entry, key)]
        if len(parts) <= MAX_ALL_PARTS:  # a tool result has parts of its own
            parts += [inner for part in parts for inner in _list_at(part, "content")]
        if len(parts) > MAX_ALL_PARTS:
            raise RequestError(
                f"{name}: must have at most {MAX_ALL_PARTS} parts and tool calls in all", name
            )


def _argument_texts(data: Any) -> Iterator[str]:
    """OpenAI's dialects carry a call's arguments as JSON within a string, which is parsed too."""
    calls = list(_list_at(data, "input"))
    for message in _list_at(data, "messages"):
        calls += (_at(call, "function") for call in _list_at(message, "tool_calls"))
    for call in calls:
        if isinstance(arguments := _at(call, "arguments"), str):
            yield arguments


def _at(data: Any, key: str) -> Any:
    return data.get(key) if isinstance(data, dict) else None


def _list_at(data: Any, key: str) -> list[Any]:
    found = _at(data, key)
    return found if isinstance(found, list) else []


def count_values(text: bytes | bytearray, most: int = MAX_VALUES) -> Counts:
    """Count without parsing, a slice at a time. It stops once it is past `most` values."""
    commas = containers = quotes = 0
    start = 0
    while start < len(text) and commas + containers < most:
        piece = bytes(text[start : start + _SLICE])
        start += _SLICE
        if b"\\" in piece:
            # With these two escapes gone, every quote begins or ends a string.
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            if piece.endswith(b"\\"):
                start += 1  # past the character that it escapes
        parts = piece.translate(None, _NOT_COUNTED).split(b'"')
        outside = b"".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        commas += outside.count(b",")
        containers += len(outside) - outside.count(b",")
    return Counts(1 + commas + containers, containers, quotes // 2)

"""Reads a request's body, and parses it if that can be done quickly."""

import asyncio
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastapi import Request
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from warmturn.errors import RequestError
from warmturn.server.budget import Take

# A body may fall this far behind the slowest rate, so it may also pause for this long.
BODY_SECONDS = 15.0
SLOWEST_RATE = 4 << 10  # bytes a second
# Parsing is one call that holds the interpreter lock, and its cost follows the number of values.
MAX_VALUES = 500_000
MAX_TOKEN_IDS = 4_000_000  # numbers are cheap, and a raw prompt may be made of them
# So much of each body is outside the budget, so that large bodies cannot lock small ones out.
_UNCOUNTED = 32 << 10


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
    values, containers, strings = count_values(body)
    _check_count(values, most, "JSON values")
    if token_ids:
        _check_count(containers + strings, MAX_VALUES, "strings, arrays and objects")
    try:
        # This parser also refuses lone surrogates and very deep nesting.
        data = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    for arguments in () if token_ids else _argument_texts(data):
        values += count_values(arguments.encode()).values
        _check_count(values, most, "JSON values, with those in its tool calls' arguments")
    return data, values


def _check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise HTTPException(413, f"the body holds more than the limit of {most} {what}")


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


def count_values(text: bytes | bytearray) -> Counts:
    """Count without parsing. Far past the limit, this is only a lower bound."""
    # With these two escapes gone, every quote begins or ends a string.
    plain = bytes(text).replace(b"\\\\", b"").replace(b'\\"', b"")
    strings = plain.count(b'"') // 2
    if strings > 2 * MAX_VALUES:  # at most half are keys
        return Counts((strings + 1) // 2, 0, strings)
    outside = b"".join(plain.split(b'"')[::2])
    containers = outside.count(b"[") + outside.count(b"{")
    return Counts(1 + outside.count(b",") + containers, containers, strings)

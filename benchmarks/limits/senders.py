"""The ways in which the limits benchmark sends its inputs. Each returns the server's answer."""

import select
import socket
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import NamedTuple

from benchmarks.limits.inputs import HEALTH

Address = tuple[str, int]

PATIENCE = 60.0  # seconds for any one answer
_STATUS_LINE_BYTES = len("HTTP/1.1 200")


class Answer(NamedTuple):
    status: int | None  # None if the client hung up, or the server did without answering
    seconds: float
    is_right: bool
    must_be_quick: bool
    slowest_repeat: float = 0.0


def repeat(address: Address, request: bytes, wanted: Collection[int], seconds: float) -> Answer:
    """Send the request back to back. The answer's time is that of the first."""
    deadline = time.monotonic() + seconds
    status, first = _ask(address, request)
    slowest = first
    while status in wanted and time.monotonic() < deadline:
        status, took = _ask(address, request)
        slowest = max(slowest, took)
    return Answer(
        status, first, status in wanted, must_be_quick=status != 200, slowest_repeat=slowest
    )


def abandon(address: Address, request: bytes, seconds: float) -> Answer:
    """Send the request again and again, and hang up each time without reading."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with socket.create_connection(address, PATIENCE) as connection:
            connection.sendall(request)
            time.sleep(0.1)
    return Answer(None, 0, is_right=True, must_be_quick=False)


def flood(address: Address, count: int, sent: bytes, seconds: float) -> Answer:
    """Hold `count` connections open. The answer is the worst health check made meanwhile."""
    checks = []
    deadline = time.monotonic() + seconds
    with ExitStack() as held:
        for number in range(count):
            held.enter_context(socket.create_connection(address, PATIENCE)).sendall(sent)
            if number % (count // 10) == 0:
                checks.append(_ask(address, HEALTH))
        checks.append(_ask(address, HEALTH))
        while time.monotonic() < deadline:
            time.sleep(0.1)
            checks.append(_ask(address, HEALTH))
    failed = [(status, took) for status, took in checks if status != 200]
    status, took = max(failed or checks, key=lambda check: check[1])
    return Answer(status, took, status == 200, must_be_quick=True)


def trickle(address: Address, stated_seconds: float, start: bytes) -> Answer:
    """Send `start`, then single bytes. The answer's time counts from the stated deadline."""
    began = time.monotonic()
    with socket.create_connection(address, PATIENCE) as connection:
        connection.sendall(start)
        while not select.select([connection], [], [], 0.3)[0]:
            if time.monotonic() > began + PATIENCE:
                raise TimeoutError
            connection.sendall(b"x")
        status = _read_status(connection)
    late = time.monotonic() - began - stated_seconds
    return Answer(status, late, status == 408, must_be_quick=True)


def _ask(address: Address, request: bytes) -> tuple[int | None, float]:
    """Return the status, and the seconds since the first byte was sent."""
    began = time.monotonic()
    with socket.create_connection(address, PATIENCE) as connection:
        with suppress(ConnectionError):  # a refusal may come before the request's end
            connection.sendall(request)
        return _read_status(connection), time.monotonic() - began


def _read_status(connection: socket.socket) -> int | None:
    line = connection.recv(_STATUS_LINE_BYTES)
    if len(line) < _STATUS_LINE_BYTES:
        return None
    return int(line[-3:])

"""Deadlines for connections, and a cap on how many are open.

uvicorn has no deadline before a request's first line or for a reply that is not read. Its own cap,
`limit_concurrency`, closes nothing and refuses /health too. So this extends its protocol.
"""

import asyncio
import resource
import time
from collections import defaultdict
from contextlib import suppress
from enum import Enum, auto
from http import HTTPStatus
from typing import Any, NamedTuple, Self

import h11
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from uvicorn.protocols.http.h11_impl import H11Protocol

from warmturn.server.access import Access
from warmturn.server.dialects.base import Refusal, to_json
from warmturn.server.dialects.openai import error_body
from warmturn.server.pace import Pace, Refusals

MAX_CONNECTIONS = 4096
MAX_HEAD = 64 << 10  # bytes of a request's line and headers, and of what is pipelined behind it
HEAD_SECONDS = 10.0
UNREAD_SECONDS = 60.0  # that a reply may wait for a client that takes none of it
# Connections accepted at a time. A few batches are open before the cap sees the first.
ACCEPT_BATCH = 8

_OTHER_FILES = 256  # kept for the disk tier, the remote tier and those batches
_SHUTDOWN_SECONDS = 3.0  # less than uvicorn waits before it cancels requests, with a traceback each
# A read that takes longer than this to parse is made of tiny chunks or headers.
_SLOW_READ_SECONDS = 0.005


class Capacity(NamedTuple):
    connections: int
    # Fewer, so that some connection can always be closed for a newcomer such as a health check.
    requests: int

    @classmethod
    def of_this_process(cls) -> Self:
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        connections = MAX_CONNECTIONS
        if files != resource.RLIM_INFINITY:
            connections = min(connections, max(files - _OTHER_FILES, files // 2))
        return cls(connections, connections * 3 // 4)


def raise_file_limit() -> None:
    """The soft limit is often 1,024, which is less than a full queue of requests needs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_CONNECTIONS + _OTHER_FILES
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class _Phase(Enum):
    HEAD = auto()  # a request's head is due, or the rest of a body that has been refused
    BODY = auto()  # the route reads it, under a deadline of its own
    REPLY = auto()
    IDLE = auto()  # between requests


class _Group(NamedTuple):
    """Connections that have made a request, and that one flood would have in common."""

    tenant: str | None  # of the latest request, or None if that had no valid key
    uploading: bool


class Connections:
    """All of a server's connections. At the cap, one that waits for its client makes room."""

    def __init__(self, cap: int, access: Access, refusals: Refusals) -> None:
        self.refusals = refusals
        self._cap = cap
        self._access = access
        self._open: set[_Connection] = set()
        # Those that wait, the longest silent first. Under None are those yet to make a request.
        self._waiting: dict[_Group | None, dict[_Connection, None]] = defaultdict(dict)
        # Every client begins there, so some must be left time to send their first request.
        self._room_for_new = max(ACCEPT_BATCH, cap // 16)
        self.slow_reads = Pace()
        self.buffer = memoryview(bytearray(MAX_HEAD))  # each read is copied out before the next

    def protocol(self) -> type[asyncio.Protocol]:
        """A class for uvicorn's `http` setting."""

        class Connection(_Connection):
            everyone = self

        return Connection

    def add(self, connection: "_Connection") -> None:
        self._open.add(connection)
        self._waiting[None][connection] = None
        if len(self._open) > self._cap:
            silent = next(iter(self._first_to_close()))
            self.remove(silent)
            silent.evict(f"the server is at its limit of {self._cap} connections")

    def _first_to_close(self) -> dict["_Connection", None]:
        new = self._waiting[None]
        if len(new) > self._room_for_new:
            return new
        # The largest group, so that a flood of requests closes its own connections too.
        groups = [members for group, members in self._waiting.items() if group is not None]
        return max(groups, key=len, default=None) or new

    def remove(self, connection: "_Connection") -> None:
        self._open.discard(connection)
        self._waiting[connection.group].pop(connection, None)

    def heard(self, connection: "_Connection", group: _Group | None, waiting: bool) -> None:
        self._waiting[connection.group].pop(connection, None)
        connection.group = group
        if waiting and connection in self._open:
            self._waiting[group][connection] = None

    def tenant_of(self, headers: list[tuple[bytes, bytes]]) -> str | None:
        with suppress(HTTPException):
            return self._access.tenant(Headers(raw=headers))
        return None


class _Connection(H11Protocol, asyncio.BufferedProtocol):
    everyone: Connections

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self.group: _Group | None = None  # until its first request
        self._phase: _Phase | None = None
        self._read_deadline: asyncio.TimerHandle | None = None
        self._write_deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._enter(_Phase.HEAD)
        self.everyone.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.everyone.remove(self)
        self._unset_keepalive_if_required()
        for deadline in (self._read_deadline, self._write_deadline):
            if deadline:
                deadline.cancel()

    def get_buffer(self, sizehint: int) -> memoryview:
        """h11 checks the size only of a head that is unfinished, so read no further than that."""
        if self.conn.their_state is h11.IDLE:
            return self.everyone.buffer[: max(1, MAX_HEAD - self._unparsed())]
        return self.everyone.buffer

    def buffer_updated(self, nbytes: int) -> None:
        began = time.thread_time()
        self.data_received(bytes(self.everyone.buffer[:nbytes]))
        seconds = time.thread_time() - began
        self._advance()
        if seconds > _SLOW_READ_SECONDS:
            self._rest(seconds)

    def on_response_complete(self) -> None:
        self.cycle.body = bytearray()  # what a refusal left unread
        self._phase = None  # the next request gets a whole deadline
        super().on_response_complete()
        self._advance()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_deadline:
            self._write_deadline.cancel()

    def shutdown(self) -> None:
        if self.transport.is_closing():
            self.transport.abort()
            return
        super().shutdown()
        self.loop.call_later(_SHUTDOWN_SECONDS, self.transport.abort)

    def send_400_response(self, msg: str) -> None:
        """uvicorn's own raises if a response has begun, and lets the route write a second one."""
        self._refuse(400, "the request is not valid HTTP/1.1")

    def evict(self, reason: str) -> None:
        self._refuse(503, reason)
        self.transport.abort()

    def _advance(self) -> None:
        """Follow what uvicorn has made of the last read or response."""
        state = self.conn.their_state
        if self.transport.is_closing():
            self._enter(_Phase.IDLE)
        elif state is h11.IDLE and self._unparsed() >= MAX_HEAD:
            self._refuse_head()
        elif self.cycle is None or self.cycle.response_complete:
            begun = state is not h11.IDLE or self._unparsed()
            self._enter(_Phase.HEAD if begun else _Phase.IDLE)
        elif state is h11.SEND_BODY:
            self._enter(_Phase.BODY)
        elif self._unparsed() > MAX_HEAD:
            self._refuse(400, f"more than the limit of {MAX_HEAD >> 10} KiB was pipelined")
        else:
            # uvicorn stops reading behind a pipelined request, and would then miss a hang-up.
            self.flow.resume_reading()
            self._enter(_Phase.REPLY)

    def _enter(self, phase: _Phase) -> None:
        group = self.group
        if phase is not self._phase:
            self._phase = phase
            if phase in (_Phase.BODY, _Phase.REPLY):
                group = _Group(self.everyone.tenant_of(self.headers), phase is _Phase.BODY)
            elif group is not None:
                group = _Group(group.tenant, uploading=False)
            if self._read_deadline:
                self._read_deadline.cancel()
            if phase is _Phase.HEAD:
                self._read_deadline = self.loop.call_later(HEAD_SECONDS, self._time_out)
            elif phase is _Phase.IDLE:
                # uvicorn's own timer is off for good once the end of a refused body has come.
                seconds = self.timeout_keep_alive
                self._read_deadline = self.loop.call_later(seconds, self.transport.close)
        # Only a POST counts against the cap on requests, so no other may keep its connection.
        served = phase is _Phase.REPLY and self.scope["method"] == "POST"
        self.everyone.heard(self, group, waiting=not served or self.flow.write_paused)

    def _refuse_head(self) -> None:
        message = f"the headers are larger than the limit of {MAX_HEAD >> 10} KiB"
        self.transport.pause_reading()
        self.loop.call_later(self.everyone.refusals.delay(MAX_HEAD), self._refuse, 431, message)

    def _time_out(self) -> None:
        self._refuse(408, f"the headers did not come within the limit of {HEAD_SECONDS:g} seconds")

    def _expect_reading(self, unsent_before: int | None = None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent_before is not None and unsent >= unsent_before:
            self.transport.abort()
        else:
            self._write_deadline = self.loop.call_later(
                UNREAD_SECONDS, self._expect_reading, unsent
            )

    def _rest(self, after_seconds: float) -> None:
        def resume() -> None:
            if not self.flow.read_paused:
                self.transport.resume_reading()

        self.everyone.slow_reads.charge(after_seconds)
        if delay := self.everyone.slow_reads.delay():
            self.transport.pause_reading()
            self.loop.call_later(delay, resume)

    def _refuse(self, status: int, message: str) -> None:
        """Close the connection, with an error if the client is waiting for a response."""
        if self.cycle is not None and not self.cycle.response_complete:
            self.cycle.disconnected = True  # so that the route writes nothing more
            self.cycle.message_event.set()
        expected = self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE)
        # On a connection with no request, a client would take it for the reply to its next one.
        asked = self.conn.their_state is not h11.IDLE or self._unparsed()
        if expected and asked and not self.transport.is_closing():
            body = to_json(error_body(Refusal(status, message)))
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            )
            self.transport.write((head + body).encode())
        self.transport.close()
        self._enter(_Phase.IDLE)

    def _unparsed(self) -> int:
        return len(self.conn.trailing_data[0])

"""Gives connections deadlines, and caps how many are open.

uvicorn has no deadline for a request's first line, or for a response that the client does not read.
Its own cap, `limit_concurrency`, closes no connections and refuses /health too. So this module
extends its HTTP protocol class.

A request's *head* is its request line and its headers.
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
from warmturn.server.dialects.base import ErrorInfo, to_json
from warmturn.server.dialects.openai import error_body
from warmturn.server.throttle import CpuThrottle, RefusalThrottle

MAX_CONNECTIONS = 4096
MAX_HEAD = 64 << 10  # bytes of a request's head, and also of what is pipelined behind a request
HEAD_SECONDS = 10.0  # within which a request's head must arrive
UNREAD_SECONDS = 60.0  # for which a response may wait for a client that reads none of it
# How many connections are accepted at a time. A few batches are open before the cap is checked.
ACCEPT_BATCH = 8

# File descriptors kept for the disk tier, the remote tier and those batches.
_RESERVED_FILES = 256
# At shutdown, a connection is aborted after this long. uvicorn waits a little longer, and then
# cancels the requests that are left and logs a traceback for each.
_SHUTDOWN_SECONDS = 3.0
# A read that takes longer than this to parse is made of tiny chunks or headers, and is throttled.
_SLOW_READ_SECONDS = 0.005


class ConnectionLimits(NamedTuple):
    """How many connections may be open, and how many of them may have a POST in progress."""

    connections: int
    # This is lower, so that some connection can always be closed to let in a health check.
    requests: int

    @classmethod
    def of_this_process(cls) -> Self:
        """Return the limits that fit within this process's limit on open files."""
        max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        connections = MAX_CONNECTIONS
        if max_files != resource.RLIM_INFINITY:
            files_for_connections = max(max_files - _RESERVED_FILES, max_files // 2)
            connections = min(connections, files_for_connections)
        return cls(connections, requests=connections * 3 // 4)


def raise_file_limit() -> None:
    """Raise the soft limit on open files. It is often 1,024, too few for a full request queue."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_CONNECTIONS + _RESERVED_FILES
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class _Phase(Enum):
    """What a connection is waiting for."""

    HEAD = auto()  # a request's head, or the rest of a body that has already been refused
    BODY = auto()  # a request's body, which the route reads under a deadline of its own
    RESPONSE = auto()  # the route's response
    IDLE = auto()  # the next request


class _Group(NamedTuple):
    """What the connections of one flood would have in common, once each has made a request."""

    tenant: str | None  # of the latest request, or None if that had no valid key
    uploading: bool  # whether a request's body is arriving


class ConnectionManager:
    """Owns the set of open connections. At the cap, it closes one to make room for a new one.

    It closes only a connection that is waiting for its client. It takes that from the largest
    group, so that a flood of requests closes its own connections and not other clients'.
    """

    def __init__(
        self, max_connections: int, access: Access, refusal_throttle: RefusalThrottle
    ) -> None:
        self.refusal_throttle = refusal_throttle
        self.slow_read_throttle = CpuThrottle()
        # All connections read into this buffer. Each read is copied out before the next begins.
        self.read_buffer = memoryview(bytearray(MAX_HEAD))
        self._max_connections = max_connections
        self._access = access
        self._open: set[_Connection] = set()
        # The connections that may be closed, by group. Those that have made no request yet are
        # under None. Each inner dict is an ordered set, with the longest silent connection first.
        self._closable: dict[_Group | None, dict[_Connection, None]] = defaultdict(dict)
        # Every client begins with a connection that has made no request. This many of those are
        # spared, so that they have time to send their first.
        self._spared_new_connections = max(ACCEPT_BATCH, max_connections // 16)

    def protocol(self) -> type[asyncio.Protocol]:
        """Return the protocol class for uvicorn's `http` setting."""

        class Connection(_Connection):
            manager = self

        return Connection

    def add(self, connection: "_Connection") -> None:
        """Register a new connection. If that exceeds the cap, close one."""
        self._open.add(connection)
        self._closable[None][connection] = None
        if len(self._open) > self._max_connections:
            longest_silent = next(iter(self._group_to_close_from()))
            self.remove(longest_silent)
            longest_silent.force_close(
                f"the server is at its limit of {self._max_connections} connections"
            )

    def _group_to_close_from(self) -> dict["_Connection", None]:
        new = self._closable[None]
        if len(new) > self._spared_new_connections:
            return new
        groups = [members for group, members in self._closable.items() if group is not None]
        largest = max(groups, key=len, default=None)
        return largest or new

    def remove(self, connection: "_Connection") -> None:
        self._open.discard(connection)
        self._closable[connection.group].pop(connection, None)

    def record_activity(
        self, connection: "_Connection", group: _Group | None, closable: bool
    ) -> None:
        """Move a connection to `group`, as the last of that group that would be closed."""
        self._closable[connection.group].pop(connection, None)
        connection.group = group
        if closable and connection in self._open:
            self._closable[group][connection] = None

    def tenant_of(self, headers: list[tuple[bytes, bytes]]) -> str | None:
        """Return the tenant that a request's key stands for, or None if the key is not valid."""
        with suppress(HTTPException):
            return self._access.tenant(Headers(raw=headers))
        return None


class _Connection(H11Protocol, asyncio.BufferedProtocol):
    """One connection. It owns its phase, and its deadlines for reading and for writing.

    Two attributes come from uvicorn: `conn` is h11's parser, and `cycle` is the current request
    and its response. The public methods but `force_close` are called by asyncio or uvicorn.
    """

    manager: ConnectionManager

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self.group: _Group | None = None  # None until the first request. The manager writes this
        self._phase: _Phase | None = None
        self._read_deadline: asyncio.TimerHandle | None = None
        self._write_deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._enter_phase(_Phase.HEAD)
        self.manager.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.manager.remove(self)
        self._unset_keepalive_if_required()
        for deadline in (self._read_deadline, self._write_deadline):
            if deadline:
                deadline.cancel()

    def get_buffer(self, sizehint: int) -> memoryview:
        """Return the buffer for the next read, cut short so that no head can exceed MAX_HEAD.

        h11 checks a head's size only while it is incomplete, so one large read could slip past it.
        """
        if self.conn.their_state is h11.IDLE:
            return self.manager.read_buffer[: max(1, MAX_HEAD - self._unparsed_bytes())]
        return self.manager.read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        began = time.thread_time()
        self.data_received(bytes(self.manager.read_buffer[:nbytes]))
        parsing_seconds = time.thread_time() - began
        self._update_phase()
        if parsing_seconds > _SLOW_READ_SECONDS:
            self._throttle_reading(parsing_seconds)

    def on_response_complete(self) -> None:
        self.cycle.body = bytearray()  # free any part of the body that a refusal left unread
        self._phase = None  # so that the next phase starts a new deadline, even if it is the same
        super().on_response_complete()
        self._update_phase()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_client_reads()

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
        """Refuse a request that is not valid HTTP.

        uvicorn's own method raises if a response has begun, and lets the route write a second one.
        """
        self._close_with_error(400, "the request is not valid HTTP/1.1")

    def force_close(self, reason: str) -> None:
        """Close the connection at once, with a 503 if the client is waiting for a response."""
        self._close_with_error(503, reason)
        self.transport.abort()

    def _update_phase(self) -> None:
        """Work out the phase from uvicorn's state after a read or a response, and check limits."""
        client_state = self.conn.their_state
        if self.transport.is_closing():
            self._enter_phase(_Phase.IDLE)
        elif client_state is h11.IDLE and self._unparsed_bytes() >= MAX_HEAD:
            self._refuse_large_head()
        elif self.cycle is None or self.cycle.response_complete:
            self._enter_phase(_Phase.HEAD if self._request_has_begun() else _Phase.IDLE)
        elif client_state is h11.SEND_BODY:
            self._enter_phase(_Phase.BODY)
        elif self._unparsed_bytes() > MAX_HEAD:
            message = f"more than the limit of {MAX_HEAD >> 10} KiB was pipelined"
            self._close_with_error(400, message)
        else:
            # uvicorn stops reading behind a pipelined request, and would then miss a disconnect.
            self.flow.resume_reading()
            self._enter_phase(_Phase.RESPONSE)

    def _enter_phase(self, phase: _Phase) -> None:
        """Record activity in `phase`. If the phase has changed, update the group and deadline."""
        group = self.group
        if phase is not self._phase:
            self._phase = phase
            if phase in (_Phase.BODY, _Phase.RESPONSE):
                tenant = self.manager.tenant_of(self.headers)
                group = _Group(tenant, uploading=phase is _Phase.BODY)
            elif group is not None:
                group = _Group(group.tenant, uploading=False)
            self._restart_read_deadline()
        # Only a POST counts against the limit on open requests, so only a POST is safe from being
        # closed, and only while its client keeps up with the response.
        serving_post = phase is _Phase.RESPONSE and self.scope["method"] == "POST"
        closable = not serving_post or self.flow.write_paused
        self.manager.record_activity(self, group, closable)

    def _restart_read_deadline(self) -> None:
        if self._read_deadline:
            self._read_deadline.cancel()
        if self._phase is _Phase.HEAD:
            self._read_deadline = self.loop.call_later(HEAD_SECONDS, self._refuse_slow_head)
        elif self._phase is _Phase.IDLE:
            # uvicorn has a keep-alive timer, but never restarts it after the end of a refused body.
            seconds = self.timeout_keep_alive
            self._read_deadline = self.loop.call_later(seconds, self.transport.close)

    def _refuse_large_head(self) -> None:
        message = f"the headers are larger than the limit of {MAX_HEAD >> 10} KiB"
        self.transport.pause_reading()
        delay = self.manager.refusal_throttle.delay(MAX_HEAD)
        self.loop.call_later(delay, self._close_with_error, 431, message)

    def _refuse_slow_head(self) -> None:
        message = f"the headers did not come within the limit of {HEAD_SECONDS:g} seconds"
        self._close_with_error(408, message)

    def _check_client_reads(self, unsent_at_last_check: int | None = None) -> None:
        """Abort if the client has read nothing since the last check, or else check again later."""
        unsent = self.transport.get_write_buffer_size()
        if unsent_at_last_check is not None and unsent >= unsent_at_last_check:
            self.transport.abort()
        else:
            self._write_deadline = self.loop.call_later(
                UNREAD_SECONDS, self._check_client_reads, unsent
            )

    def _throttle_reading(self, parsing_seconds: float) -> None:
        """Charge a read that was slow to parse, and stop reading for as long as that requires."""

        def resume() -> None:
            if not self.flow.read_paused:  # uvicorn may have paused reading for its own reasons
                self.transport.resume_reading()

        throttle = self.manager.slow_read_throttle
        throttle.charge(parsing_seconds)
        if delay := throttle.delay():
            self.transport.pause_reading()
            self.loop.call_later(delay, resume)

    def _close_with_error(self, status: int, message: str) -> None:
        """Close the connection. First send the error, if the client is waiting for a response."""
        if self.cycle is not None and not self.cycle.response_complete:
            self.cycle.disconnected = True  # so that the route writes nothing more
            self.cycle.message_event.set()
        may_respond = self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE)
        # A client that has sent nothing would take the error for the response to its next request.
        if may_respond and self._request_has_begun() and not self.transport.is_closing():
            body = to_json(error_body(ErrorInfo(status, message)))
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            )
            self.transport.write((head + body).encode())
        self.transport.close()
        self._enter_phase(_Phase.IDLE)

    def _request_has_begun(self) -> bool:
        return self.conn.their_state is not h11.IDLE or self._unparsed_bytes() > 0

    def _unparsed_bytes(self) -> int:
        """Return how many bytes have been received that h11 has not yet parsed."""
        return len(self.conn.trailing_data[0])

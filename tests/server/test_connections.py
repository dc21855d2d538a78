"""Clients that are slow, silent or many."""

import json
import logging
import resource
import select
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest
from serving import GREEDY, head, live_server, post, read_to_end, wait_for

from warmturn.server.access import Access

RAW = "/v1/completions"
BODY = {"prompt": [7, 8], "max_tokens": 1}
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
MIB = 1 << 20


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def open_one(address, sent=b""):
            connection = stack.enter_context(socket.create_connection(address, timeout=30))
            connection.sendall(sent)
            return connection

        yield open_one


@pytest.fixture(autouse=True)
def no_errors_are_logged(caplog):
    yield
    assert not [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR]


def trickle(connection, piece):
    """Send `piece` again and again, and return the server's answer."""
    deadline = time.monotonic() + 30
    while not select.select([connection], [], [], 0.02)[0]:
        assert time.monotonic() < deadline
        with suppress(ConnectionError):
            connection.sendall(piece)
    return read_to_end(connection)


# In a process of its own, whose sockets do not count against the server's limit on files.
FLOOD = """
import resource, socket, sys
host, port, count, start, spaces = sys.argv[1:]
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
held = []
for _ in range(int(count)):
    held.append(socket.create_connection((host, int(port)), timeout=30))
    held[-1].sendall(start.encode() + b" " * int(spaces))
print("sent", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def few_files():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, before[1]))
    yield 512
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.slow
def test_floods_under_a_file_limit_leave_the_server_answering(model, few_files):
    memory = psutil.Process().memory_info
    # The server stops while the floods are still open, and that must log no error either.
    with ExitStack() as floods, live_server(model.folder) as live:
        assert live.http.post(RAW, json=BODY).status_code == 200
        before = memory().rss
        for count, start, spaces in (
            (few_files + 40, b"", 0),
            (few_files + 40, head(RAW, 100), 1),
            (30, head(RAW, 16 * MIB), 14 * MIB),
        ):
            arguments = map(str, (*live.address, count, start.decode(), spaces))
            command = [sys.executable, "-c", FLOOD, *arguments]
            flood = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert floods.enter_context(flood).stdout.readline() == b"sent\n"
            with httpx.Client(base_url=live.http.base_url, timeout=20, trust_env=False) as http:
                assert http.get("/health").status_code == 200
                assert http.post(RAW, json=BODY).status_code == 200
        assert memory().rss - before < 250 * MIB


def test_headers_have_a_deadline_that_trickling_does_not_move(live, connect, monkeypatch):
    monkeypatch.setattr("warmturn.server.connections.HEAD_SECONDS", 0.3)
    kept = connect(live.address, HEALTH)
    wait_for(lambda: b"ok" in kept.recv(1000))
    assert read_to_end(connect(live.address)) == b""
    assert trickle(connect(live.address, b"GET /"), b"x").startswith(b"HTTP/1.1 408")
    # An idle connection outlasts that deadline, and its next request gets one of its own.
    kept.sendall(b"GET /")
    assert trickle(kept, b"x").startswith(b"HTTP/1.1 408")
    refused = connect(live.address, head(RAW, 99 * MIB))
    assert refused.recv(12) == b"HTTP/1.1 413"
    wait_for(lambda: refused.recv(1000).endswith(b"}}"))
    assert trickle(refused, b" ") == b""


def test_a_body_may_be_slow_but_may_not_stall_or_trickle(live, connect, monkeypatch):
    monkeypatch.setattr("warmturn.server.body.BODY_SECONDS", 0.5)
    stalled = connect(live.address, head(RAW, 2 * MIB) + b" " * MIB)
    assert trickle(connect(live.address, head(RAW, MIB)), b" ").startswith(b"HTTP/1.1 408")
    assert read_to_end(stalled).startswith(b"HTTP/1.1 408")

    def steady():
        for _ in range(40):
            yield b" " * 4096
            time.sleep(0.02)
        yield json.dumps(BODY).encode()

    assert live.http.post(RAW, content=steady()).status_code == 200


def test_headers_have_a_size_limit(live, connect):
    for size, wanted in ((64 << 10, b"200"), ((64 << 10) + 1, b"431")):
        request = (HEALTH[:-2] + b"x: ").ljust(size - 4, b"y") + b"\r\n\r\n"
        assert connect(live.address, request).recv(12) == b"HTTP/1.1 " + wanted


def test_broken_http_gets_one_answer_and_no_traceback(live, connect):
    chunked = b" HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
    for sent in (b"\x16\x03\x01", b"POST /v1/completions" + chunked + b"zz\r\n"):
        assert read_to_end(connect(live.address, sent)).count(b"HTTP/1.1 400") == 1
    answered = connect(live.address, b"GET /health" + chunked)
    wait_for(lambda: b"ok" in answered.recv(1000))
    answered.sendall(b"zz\r\n")
    assert read_to_end(answered) == b""


def test_a_few_requests_may_be_pipelined(live, connect):
    sent = HEALTH + post(RAW, BODY) + post(RAW, BODY, connection="close")
    assert read_to_end(connect(live.address, sent)).count(b"HTTP/1.1 200") == 3


@pytest.mark.parametrize(
    ("limit", "value"), [("connections.UNREAD_SECONDS", 0.2), ("chunk_queue.MAX_BACKLOG", 5000)]
)
def test_a_stream_that_is_not_read_is_cancelled(live, monkeypatch, limit, value):
    monkeypatch.setattr(f"warmturn.server.{limit}", value)
    reports = []
    live.service.observers.append(reports.append)
    body = {"prompt": [9], "max_tokens": 4000, "n": 8, "logprobs": 20, "stream": True, **GREEDY}
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(live.address)
        # Or the kernel would take megabytes first.
        theirs = connection.getsockname()
        open_ones = live.server.server_state.connections
        wait_for(lambda: any(each.client == theirs for each in list(open_ones)))
        ours = next(each for each in list(open_ones) if each.client == theirs)
        ours.transport.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDBUF, 4096
        )
        connection.sendall(post(RAW, body))
        wait_for(lambda: len(reports) == 8, 60)
    live.service.observers.remove(reports.append)
    assert {report.outcome for report in reports} == {"cancelled"}


def test_a_flood_from_one_tenant_spares_the_upload_of_another(model, connect, monkeypatch):
    monkeypatch.setattr("warmturn.server.connections.MAX_CONNECTIONS", 16)
    with live_server(model.folder, Access({"a": "ann", "b": "bo"}), max_running=1) as live:
        request = post(RAW, BODY, x_api_key="b", expect="100-continue")
        upload = connect(live.address, request[: request.index(b"{")])
        assert upload.recv(1000).startswith(b"HTTP/1.1 100")
        flood = [connect(live.address, head(RAW, 9, x_api_key="a")) for _ in range(40)]
        flood += [connect(live.address) for _ in range(40)]
        assert live.http.get("/health").status_code == 200
        upload.sendall(request[request.index(b"{") :])
        assert upload.recv(12) == b"HTTP/1.1 200"
        for connection in flood:
            connection.close()

        # Of the 12 open requests that 16 connections allow, one tenant may have half.
        endless = post(RAW, BODY | GREEDY | {"max_tokens": 4000, "stream": True}, x_api_key="a")
        streams = [connect(live.address, endless) for _ in range(8)]
        answers = sorted(stream.recv(12)[-3:] for stream in streams)
        assert answers == [b"200"] * 6 + [b"429"] * 2
        other = connect(live.address, post(RAW, BODY | {"stream": True}, x_api_key="b"))
        assert other.recv(12) == b"HTTP/1.1 200"
        for connection in streams:
            connection.close()


def check_health(connection, key=b"none"):
    connection.sendall(HEALTH[:-2] + b"x-api-key: " + key + b"\r\n\r\n")
    answer = b""
    while not answer.endswith(b"}"):
        piece = connection.recv(1000)
        assert piece, "the connection was closed"
        answer += piece
    assert answer.startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize("keys", [{}, {"a": "ann", "b": "bo"}])
@pytest.mark.slow
def test_a_connection_that_has_made_a_request_outlasts_floods(model, connect, monkeypatch, keys):
    monkeypatch.setattr("warmturn.server.connections.MAX_CONNECTIONS", 16)
    with live_server(model.folder, Access(keys)) as live:
        kept = connect(live.address)
        check_health(kept, b"b")
        for sent in (b"", b"GET /", head(RAW, 9, x_api_key="a")):
            for _ in range(40):
                connect(live.address, sent)
            check_health(connect(live.address))  # so the whole flood has been accepted
            check_health(kept, b"b")


def test_idle_connections_make_room_for_new_ones(model, connect, monkeypatch):
    monkeypatch.setattr("warmturn.server.connections.MAX_CONNECTIONS", 16)
    with live_server(model.folder, Access({"a": "ann", "b": "bo"})) as live:
        kept = connect(live.address)
        check_health(kept, b"b")
        for _ in range(40):
            check_health(connect(live.address), b"a")
        newcomers = [connect(live.address) for _ in range(4)]
        for connection in [*reversed(newcomers), kept]:
            check_health(connection)

"""Web pages, and names that point at loopback."""

import socket
import threading
from contextlib import contextmanager
from unittest.mock import Mock

import httpx
import pytest
from serving import read_to_end, wait_for
from typer.testing import CliRunner

from warmturn.cli import app
from warmturn.server import run

BODY = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
GETS = ["/", "/page.json", "/metrics", "/health", "/openapi.json", "/v1/models"]
POSTS = dict.fromkeys(["chat/completions", "messages", "messages/count_tokens"], BODY)
POSTS["completions"] = {"prompt": "Hi", "max_tokens": 1}
POSTS["responses"] = {"input": "Hi", "max_output_tokens": 1}
SITE = "https://chat.example"
PREFLIGHT = {
    "access-control-request-method": "POST",
    "access-control-request-headers": "content-type, x-api-key, x-stainless-os",
}


def statuses(http, **headers):
    replies = [http.get(path, headers=headers) for path in GETS]
    replies += [http.post(f"/v1/{path}", json=POSTS[path], headers=headers) for path in POSTS]
    return {reply.status_code for reply in replies}


def status(http, **headers):
    return http.get("/v1/models", headers=headers).status_code


@contextmanager
def command(live, monkeypatch, *flags):
    """Run `warmturn serve` on the shared model, which it must not close."""
    servers = []

    class Noted(run.Server):
        def run_until_stopped(self, listener, ready):
            servers.append((self, listener.getsockname()))
            super().run_until_stopped(listener)

    service = Mock(wraps=live.service, engine=live.service.engine, observers=[], failure=None)
    service.images = live.service.images
    service.close = service.drain = Mock()
    monkeypatch.setattr("warmturn.api.service.Service", lambda *_: service)
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr(run, "Server", Noted)
    arguments = ["serve", "unread", "--port=0", *flags]
    thread = threading.Thread(target=app, args=[arguments], kwargs={"standalone_mode": False})
    thread.start()
    wait_for(lambda: servers or not thread.is_alive())
    server, (host, port, *_) = servers[0]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    try:
        with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
            yield http
    finally:
        server.should_exit = True
        thread.join()


def test_every_route_refuses_another_site(live):
    assert statuses(live.http, origin=SITE) == {403}
    assert statuses(live.http, host="rebound.example") == {403}
    assert statuses(live.http, origin=str(live.http.base_url)) == {200}
    refused = live.http.post("/v1/messages", json=BODY, headers={"origin": SITE}).json()
    assert refused["error"]["type"] == "permission_error"
    assert "--allow-origin" in refused["error"]["message"]
    assert "--allow-host" in live.http.get("/", headers={"host": "rebound.example"}).text


def test_sites_that_only_look_local_are_refused(live):
    port = live.address[1]
    for origin in (
        *("null", "", "file://", "http://localhost", f"http://localhost:{port + 1}"),
        *(f"http://localhost.evil.example:{port}", f"http://127.0.0.1.evil.example:{port}"),
        *(f"http://127.0.0.1:{port}.evil.example", f"http://127.0.0.1:{port}@evil.example"),
    ):
        assert status(live.http, origin=origin) == 403, origin
    for name in ("localhost.evil.example", "127.0.0.1.evil.example", "notlocalhost", "a@localhost"):
        host = f"{name}:{port}"
        assert status(live.http, host=host) == 403
        assert status(live.http, host=host, origin=f"http://{host}") == 403


def test_every_name_of_this_machine_is_served(live):
    for name in ("localhost", "LOCALHOST.", "app.localhost", "127.0.0.2", "[::1]", "0.0.0.0"):
        assert status(live.http, host=name) == 200
        # A tunnel gives the built-in page another port.
        assert status(live.http, host=f"{name}:9000", origin=f"http://{name}:9000") == 200
    with socket.create_connection(live.address, timeout=30) as connection:
        connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        assert read_to_end(connection).startswith(b"HTTP/1.1 200")


def test_flags_allow_an_origin_and_a_name(live, monkeypatch):
    flags = ["--allow-origin=HTTPS://Chat.example:443/", "--allow-host=LLM.example"]
    with command(live, monkeypatch, *flags) as http:
        asked = http.options("/v1/messages", headers=PREFLIGHT | {"origin": SITE})
        assert asked.status_code == 200
        assert asked.headers["access-control-allow-origin"] == SITE
        assert "x-stainless-os" in asked.headers["access-control-allow-headers"]
        for body in (BODY, BODY | {"stream": True}, {}):
            reply = http.post("/v1/messages", json=body, headers={"origin": SITE})
            assert reply.status_code == (200 if body else 400)
            assert reply.headers["access-control-allow-origin"] == SITE
        other = PREFLIGHT | {"origin": "http://chat.example"}
        assert http.options("/v1/messages", headers=other).status_code == 403
        assert status(http, host="llm.example", origin="https://llm.example") == 200
        assert status(http, host="other.example") == 403


def test_stars_allow_everything(live, monkeypatch):
    with command(live, monkeypatch, "--allow-origin=*", "--allow-host=*") as http:
        assert statuses(http, origin="null", host="any.example") == {200}


def test_a_proxy_with_a_key_needs_no_flag(live, monkeypatch):
    with command(live, monkeypatch, "--api-key=secret") as http:
        assert statuses(http, origin=SITE, host="llm.example", authorization="Bearer secret") == {
            200
        }


def test_a_server_beyond_loopback_answers_to_any_name(live, monkeypatch):
    monkeypatch.setattr(run, "is_loopback", lambda listener: False, raising=False)
    with command(live, monkeypatch) as http:
        assert status(http, origin=SITE, host="llm.example") == 200


def test_ipv6_loopback_is_guarded_too(live, monkeypatch):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    with command(live, monkeypatch, "--host=::1") as http:
        assert status(http, origin=str(http.base_url)) == 200
        assert status(http, origin=SITE) == status(http, host="rebound.example") == 403


@pytest.mark.parametrize(
    "flag", ["--allow-origin=chat.example", "--allow-origin=http://a/b", "--allow-host=a:80"]
)
def test_a_flag_that_could_never_match_is_an_error(flag):
    error = CliRunner().invoke(app, ["serve", "unread", "--port=0", flag]).exception
    assert flag.partition("=")[0] in str(error)

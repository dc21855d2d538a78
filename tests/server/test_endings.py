"""Clients that leave, queues that fill and servers that stop."""

import json
import socket
import threading
from contextlib import contextmanager

import httpx
import openai
import pytest
from serving import GREEDY, VOCAB, greedy, live_server, wait_for

from warmturn.cli import app
from warmturn.errors import WarmturnError
from warmturn.server import run
from warmturn.server.address import url_of

# The client calls its raw completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

ENDLESS = {"prompt": [7], "max_tokens": 4000, **GREEDY}


class Spy:
    def __init__(self, listener):
        self.listener, self.tokens, self.outcome = listener, 0, None

    def __getattr__(self, name):
        return getattr(self.listener, name)

    def token(self, token):
        self.tokens += 1
        return self.listener.token(token)

    def finish(self, outcome):
        self.outcome = outcome
        self.listener.finish(outcome)


@contextmanager
def calling(live, body):
    """Send a request, yield a spy on what the engine tells it, and hang up."""
    engine, spies = live.service.engine, []
    submit = engine.submit

    def spied(requests):
        spy = requests[0].listener = Spy(requests[0].listener)
        submit(requests)
        spies.append(spy)

    data = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}"
    with socket.create_connection(live.address) as connection:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(engine, "submit", spied)
            connection.sendall(f"{head}\r\n\r\n{data}".encode())
            wait_for(lambda: spies)
        yield spies[0]


def retry(live, model, prompt):
    reply = live.client.completions.create(
        model="", prompt=prompt, max_tokens=2, logprobs=0, **GREEDY
    )
    wanted = greedy(model, prompt, 2)[1]
    assert reply.choices[0].logprobs.token_logprobs == pytest.approx(wanted, abs=1e-4)
    return reply.usage.prompt_tokens_details.cached_tokens


def assert_cancelled(spy):
    wait_for(lambda: spy.outcome)
    assert spy.outcome.reason == "cancelled"


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_while_decoding(live, model, stream):
    prompt = list(range(20 + stream, 120))
    with calling(live, ENDLESS | {"prompt": prompt, "stream": stream}) as spy:
        wait_for(lambda: spy.tokens)
    assert retry(live, model, prompt) >= len(prompt) - 1
    assert_cancelled(spy)
    wait_for(lambda: not live.service.engine.has_requests)


def test_leaving_while_prefilling_keeps_what_was_done(model):
    prompt = [20 + i * i % (VOCAB - 20) for i in range(600)]
    with live_server(model.folder, step_tokens=8, decode_interval=0) as live:
        # The other reply's tokens count the steps.
        with calling(live, ENDLESS) as clock, calling(live, ENDLESS | {"prompt": prompt}) as spy:
            start = clock.tokens
            wait_for(lambda: clock.tokens > start + 10)
        assert_cancelled(spy)
        assert spy.tokens == 0
        assert retry(live, model, prompt) >= 50
        wait_for(lambda: not live.service.engine.has_requests)


def test_leaving_a_full_queue_frees_its_place(model):
    with live_server(model.folder, max_running=1, max_queue=1) as live:
        with calling(live, ENDLESS) as running:
            wait_for(lambda: running.tokens)
            with calling(live, {"prompt": [8, 9]}) as waiting:
                refused = live.http.post("/v1/completions", json={"prompt": [8]})
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            assert_cancelled(waiting)
            assert waiting.tokens == 0 and running.outcome is None
        assert_cancelled(running)
        assert retry(live, model, [8, 9]) == 0


def test_a_closed_engine_ends_streams_with_an_error_and_refuses_more(model):
    with live_server(model.folder) as live:
        stream = live.client.completions.create(model="", stream=True, **ENDLESS)
        live.service.close()
        with pytest.raises(openai.APIError, match="shut down"):
            list(stream)
        refused = live.http.post("/v1/completions", json=ENDLESS)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert live.http.get("/health").status_code == 503


def test_a_failed_engine_is_unhealthy_and_then_ends_the_command(model, monkeypatch):
    servers, errors = [], []

    class Noted(run.Server):
        def run_until_stopped(self, listener, ready):
            servers.append((self, url_of(listener)))
            super().run_until_stopped(listener)

    def serve():
        flags = ["--port=0", "--device=cpu", "--device-cache=64MiB", "--disk-cache=0"]
        try:
            app(["serve", str(model.folder), *flags], standalone_mode=False)
        except WarmturnError as error:  # which `main` turns into one line and status 1
            errors.append(str(error))

    def broken(*arguments):
        raise RuntimeError("the device fell off the bus")

    monkeypatch.setattr(run, "Server", Noted)
    monkeypatch.setattr(run, "FAILURE_NOTICE_SECONDS", 600, raising=False)
    monkeypatch.setattr("gc.freeze", lambda: None)
    thread = threading.Thread(target=serve)
    thread.start()
    wait_for(lambda: servers, 120)
    server, url = servers[0]
    try:
        with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
            assert http.get("/health").status_code == 200
            monkeypatch.setattr("warmturn.scheduler.Scheduler.schedule", broken)
            assert http.post("/v1/completions", json=ENDLESS).status_code == 500
            health = http.get("/health")
        assert health.status_code == 503 and "bus" not in health.text
        monkeypatch.setattr(run, "FAILURE_NOTICE_SECONDS", 0)
        thread.join(30)
        assert len(errors) == 1 and "the device fell off the bus" in errors[0]
    finally:
        server.should_exit = True
        thread.join()

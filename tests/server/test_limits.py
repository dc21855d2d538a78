"""What one request may cost, and how clients share the work of preparing requests."""

import asyncio
import json
import random
import socket
import threading
from contextlib import ExitStack, contextmanager

import pytest
from serving import GREEDY, TOOLS, WORDS, head, live_server, post, save_model, wait_for

from warmturn.errors import RequestError
from warmturn.server.access import Access

CHAT, RAW, COUNT = "/v1/chat/completions", "/v1/completions", "/v1/messages/count_tokens"
HI = [{"role": "user", "content": "Hi"}]
BODY = {"messages": HI, "prompt": "Hi", "max_tokens": 1}
MIB = 1 << 20


def refusal(response, status):
    assert response.status_code == status, response.text[:300]
    return response.json()["error"]["message"]


def with_tool(**function):
    return [{"type": "function", "function": TOOLS[0]["function"] | function}]


def test_every_dialect_limits_what_the_template_is_given(api, live):
    deep = json.loads('{"items":' * 90 + "{}" + "}" * 90)
    short = {"max_tokens": 1, "max_output_tokens": 1}
    for body, cause in (
        (api.body(HI) | {"chat_template_kwargs": {"unused": "x" * MIB}}, "chat_template_kwargs"),
        (api.body(HI) | {"chat_template_kwargs": deep}, "chat_template_kwargs: nested"),
        (api.body(HI, with_tool(description="x" * 4 * MIB)), "tools: larger"),
        (api.body(HI, with_tool(parameters=deep)), "tools: nested"),
        (api.body(HI) | {f"unknown{i}": 0 for i in range(1025)}, "1024 fields"),
    ):
        assert cause in refusal(live.http.post(api.path, json=body | short), 400)
    many = api.body(HI) | short | {"unknown": [0] * 500_000}
    assert "500000 JSON values" in refusal(live.http.post(api.path, json=many), 413)


def test_values_count_inside_arguments_but_not_inside_text(live):
    arguments = json.dumps({"rows": [0] * 500_000})
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    chat = {"messages": [*HI, {"role": "assistant", "tool_calls": [call]}, *HI]}
    item = {"type": "function_call", "call_id": "1", "name": "f", "arguments": arguments}
    assert "arguments" in refusal(live.http.post(CHAT, json=chat), 413)
    older = {"messages": [{"role": "assistant", "function_call": call["function"]}]}
    assert "arguments" in refusal(live.http.post(CHAT, json=older), 413)
    use = {"type": "tool_use", "id": "1", "name": "f", "input": arguments}
    blocks = {"messages": [{"role": "assistant", "content": [use]}]}
    assert "arguments" in refusal(live.http.post(COUNT, json=blocks), 413)
    assert "arguments" in refusal(live.http.post("/v1/responses", json={"input": [item]}), 413)
    # Agents compact their history on this error, so no other may take its place.
    text = {"messages": [{"role": "user", "content": '\\",[{' * 200_000}]}
    assert "prompt is too long" in refusal(live.http.post(CHAT, json=text), 400)
    assert "prompt is too long" in refusal(live.http.post(RAW, json={"prompt": [5] * 10**6}), 400)
    assert "arrays" in refusal(live.http.post(RAW, json={"prompt": [[]] * 500_000}), 413)


@pytest.mark.parametrize("slice_bytes", [1, 2, 7, 1000])
def test_counting_values_agrees_with_parsing(monkeypatch, slice_bytes):
    from warmturn.server.body import count_values

    monkeypatch.setattr("warmturn.server.body._SLICE_BYTES", slice_bytes)
    draw = random.Random(0)

    def text():
        return "".join(draw.choices('\\",[]{}:é ', k=draw.randrange(6)))

    def make(depth):
        """A value, and how many it holds."""
        if not depth or draw.random() < 0.3:
            return draw.choice([text(), 1.5, None]), 1
        children = [make(depth - 1) for _ in range(draw.randint(1, 4))]
        values, count = [value for value, _ in children], 1 + sum(n for _, n in children)
        keyed = {f"{i}{text()}": value for i, value in enumerate(values)}
        return draw.choice([values, keyed]), count

    for _ in range(300):
        value, count = make(4)
        assert count_values(json.dumps(value, ensure_ascii=False).encode()).values == count


def test_parts_are_limited_in_the_whole_history(live):
    texts = [{"type": "text", "text": ""}] * 4000
    result = {"type": "tool_result", "tool_use_id": "1", "content": texts}
    for path, body in (
        (CHAT, {"messages": [{"role": "user", "content": texts}] * 17}),
        (COUNT, {"messages": [{"role": "user", "content": [result] * 17}]}),
        ("/v1/responses", {"input": [{"type": "function_call_output", "output": texts}] * 17}),
    ):
        assert "65536 parts" in refusal(live.http.post(path, json=body), 400)


def test_replies_cannot_multiply_a_request(live, monkeypatch):
    echoed = {"prompt": " " * MIB, "echo": True, "n": 17}
    assert "echo" in refusal(live.http.post(RAW, json=echoed), 400)
    call = {"type": "function_call", "call_id": "1", "name": "f"}
    joined = {"input": [call, *[{"role": "assistant", "content": "x"}] * 4097]}
    assert "4096" in refusal(live.http.post("/v1/responses", json=joined), 400)
    monkeypatch.setattr("warmturn.server.handler.MAX_LOGPROBS", 100)
    body = BODY | GREEDY | {"logprobs": 20, "max_tokens": 5}
    assert "log probabilities" in refusal(live.http.post(RAW, json=body), 400)
    assert "[DONE]" in live.http.post(RAW, json=body | {"stream": True}).text


@pytest.mark.slow
def test_claude_code_with_200_tools_and_200_000_tokens_fits(tmp_path):
    draw = random.Random(0)

    def words(count):
        return " ".join(draw.choices(WORDS, k=count))

    def tool(number):
        field = {"type": "array", "description": words(12), "items": {"enum": WORDS}}
        schema = {"type": "object", "properties": dict.fromkeys(WORDS, field), "required": WORDS}
        return {"name": f"mcp__server__{number}", "description": words(80), "input_schema": schema}

    messages = [{"role": "user", "content": words(50)}]
    for number in map(str, range(500)):
        use = {"type": "tool_use", "id": number, "name": "mcp__server__0", "input": {"file": []}}
        result = {"type": "tool_result", "tool_use_id": number, "content": words(120)}
        messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    body = {"system": words(3000), "tools": [tool(n) for n in range(200)], "messages": messages}
    folder = save_model(tmp_path, max_position_embeddings=2**19).folder
    with (
        live_server(folder, device_cache=1 << 30) as live,
        live.http.stream("POST", "/v1/messages", json=body | {"stream": True}) as response,
    ):
        assert response.status_code == 200, response.read()
        # The first event says that the engine has taken the prompt. Computing it takes minutes.
        start = next(line for line in response.iter_lines() if line.startswith("data: "))
    assert json.loads(start[6:])["message"]["usage"]["input_tokens"] > 200_000


@contextmanager
def held(live, monkeypatch, method):
    """Yield the calls of a service's method that say "hold". Each waits until the block ends."""
    calls, release = [], threading.Event()
    original = getattr(live.service, method)

    def hold(conversation, *rest):
        if conversation.messages[0].parts[0].startswith("hold"):
            calls.append(rest)
            release.wait(120)
        return original(conversation, *rest)

    monkeypatch.setattr(live.service, method, hold)
    try:
        yield calls
    finally:
        release.set()


def flood(stack, live, path, count, padding=0, fields=None, **headers):
    body = {"messages": [{"role": "user", "content": "hold"}], "unknown": " " * padding}
    body |= fields or {}
    for _ in range(count):
        connection = stack.enter_context(socket.create_connection(live.address, timeout=30))
        connection.sendall(post(path, body, **headers))
    wait_for(lambda: len(live.server.server_state.tasks) >= count)


@pytest.mark.parametrize(("path", "method"), [(COUNT, "count_tokens"), (CHAT, "chat")])
def test_preparation_ends_with_its_client(live, monkeypatch, path, method):
    state = live.server.server_state
    with held(live, monkeypatch, method) as calls:
        with ExitStack() as clients:
            flood(clients, live, path, 40)
            wait_for(lambda: calls)
        wait_for(lambda: all(rest and rest[-1].hung_up.is_set() for rest in calls), 10)
        wait_for(
            lambda: not any(c.cycle and not c.cycle.response_complete for c in [*state.connections])
        )
    wait_for(lambda: not state.tasks)
    assert len(calls) <= 8, "work began for clients that had gone"
    wait_for(lambda: not live.service.engine.has_requests)


def test_a_small_request_does_not_wait_behind_large_ones(live, monkeypatch):
    with held(live, monkeypatch, "chat") as calls, ExitStack() as clients:
        flood(clients, live, CHAT, 40, padding=100_000)
        wait_for(lambda: calls)
        assert live.http.post(CHAT, json=BODY, timeout=20).status_code == 200


def test_a_reply_does_not_wait_behind_counts(live, monkeypatch):
    with held(live, monkeypatch, "count_tokens") as calls, ExitStack() as clients:
        flood(clients, live, COUNT, 20)
        wait_for(lambda: calls)
        assert live.http.post(CHAT, json=BODY, timeout=20).status_code == 200


def test_work_in_debt_holds_no_thread_and_delays_no_other_job(monkeypatch):
    from warmturn.server.preparation import THREADS, CpuMeter, Job, PreparationThreads

    async def scenario():
        preparation = PreparationThreads(multi_tenant=True, generating=lambda: True)
        hung_up = threading.Event()

        def run(tenant, job):
            return preparation.run(tenant, job, 1, hung_up, lambda meter: "done")

        with monkeypatch.context() as patch:
            patch.setattr(CpuMeter, "seconds", lambda meter: 1000.0)
            await run("ann", Job.COUNT)
            await run("bo", Job.COUNT)
        # These are as many as there are threads.
        in_debt = [asyncio.create_task(run(name, Job.COUNT)) for name in ["ann", "bo"] * THREADS]
        await asyncio.sleep(0)
        try:
            async with asyncio.timeout(20):
                assert await run("ann", Job.PROMPT) == "done"
                assert await run("cy", Job.COUNT) == "done"
            assert not any(task.done() for task in in_debt)
        finally:
            hung_up.set()
        for task in in_debt:
            with pytest.raises(RequestError, match="closed the connection"):
                await task

    asyncio.run(scenario())


SCHEMA = {"type": "json_schema", "name": "x", "schema": {"type": "object"}}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": SCHEMA}}),
        (CHAT, {"tools": TOOLS, "tool_choice": "required"}),
        ("/v1/messages", {"output_config": {"format": SCHEMA}}),
        ("/v1/responses", {"input": "Hi", "text": {"format": SCHEMA}}),
    ],
)
def test_a_plain_request_does_not_wait_behind_grammars(live, monkeypatch, path, fields):
    compiling, release = threading.Event(), threading.Event()

    def compile_slowly(*arguments):
        compiling.set()
        release.wait(120)
        raise RequestError("the schema cannot be enforced")

    monkeypatch.setattr("warmturn.chat.grammar.masks.Compiler.compile", compile_slowly)
    with ExitStack() as clients:
        clients.callback(release.set)
        flood(clients, live, path, 20, fields=fields)
        assert compiling.wait(30)
        assert live.http.post(CHAT, json=BODY, timeout=20).status_code == 200
    wait_for(lambda: not live.server.server_state.tasks)


def test_one_tenant_leaves_threads_and_body_bytes_for_another(model, monkeypatch):
    monkeypatch.setattr("warmturn.server.handler.MAX_ARRIVING", 8 * MIB)
    with live_server(model.folder, Access({"a": "ann", "b": "bo"})) as live:

        def ask(key, padding=0):
            body = json.dumps(BODY) + " " * padding
            return live.http.post(CHAT, content=body, headers={"x-api-key": key}, timeout=20)

        with held(live, monkeypatch, "chat") as calls, ExitStack() as clients:
            flood(clients, live, CHAT, 40, x_api_key="a")
            wait_for(lambda: calls)
            assert ask("b").status_code == 200
        with ExitStack() as clients:

            def is_refused_beside_one_more():
                # Bodies that arrive together may all be refused, so add them one at a time.
                connection = clients.enter_context(socket.create_connection(live.address))
                connection.sendall(head(CHAT, 2 * MIB, x_api_key="a") + b" " * MIB)
                return ask("a", 3 * MIB // 2).status_code == 429

            wait_for(is_refused_beside_one_more)
            assert ask("b", 3 * MIB // 2).status_code == 200
        wait_for(lambda: ask("a", 3 * MIB).status_code == 200)


def test_paced_work_gets_a_quarter_of_the_time(monkeypatch):
    from warmturn.server import throttle

    now = 1000.0
    monkeypatch.setattr(throttle, "time", type("Clock", (), {"monotonic": lambda: now}))
    account = throttle.CpuThrottle()
    for _ in range(1000):
        now += account.delay() + 0.1
        account.charge(0.1)
    assert 100 / (now - 1000) == pytest.approx(0.25, abs=0.01)
    now += 1
    account.charge(0.1)
    assert account.delay() == 0


def test_work_that_ends_in_a_refusal_counts_double(monkeypatch):
    from warmturn.server import preparation

    charged = []
    monkeypatch.setattr(preparation.CpuMeter, "seconds", lambda self: 0.1)
    monkeypatch.setattr(
        preparation.CpuThrottle, "charge", lambda self, seconds: charged.append(seconds)
    )

    def refuse(meter):
        raise RequestError("too long")

    async def prepare(work):
        threads = preparation.PreparationThreads(multi_tenant=False, generating=lambda: True)
        return await threads.run("", preparation.Job.PROMPT, 1, threading.Event(), work)

    assert asyncio.run(prepare(lambda meter: "served")) == "served"
    with pytest.raises(RequestError, match="too long"):
        asyncio.run(prepare(refuse))
    assert charged == [0.1, 0.2]

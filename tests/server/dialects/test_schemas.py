"""Schemas that would end or stall a process, through the routes."""

import json
from contextlib import suppress

import psutil
import pytest
from dialects import DIALECTS, Chat
from scripted import scripted

HELLO = [{"role": "user", "content": "Hello"}]


def chain(length, link):
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": {**definitions, f"d{length}": {"type": "null"}}}


def holding(schema):
    return {"type": "object", "properties": {"a": schema}}


def post(api, live, schema):
    body = api.body(HELLO) | api.shape(schema)
    return live.http.post(api.path, json=body | {"max_tokens": 8, "max_output_tokens": 16})


def assert_still_enforces(live, model):
    with scripted(model, "Hm</think>"):
        reply = Chat(live).ask(HELLO, **Chat(live).shape({"enum": ["yes"]}))
    assert json.loads(reply.text) == "yes"


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.slow
def test_a_long_chain_of_references_gets_a_reply_or_a_400(live, model, dialect):
    api = dialect(live)
    assert post(api, live, chain(1000, holding)).status_code in (200, 400)
    response = post(api, live, chain(16_000, holding))
    assert response.status_code == 400 and "nested too deeply" in response.text
    assert_still_enforces(live, model)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"const": "a" * 300_000}, "const is longer than 20000"),
        ({"enum": ["a", ["a" * 15_000] * 2]}, "enum is longer than 20000"),
        ({"type": "string", "pattern": "a|" * 20_000}, "pattern is longer than 20000"),
        ({"properties": {"a" * 30_000: {}}}, "properties is longer than 20000"),
    ],
)
def test_a_huge_literal_is_refused_before_it_is_compiled(live, schema, cause):
    response = post(Chat(live), live, schema)
    assert response.status_code == 400 and cause in response.text


def test_a_pattern_that_takes_for_ever_in_mid_reply_ends_only_that_reply(live, model):
    endless = {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}
    with scripted(model, "</think>"):
        response = post(Chat(live), live, endless)
    assert response.status_code == 400 and "cannot be enforced" in response.text
    assert_still_enforces(live, model)


@pytest.mark.slow
def test_killed_processes_are_replaced(live, model):
    assert_still_enforces(live, model)
    supervisor = psutil.Process(live.service._replies._compiler._workers._supervisor.pid)
    doomed = [supervisor, *supervisor.children()]
    assert len(doomed) > 1
    for process in doomed:
        with suppress(psutil.NoSuchProcess):  # the last reply's worker is ending anyway
            process.kill()
    assert_still_enforces(live, model)

"""Requests generated from the OpenAPI document. FUZZ_EXAMPLES sets how many for each route."""

import json
import os
import random

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode
from serving import TOOLS

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "5"))
PATHS = ["chat/completions", "completions", "responses", "messages", "messages/count_tokens"]
PATHS = [*(f"/v1/{path}" for path in PATHS), "/tokenize", "/detokenize"]
ODD = [None, True, -1, 2**70, 1e308, "", "\0", "system", "{", [], [[]], [None], {}, {"type": []}]


def status_of(live, path, body):
    reply = live.http.post(path, json=body)
    assert reply.status_code in (200, 400), (body, reply.text)
    assert not any(kind in reply.text for kind in ("server_error", "api_error")), (body, reply.text)
    return reply.status_code


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.slow
def test_no_request_gets_a_500(live, script, path):
    schema = schemathesis.openapi.from_dict(live.http.get("/openapi.json").json())
    operation = schema[path]["POST"]

    @seed(0)
    @settings(
        max_examples=EXAMPLES,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy(GenerationMode.POSITIVE))
    def send(case):
        status_of(live, operation.path, case.body)

    send()


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_no_odd_value_in_a_good_request_gets_a_500(api, live, script, write):
    """Generated requests seldom get as far as the template, so these start from one that does."""
    messages = [write.say("system"), write.say("user"), *write.tool_round(), write.say("system")]
    good = api.body(messages, TOOLS) | api.shape({"type": "object"}) | {"stream": False}
    good |= {"max_tokens": 2, "max_output_tokens": 2, "chat_template_kwargs": {"other": 1}}
    draw, statuses = random.Random(0), set()
    for _ in range(6 * EXAMPLES):
        body = json.loads(json.dumps(good | draw.choice([{}, api.force("read_file")])))
        holder, key = draw.choice(list(places(body)))
        holder[key] = draw.choice(ODD)
        statuses.add(status_of(live, api.path, body))
    assert statuses == {200, 400}

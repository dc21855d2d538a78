"""Requests generated from the OpenAPI document. FUZZ_EXAMPLES sets how many for each route."""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "10"))
PATHS = ["chat/completions", "completions", "responses", "messages", "messages/count_tokens"]


@pytest.mark.parametrize("path", PATHS)
def test_no_request_gets_a_500(live, script, path):
    schema = schemathesis.openapi.from_dict(live.http.get("/openapi.json").json())
    operation, statuses = schema[f"/v1/{path}"]["POST"], set()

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
        reply = live.http.post(operation.path, json=case.body)
        assert reply.status_code in (200, 400) and "server_error" not in reply.text, reply.text
        statuses.add(reply.status_code)

    send()
    assert statuses

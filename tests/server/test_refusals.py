import json
import socket

import openai
import pytest
from serving import GREEDY, VOCAB

from warmturn.server.handler import MAX_BODY

# The client calls its raw completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

CHAT, RAW = "/v1/chat/completions", "/v1/completions"
BODY = {"messages": [{"role": "user", "content": "Hi"}], "prompt": "Hi", "max_tokens": 1}
BAD = [
    (CHAT, "n", 129),
    (CHAT, "n", 0),
    (CHAT, "top_logprobs", 21),
    (CHAT, "top_logprobs", 1),
    (CHAT, "max_tokens", -2),
    (CHAT, "temperature", "warm"),
    (CHAT, "temperature", -1),
    (CHAT, "stop", ["x"] * 65),
    (CHAT, "stop", "x" * 257),
    (CHAT, "stop", [""]),
    (CHAT, "logit_bias", dict.fromkeys(range(1025), 0)),
    (CHAT, "logit_bias", {VOCAB: 1}),
    (CHAT, "cache_salt", "x" * 257),
    (CHAT, "messages", []),
    (CHAT, "messages", None),
    (CHAT, "messages", ["Hi"]),
    (CHAT, "messages", [{"role": "user", "content": [{"type": "text"}]}]),
    (CHAT, "tools", [{"type": "function"}]),
    (CHAT, "tool_choice", "required"),
    (CHAT, "tool_choice", {"type": "function", "function": {"name": "f"}}),
    (CHAT, "response_format", {"type": "json_schema"}),
    (RAW, "prompt", ["x"] * 129),
    (RAW, "prompt", [VOCAB]),
    (RAW, "prompt", [-1]),
    (RAW, "prompt", [2**70]),
    (RAW, "prompt", [1, "x"]),
    (RAW, "prompt", []),
    (RAW, "logprobs", 21),
    (RAW, "best_of", 2),
    (RAW, "suffix", "x"),
]


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"} and error["message"]
    return error


def test_bad_fields_are_named_while_another_stream_goes_on(live):
    stream = live.client.completions.create(
        model="", prompt="file", max_tokens=60, stream=True, **GREEDY
    )
    for route, name, value in BAD:
        for streamed in (False, True):
            response = live.http.post(route, json=BODY | {name: value, "stream": streamed})
            assert error_of(response, 400)["param"].startswith(name)
    for fields in ({"prompt": ["x"] * 43, "n": 3}, {"prompt": [[]]}):
        error_of(live.http.post(RAW, json=BODY | fields), 400)
    assert list(stream)[-1].choices[0].finish_reason == "length"


def test_the_limits_themselves_are_served(live):
    fields = {"prompt": ["x"] * 64, "n": 2, "logprobs": 20, "cache_salt": "x" * 256}
    fields |= {"stop": ["x" * 256] * 64}
    body = json.dumps(BODY | fields).ljust(MAX_BODY)
    assert len(live.http.post(RAW, content=body).json()["choices"]) == 128


def test_a_prompt_must_leave_room_for_a_reply(live):
    context = live.http.get("/v1/models").json()["data"][0]["max_model_len"]
    for prompt in ([5] * context, " file" * (context - 1)):
        error = error_of(live.http.post(RAW, json={"prompt": prompt}), 400)
        assert error["message"] == f"prompt is too long: {context} tokens > {context - 1} maximum"
    with pytest.raises(openai.BadRequestError) as caught:
        messages = [{"role": "user", "content": " file" * context}]
        live.client.chat.completions.create(model="", messages=messages, stream=True)
    assert caught.value.code == "context_length_exceeded"


def test_bodies_that_are_not_json_objects(live):
    for body in (
        *(b"", b"{", b"[]", b"null", b"\xff", b"[" * 100_000),
        b'{"prompt": "\\ud800", "temperature": NaN}',
        b'["\\ud800", ' + b"[" * 100_000,
        b'{"prompt": "x", "temperature": NaN}',
        b'{"prompt": "x", "temperature": 1e999}',
    ):
        for route in (CHAT, RAW):
            error_of(live.http.post(route, content=body), 400)


def test_a_large_body_is_refused_before_or_while_it_is_read(live):
    with socket.create_connection(live.address, timeout=30) as connection:
        head = f"POST {RAW} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {MAX_BODY + 1}\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(12) == b"HTTP/1.1 413"
    error_of(live.http.post(RAW, content=iter([b" " * MAX_BODY, b" "])), 413)


def test_unknown_routes_and_methods(live):
    error_of(live.http.get("/v1/embeddings"), 404)
    response = live.http.get(CHAT)
    error_of(response, 405)
    assert response.headers["allow"] == "POST"

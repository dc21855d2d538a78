"""The inputs of the limits benchmark: each is past one stated limit, or is costly below them."""

import json
from collections.abc import Callable, Collection
from typing import Any

Json = dict[str, Any]
MakeBytes = Callable[[], bytes]

MIB = 2**20
CHAT = "/v1/chat/completions"
RAW = "/v1/completions"
RESPONSES = "/v1/responses"
COUNT = "/v1/messages/count_tokens"
HI = {"role": "user", "content": "Hi"}
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
SERVED_OR_REFUSED = (200, 400)


def head(path: str, length: int, extra: str = "") -> bytes:
    lines = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n{extra}\r\n"
    return lines.encode()


def post(path: str, body: bytes | Json) -> bytes:
    data = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()
    return head(path, len(data)) + data


def chat(**fields: object) -> bytes:
    return post(CHAT, {"messages": [HI], "max_tokens": 1, **fields})


def raw(**fields: object) -> bytes:
    return post(RAW, {"prompt": "Hi", "max_tokens": 1, **fields})


def say(content: object) -> list[Json]:
    return [{"role": "user", "content": content}]


def tool(name: str = "f", **function: object) -> Json:
    return {"type": "function", "function": {"name": name, **function}}


def call(arguments: str) -> list[Json]:
    function = {"name": "f", "arguments": arguments}
    return [HI, {"role": "assistant", "tool_calls": [{"function": function}]}, HI]


def nested(depth: int) -> Any:
    return json.loads('{"items":' * depth + "{}" + "}" * depth)


def with_schema(schema: Json) -> bytes:
    named = {"name": "answer", "schema": schema}
    return chat(response_format={"type": "json_schema", "json_schema": named})


def chain(links: int) -> Json:
    """Return a schema in which each definition refers to the next."""
    definitions: Json = {
        f"d{i}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{i + 1}"}}}
        for i in range(links)
    }
    return {"$defs": definitions | {f"d{links}": {"type": "null"}}, "$ref": "#/$defs/d0"}


def tiny_chunks() -> bytes:
    start = f"POST {RAW} HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
    body = json.dumps({"prompt": "Hi", "max_tokens": 1}).ljust(20_000)
    return (start + "".join(f"1\r\n{character}\r\n" for character in body) + "0\r\n\r\n").encode()


# By name: the statuses that are right, and what makes the request.
REQUESTS: dict[str, tuple[Collection[int], MakeBytes]] = {
    "another origin": ([403], lambda: head(RAW, 0, "Origin: https://other.example\r\n")),
    "headers": ([431], lambda: head(RAW, 0, "a: b\r\n" * 12_000)),
    "body": ([413], lambda: post(RAW, b" " * (16 * MIB + 1))),
    "body in tiny chunks": ([200], tiny_chunks),
    "JSON values": ([413], lambda: chat(unknown=[[]] * 5_000_000)),
    "JSON values in arguments": ([413], lambda: chat(messages=call(str([[]] * 3_000_000)))),
    "JSON values, just under": ([400], lambda: chat(unknown=[[]] * 249_000, n=0)),
    "JSON escapes": ([400], lambda: chat(unknown='"' * (8 * MIB - 100), n=0)),
    "JSON long numbers": ([400], lambda: post(RAW, b"[" + b"%s," % (b"9" * 4000) * 4000 + b"0]")),
    "JSON nesting": ([400], lambda: post(RAW, b"[" * 201)),
    "fields": ([400], lambda: chat(**{f"f{i}": 0 for i in range(490_000)})),
    "token ids": ([413], lambda: raw(prompt=[1] * 4_000_001)),
    "token ids past the context": ([400], lambda: raw(prompt=[1] * 3_999_000)),
    "text past the context": ([400], lambda: chat(messages=say("file " * 3 * MIB))),
    "messages": ([400], lambda: chat(messages=[HI] * 16_385)),
    "messages past the context": ([400], lambda: chat(messages=say("file " * 99) * 16_384)),
    "items": ([400], lambda: post(RESPONSES, {"input": [HI] * 32_769})),
    "parts": ([400], lambda: chat(messages=say([{"type": "text", "text": ""}] * 4097))),
    "parts in all": (
        [400],
        lambda: chat(messages=say([{"type": "text", "text": "file"}] * 4096) * 17),
    ),
    "tools": ([400], lambda: chat(tools=[tool(f"f{i}") for i in range(2049)])),
    "tool name": ([400], lambda: chat(tools=[tool("f" * 257)])),
    "tool definitions": ([400], lambda: chat(tools=[tool(description="x" * 4 * MIB)])),
    "tool nesting": ([400], lambda: chat(tools=[tool(parameters=nested(150))])),
    "chat_template_kwargs": ([400], lambda: chat(chat_template_kwargs={"unused": "x" * MIB})),
    "replies": ([400], lambda: raw(prompt=["Hi"] * 43, n=3)),
    "echo": ([400], lambda: raw(prompt=" " * MIB, echo=True, n=17)),
    "logprobs": ([400], lambda: raw(logprobs=21)),
    "stop strings": ([400], lambda: raw(stop=["x"] * 65)),
    "logit_bias": ([400], lambda: raw(logit_bias=dict.fromkeys(range(1025), 1))),
    "cache_salt": ([400], lambda: raw(cache_salt="x" * 257)),
    "schema nesting": ([400], lambda: with_schema(nested(70))),
    "schema values": ([400], lambda: with_schema({"enum": list(range(100_001))})),
    "schema characters": ([400], lambda: with_schema({"description": "x" * 2_000_001})),
    "schema of 1,000 references": (SERVED_OR_REFUSED, lambda: with_schema(chain(1000))),
    "schema with a 300 KB const": (
        SERVED_OR_REFUSED,
        lambda: with_schema({"const": "x" * 300_000}),
    ),
    "count 6 MiB of spaces": (
        SERVED_OR_REFUSED,
        lambda: post(COUNT, {"messages": say(" " * 6 * MIB)}),
    ),
    "polling /metrics": ([200], lambda: HEALTH.replace(b"health", b"metrics")),
    "polling /page.json": ([200], lambda: HEALTH.replace(b"health", b"page.json")),
}
# Each is sent again and again by a client that hangs up at once.
ABANDONED = ["chat_template_kwargs", "schema with a 300 KB const", "count 6 MiB of spaces"]
# By name: how many connections are held open, and what each sends.
FLOODS: dict[str, tuple[int, MakeBytes]] = {
    "1,060 silent connections": (1060, lambda: b""),
    "1,060 half-sent small bodies": (1060, lambda: head(RAW, 100) + b"{"),
    "30 half-sent large bodies": (30, lambda: head(RAW, 16 * MIB) + b" " * (15 * MIB)),
}
# By name: the stated deadline in seconds, and what comes before a trickle of single bytes.
TRICKLES = {
    "trickled headers": (10, b"GET /"),
    "trickled body": (15, head(RAW, MIB)),
}

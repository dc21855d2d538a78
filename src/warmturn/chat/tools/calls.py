"""The notations in which models write tool calls, and how to read a whole one."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from warmturn.chat.tools.literals import GEMMA_QUOTE, MAX_DEPTH, Cursor, depth_of, read_value
from warmturn.chat.tools.schemas import parameter_types, type_of

Tools = Mapping[str, Any]  # each function's parameter schema, by name
_Read = list[tuple[Any, Any]]  # names and arguments, not yet checked


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True, eq=False)
class Notation:
    opening: str
    closing: str  # empty where the call runs to the end of the reply
    reader: Callable[[str, Tools], _Read]
    # How values open and close. The closing marker means nothing inside one.
    quotes: Mapping[str, str] = field(default_factory=dict)
    escapes: bool = False  # whether a backslash hides a quote

    def read(self, body: str, tools: Tools) -> list[Call]:
        """The calls in the text between the markers, or none if it is malformed."""
        try:
            return [checked_call(name, arguments) for name, arguments in self.reader(body, tools)]
        except (ValueError, RecursionError):
            return []


def checked_call(name: object, arguments: object) -> Call:
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    if depth_of(arguments) > MAX_DEPTH:
        raise ValueError(f"the arguments are nested deeper than {MAX_DEPTH} levels")
    call = Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    "".join(call).encode()  # a lone surrogate cannot be sent
    return call


def _json(body: str, tools: Tools) -> _Read:
    call = json.loads(body, strict=False)
    if not isinstance(call, dict) or call.keys() - {"type", "name", "arguments", "parameters"}:
        return []
    arguments = call.get("arguments", call.get("parameters", {}))
    return [(call.get("name"), json.loads(arguments) if isinstance(arguments, str) else arguments)]


def _bare_json(body: str, tools: Tools) -> _Read:
    """With no marker, only a known name and its arguments tell a call from an answer in JSON."""
    calls = _json(body, tools)
    known = calls and isinstance(calls[0][0], str) and calls[0][0] in tools
    return calls if known and ('"parameters"' in body or '"arguments"' in body) else []


def _xml(body: str, tools: Tools) -> _Read:
    cursor, arguments = Cursor(body), {}
    cursor.expect("<function=")
    name = cursor.until(">")
    while cursor.skip("<parameter="):
        key = cursor.until(">")
        text = cursor.until("</parameter>").removeprefix("\n").removesuffix("\n")
        arguments[key] = _typed(text, parameter_types(tools.get(name), key))
    cursor.expect("</function>")
    cursor.end()
    return [(name, arguments)]


def _typed(text: str, types: set[str]) -> Any:
    """Strings have no quotes here, so only the schema tells 1 from "1"."""
    if types == {"string"}:
        return text
    try:
        value = read_value(text)
        json.dumps(value, allow_nan=False)
    except ValueError:
        return text
    return value if not isinstance(value, str) and (not types or type_of(value) in types) else text


def _pythonic(body: str, tools: Tools) -> _Read:
    def call() -> tuple[str, Any]:
        name = cursor.name()
        cursor.expect("(")
        return name, cursor.pairs("=", ")")

    cursor = Cursor(body)
    cursor.expect("[")
    calls = cursor.items(call, "]")
    cursor.end()
    return calls


def _gemma(body: str, tools: Tools) -> _Read:
    cursor = Cursor(body)
    cursor.expect("call:")
    call = cursor.until("{"), cursor.pairs(":", "}")
    cursor.end()
    return [call]


def _harmony(body: str, tools: Tools) -> _Read:
    name, _, arguments = body.partition(" ")
    return [(name, json.loads(arguments, strict=False))]


JSON = Notation("<tool_call>", "</tool_call>", _json, {'"': '"'}, escapes=True)
XML = Notation("<tool_call>", "</tool_call>", _xml, {"<parameter=": "</parameter>"})
PYTHONIC = Notation(
    "<|tool_call_start|>", "<|tool_call_end|>", _pythonic, {'"': '"', "'": "'"}, escapes=True
)
GEMMA = Notation("<|tool_call>", "<tool_call|>", _gemma, {GEMMA_QUOTE: GEMMA_QUOTE})
# Llama 3 may leave the opening out.
BARE_JSON = Notation("<|python_tag|>", "", _bare_json)
# The body is the name from the message's header, a space, and the message.
HARMONY = Notation("<|message|>", "<|call|>", _harmony, {'"': '"'}, escapes=True)

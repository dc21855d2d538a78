"""The notations in which models write tool calls, and how to read a complete call in each."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from warmturn.chat.tools.json_types import parameter_types, type_of
from warmturn.chat.tools.literals import GEMMA_QUOTE, MAX_DEPTH, Cursor, depth_of, read_value

Tools = Mapping[str, Any]  # each function's parameter schema, by the function's name
_UncheckedCalls = list[tuple[Any, Any]]  # each call's name and arguments


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True, eq=False)
class Notation:
    """One way of writing calls. The *body* is the text between its opening and closing markers."""

    opening: str
    closing: str  # empty if a call runs to the end of the reply
    reader: Callable[[str, Tools], _UncheckedCalls]
    # What closes a quoted value, by what opens it. Inside one, the closing marker is only text.
    quotes: Mapping[str, str] = field(default_factory=dict)
    escapes: bool = False  # whether a backslash escapes a quote

    def read(self, body: str, tools: Tools) -> list[Call]:
        """Return the calls in `body`, or an empty list if it is malformed."""
        try:
            return [checked_call(name, arguments) for name, arguments in self.reader(body, tools)]
        except (ValueError, RecursionError):
            return []

    def pending_quote(self, text: str, pending: str | None) -> str | None:
        """Return the quote that must close the value in which `text` ends, or None outside one.

        `text` is a piece of a body, and `pending` is the result for the piece before it.
        """
        patterns = [re.escape(quote) for quote in {*self.quotes, *self.quotes.values()}]
        if self.escapes:
            patterns.insert(0, r"\\.")
        for found in re.findall("|".join(patterns), text, re.DOTALL):
            if pending is None:
                pending = self.quotes.get(found)
            elif found == pending:
                pending = None
        return pending


def checked_call(name: object, arguments: object) -> Call:
    """Return a call that can be sent to a client, or raise ValueError."""
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    if depth_of(arguments) > MAX_DEPTH:
        raise ValueError(f"the arguments are nested deeper than {MAX_DEPTH} levels")
    call = Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    "".join(call).encode()  # this raises for a lone surrogate, which cannot be sent
    return call


def _read_json(body: str, tools: Tools) -> _UncheckedCalls:
    """Read `{"name": "f", "arguments": {"key": "value"}}`."""
    call = json.loads(body, strict=False)
    if not isinstance(call, dict) or call.keys() - {"type", "name", "arguments", "parameters"}:
        return []
    arguments = call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    return [(call.get("name"), arguments)]


def _read_bare_json(body: str, tools: Tools) -> _UncheckedCalls:
    """Read a call in JSON that may have no marker before it.

    To be told from an answer in JSON, it must name a known tool and have a field of arguments.
    """
    calls = _read_json(body, tools)
    if not calls:
        return []
    name, _ = calls[0]
    is_known = isinstance(name, str) and name in tools
    has_arguments = '"parameters"' in body or '"arguments"' in body
    return calls if is_known and has_arguments else []


def _read_xml(body: str, tools: Tools) -> _UncheckedCalls:
    """Read `<function=f><parameter=key>value</parameter></function>`."""
    cursor = Cursor(body)
    cursor.expect("<function=")
    name = cursor.read_until(">")
    arguments = {}
    while cursor.skip("<parameter="):
        key = cursor.read_until(">")
        text = cursor.read_until("</parameter>").removeprefix("\n").removesuffix("\n")
        arguments[key] = _xml_value(text, parameter_types(tools.get(name), key))
    cursor.expect("</function>")
    cursor.expect_end()
    return [(name, arguments)]


def _xml_value(text: str, allowed_types: set[str]) -> Any:
    """Return the value that `text` spells, if that has an allowed type, or else `text` itself.

    Strings have no quotes in this notation, so only the schema tells 1 from "1".
    """
    if allowed_types == {"string"}:
        return text
    try:
        value = read_value(text)
        json.dumps(value, allow_nan=False)
    except ValueError:
        return text
    if isinstance(value, str) or (allowed_types and type_of(value) not in allowed_types):
        return text
    return value


def _read_pythonic(body: str, tools: Tools) -> _UncheckedCalls:
    """Read `[f(key="value"), g()]`."""
    cursor = Cursor(body)

    def read_call() -> tuple[str, Any]:
        name = cursor.read_name()
        cursor.expect("(")
        return name, cursor.read_pairs("=", ")")

    cursor.expect("[")
    calls = cursor.read_items(read_call, "]")
    cursor.expect_end()
    return calls


def _read_gemma(body: str, tools: Tools) -> _UncheckedCalls:
    """Read `call:f{key:<|"|>value<|"|>}`."""
    cursor = Cursor(body)
    cursor.expect("call:")
    name = cursor.read_until("{")
    arguments = cursor.read_pairs(":", "}")
    cursor.expect_end()
    return [(name, arguments)]


def _read_harmony(body: str, tools: Tools) -> _UncheckedCalls:
    """Read `f {"key": "value"}`: the name from a message's header, a space, and the message."""
    name, _, arguments = body.partition(" ")
    return [(name, json.loads(arguments, strict=False))]


JSON = Notation("<tool_call>", "</tool_call>", _read_json, {'"': '"'}, escapes=True)
XML = Notation("<tool_call>", "</tool_call>", _read_xml, {"<parameter=": "</parameter>"})
PYTHONIC = Notation(
    "<|tool_call_start|>", "<|tool_call_end|>", _read_pythonic, {'"': '"', "'": "'"}, escapes=True
)
GEMMA = Notation("<|tool_call>", "<tool_call|>", _read_gemma, {GEMMA_QUOTE: GEMMA_QUOTE})
# Llama 3's notation. The model may leave the opening marker out.
BARE_JSON = Notation("<|python_tag|>", "", _read_bare_json)
# gpt-oss's notation.
HARMONY = Notation("<|message|>", "<|call|>", _read_harmony, {'"': '"'}, escapes=True)

"""Writes an assistant's calls into its text, for a template that leaves `tool_calls` out.

Such a template expects the client to send a reply back as the model wrote it. Its text about tools,
or else the vocabulary, shows which notation that is.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

from warmturn.chat.conversation import Message, ToolCall
from warmturn.chat.prompt.adapting.edits import append
from warmturn.chat.tokens.markers import Markers

# Returns calls as stamped text. It is given a function that stamps the notation's own markers.
_Write = Callable[[Sequence[ToolCall], Callable[[str], str]], str]


class CallWriter:
    """Owns the choice of notation for one template."""

    def __init__(self, prompt_with_tools: str, markers: Markers) -> None:
        """`prompt_with_tools` is a probe's text, or empty if the template does not show tools."""
        self._markers = markers
        self._write: _Write = _as_prose
        self._separator = "\n"
        vocabulary = markers.spellings.values() if prompt_with_tools else ()
        for evidence in (prompt_with_tools, "\0".join(vocabulary)):
            for signs, write, separator in _NOTATIONS:
                if any(sign in evidence for sign in signs):
                    self._write = write
                    self._separator = separator
                    return

    @property
    def has_notation(self) -> bool:
        """Whether calls are written as the model writes them, and not merely described."""
        return self._write is not _as_prose

    def write(self, message: Message, calls: Sequence[ToolCall]) -> Message:
        """Return the message with the calls after its text."""
        stamped = self._write(calls, self._markers.stamp)
        return append(message, self._separator, stamped, self._markers)


def _as_tagged_json(calls: Sequence[ToolCall], stamp: Callable[[str], str]) -> str:
    opening = stamp("<tool_call>\n")
    closing = stamp("\n</tool_call>")
    return "\n".join(opening + _json(_as_object(call)) + closing for call in calls)


def _as_json_list(calls: Sequence[ToolCall], stamp: Callable[[str], str]) -> str:
    return stamp("<|tool_call|>") + _json([_as_object(call) for call in calls])


def _as_python(calls: Sequence[ToolCall], stamp: Callable[[str], str]) -> str:
    written = ", ".join(f"{call.name}({_python_arguments(call)})" for call in calls)
    return stamp("<|tool_call_start|>[") + written + stamp("]<|tool_call_end|>")


def _as_prose(calls: Sequence[ToolCall], stamp: Callable[[str], str]) -> str:
    lines = []
    for call in calls:
        arguments = call.arguments if isinstance(call.arguments, str) else _json(call.arguments)
        lines.append(f"(Called the tool {call.name} with {arguments})")
    return "\n".join(lines)


def _python_arguments(call: ToolCall) -> str:
    if isinstance(call.arguments, str):
        return call.arguments
    return ", ".join(f"{key}={_python(value)}" for key, value in call.arguments.items())


def _python(value: Any) -> str:
    """Return a Python literal whose strings are in double quotes."""
    if isinstance(value, dict):
        pairs = [f"{_python(key)}: {_python(item)}" for key, item in value.items()]
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_python, value)) + "]"
    return _json(value) if isinstance(value, str) else repr(value)


def _as_object(call: ToolCall) -> dict[str, Any]:
    return {"name": call.name, "arguments": call.arguments}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


# Each notation: the texts that are a sign of it, its writer, and what follows the reply's text.
_NOTATIONS: tuple[tuple[tuple[str, ...], _Write, str], ...] = (
    (("<|tool_call_start|>", "<|tool_list_start|>", "List of tools: ["), _as_python, ""),
    (("<|tool_call|>",), _as_json_list, ""),
    (("<tool_call>",), _as_tagged_json, "\n"),
)

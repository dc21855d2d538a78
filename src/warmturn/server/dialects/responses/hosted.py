"""Reads the items that only another server writes, such as a hosted tool's call, as text.

The text depends on the item alone, and not on the order of its fields, so the next turn hits.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from warmturn.api.content import (
    HOSTED_TOOL_AS_TEXT,
    UNKNOWN_AS_TEXT,
    UNKNOWN_OMITTED,
    Reading,
    join_readings,
    placeholder,
    read_content,
    read_image,
)
from warmturn.api.image_parts import find_image
from warmturn.chat.conversation import ImageSource, Role

COMPACTION_OMITTED = "A summary that another server encrypted was replaced by a placeholder."
NOTICE_AS_TEXT = "Another server's notice was shown as plain text."


class _Form(NamedTuple):
    """How one type of item is shown."""

    role: Role
    keys: str  # those of the fields to show, at any depth, in order, with spaces between them
    image_key: str | None = None  # the field that holds an image


_MCP_KEYS = "server_label name arguments output error message content text"
_FORMS = {
    "web_search_call": _Form(
        "assistant", "action query queries pattern results title url snippet caption"
    ),
    "file_search_call": _Form("assistant", "queries results filename text"),
    "code_interpreter_call": _Form("assistant", "code outputs logs"),
    "image_generation_call": _Form("assistant", "revised_prompt error message", "result"),
    "computer_call": _Form(
        "assistant", "action actions type button path x y scroll_x scroll_y keys text"
    ),
    "computer_call_output": _Form("user", "", "output"),
    "mcp_list_tools": _Form("assistant", "server_label tools name error"),
    "mcp_call": _Form("assistant", _MCP_KEYS),
    "mcp_approval_request": _Form("assistant", _MCP_KEYS),
    "mcp_approval_response": _Form("user", "approve reason"),
    "tool_search_call": _Form("assistant", "arguments query paths"),
    "program": _Form("assistant", "code"),
    "program_output": _Form("assistant", "result"),
    "clock_call": _Form("assistant", ""),
    "clock_call_output": _Form("assistant", "output"),
    "current_time_reminder": _Form("developer", "current_time"),
    "reasoning_deadline": _Form("developer", "deadline"),
}
_COMPACTION_TYPES = ("compaction", "compaction_summary", "context_compaction")


def read_hosted(item: Mapping[str, Any]) -> tuple[Role, Reading]:
    """Return the role and the text that stand for an item. Raise ValueError if it is malformed."""
    item_type = item["type"]
    if item_type in _COMPACTION_TYPES:
        return "user", Reading(placeholder("summary of earlier messages"), (COMPACTION_OMITTED,))
    form = _FORMS.get(item_type)
    if form is None:
        return _unknown_role(item), _read_unknown(item)
    fields = {key: value for key, value in item.items() if key != "type"}
    lines = [f"[{item_type}]", *_lines("", fields, form.keys.split())]
    adaptation = NOTICE_AS_TEXT if form.role == "developer" else HOSTED_TOOL_AS_TEXT
    readings = [Reading("\n".join(lines), (adaptation,))]
    if form.image_key:
        readings.append(read_image(_hosted_image(item.get(form.image_key))))
    return form.role, join_readings(readings)


def _hosted_image(value: Any) -> ImageSource:
    """Return the image in base64 or in a part. The other server may have kept it, as a file."""
    source = find_image(value if isinstance(value, Mapping) else {"data": value or None})
    return ImageSource(None) if source.refusal else source


def _lines(label: str, value: Any, keys: list[str]) -> Iterator[str]:
    """Yield a line for each plain value that is reached through `keys` alone."""
    if isinstance(value, Mapping):
        for key in keys:
            if key in value:
                yield from _lines(key, value[key], keys)
    elif isinstance(value, list):
        for entry in value:
            yield from _lines(label, entry, keys)
    elif value is not None and value != "":
        yield f"{label}: {value}"


def _read_unknown(item: Mapping[str, Any]) -> Reading:
    """Read a type that the API has added since, from the fields in which it keeps text."""
    body = read_content(item.get("content") or item.get("output") or item.get("text"))
    if body.text:
        return body._replace(adaptations=(UNKNOWN_AS_TEXT, *body.adaptations))
    return Reading(placeholder("item of type", item["type"]), (UNKNOWN_OMITTED,))


def _unknown_role(item: Mapping[str, Any]) -> Role:
    """Return who speaks in an unknown item. It may hold a web page, so it is never the system."""
    if item.get("role") == "assistant" or item["type"].endswith("_call"):
        return "assistant"
    return "user"

"""Reads the blocks that tools hosted by Anthropic leave in a history, such as a web search's.

This server writes no such blocks, but a session may have begun elsewhere. Each tool's result has
fields of its own, so they are all read in one way: as lines of names and values.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from warmturn.api.content import (
    FILE_OMITTED,
    HOSTED_TOOL_AS_TEXT,
    Reading,
    join_readings,
    placeholder,
    read_image,
    read_part,
)
from warmturn.chat.conversation import ImageSource

# These fields mean nothing to the model, and nor do those whose names begin with "encrypted_".
_OPAQUE_FIELDS = ("type", "tool_use_id", "cache_control", "caller", "signature")
_PART_TYPES = ("text", "image", "document", "search_result")  # that a result may have in it
_MAX_NAME_LENGTH = 32


def is_hosted(block_type: str) -> bool:
    return block_type.endswith(("_tool_use", "_tool_result")) or block_type == "browser_state"


def read_hosted(block: Mapping[str, Any]) -> Reading:
    """Read a block that has not been validated. Raise ValueError if it has a malformed part."""
    if block["type"].endswith("_tool_use"):
        arguments = json.dumps(block.get("input", {}), ensure_ascii=False)
        return Reading(f"[call to {block.get('name')}] {arguments}", (HOSTED_TOOL_AS_TEXT,))
    heading = Reading(f"[{block['type']}]", (HOSTED_TOOL_AS_TEXT,))
    return join_readings([heading, *_read_fields(block)])


def _read_fields(fields: Mapping[str, Any]) -> Iterator[Reading]:
    for name, value in fields.items():
        if name == "content" and fields.get("file_type") == "image" and isinstance(value, str):
            yield read_image(ImageSource(value), "file")
        elif name == "content" and fields.get("file_type", "text") != "text":
            yield Reading(placeholder("file"), (FILE_OMITTED,))  # the content is base64
        elif name not in _OPAQUE_FIELDS and not name.startswith("encrypted_"):
            yield from _read_value(name, value)


def _read_value(name: str, value: Any) -> Iterator[Reading]:
    if isinstance(value, list):
        for entry in value:
            yield from _read_value(name, entry)
    elif isinstance(value, Mapping):
        if value.get("type") in _PART_TYPES:
            yield read_part(value)
        else:
            yield from _read_fields(value)
    elif value is not None and value != "":
        # The name is cut short because it is repeated for each entry of a list.
        yield Reading(f"{name[:_MAX_NAME_LENGTH]}: {value}")

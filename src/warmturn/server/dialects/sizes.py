"""Limits on the free-form JSON that a request hands to the chat template."""

import json

from warmturn.chat.conversation import Conversation
from warmturn.errors import RequestError

MAX_VARIABLES = 64 << 10  # bytes of chat_template_kwargs, as compact JSON
MAX_DEFINITIONS = 4 << 20  # bytes of all tools, with their descriptions and schemas
# Templates print this JSON indented or by recursion, so a value's cost grows with its depth.
MAX_DEPTH = 80


def check_sizes(conversation: Conversation) -> None:
    """Raise RequestError if the template variables or the tools are too large or too deep."""
    _check(dict(conversation.variables), MAX_VARIABLES, "chat_template_kwargs")
    _check(list(conversation.all_tools), MAX_DEFINITIONS, "tools")


def _check(value: object, max_bytes: int, param: str) -> None:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    if len(text.encode(errors="surrogatepass")) > max_bytes:
        raise RequestError(f"{param}: larger than the limit of {max_bytes >> 10} KiB", param)
    level = [value]  # all the values at one depth
    for _ in range(MAX_DEPTH):
        children: list[object] = []
        for parent in level:
            if isinstance(parent, dict):
                children += parent.values()
            elif isinstance(parent, list):
                children += parent
        level = children
    if level:
        raise RequestError(f"{param}: nested deeper than the limit of {MAX_DEPTH} levels", param)

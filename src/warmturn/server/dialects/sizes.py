"""Limits on the free-form JSON that a request hands to the chat template."""

from pydantic_core import to_json

from warmturn.chat.conversation import Conversation
from warmturn.errors import RequestError

MAX_VARIABLES = 64 << 10  # bytes of chat_template_kwargs, as compact JSON
MAX_DEFINITIONS = 4 << 20  # and of all tools, with their descriptions and schemas
# Templates print these indented or by recursion, so each value costs in proportion to its depth.
MAX_DEPTH = 80


def within_limits(conversation: Conversation) -> Conversation:
    _check(dict(conversation.variables), MAX_VARIABLES, "chat_template_kwargs")
    _check(list(conversation.tools), MAX_DEFINITIONS, "tools")
    return conversation


def _check(value: object, most_bytes: int, param: str) -> None:
    if len(to_json(value)) > most_bytes:
        raise RequestError(f"{param}: larger than the limit of {most_bytes >> 10} KiB", param)
    level = [value]
    for _ in range(MAX_DEPTH):
        below: list[object] = []
        for each in level:
            if isinstance(each, dict):
                below += each.values()
            elif isinstance(each, list):
                below += each
        level = below
    if level:
        raise RequestError(f"{param}: nested deeper than the limit of {MAX_DEPTH} levels", param)

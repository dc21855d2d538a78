"""Renders a conversation with the model's own chat template."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from warmturn.chat.asides import Asides
from warmturn.chat.conversation import INSTRUCTING, Conversation, Message, ToolCall
from warmturn.chat.defaults import read_json
from warmturn.chat.tokenizer import Tokenizer
from warmturn.errors import RequestError

_USER = {"role": "user", "content": "Hello"}
# Claude Code begins its system prompt with this line, whose values vary between requests.
_ATTRIBUTION = re.compile(
    r"\s*x-anthropic-billing-header:(?:[ \t]*+[\w.-]++=[^;\s]*+;?)*+[ \t]*(?:\r?\n)*"
)


class Template:
    def __init__(
        self,
        folder: Path,
        tokenizer: Tokenizer,
        system_in_place: bool = True,
        drop_attribution: bool = True,
    ) -> None:
        self._drop_attribution = drop_attribution
        self._stock = tokenizer.stock
        self._source = self._stock.chat_template or _processor_template(folder)
        # These would reach transformers as arguments, not the template as variables.
        self._reserved = {"self", "messages", "conversations"}.union(
            inspect.signature(self._stock.apply_chat_template).parameters
        )
        # Templates differ in what they accept, so ask this one.
        self._knows_developer = bool(re.search("""["']developer\\\\?["']""", str(self._source)))
        systems = [{"role": "system", "content": text} for text in ("PartOne", "PartTwo")]
        self._many_systems = bool(re.search("(?s)PartOne.*PartTwo", self._try([*systems, _USER])))
        blocks = [{"type": "text", "text": text} for text in ("PartOne", "PartTwo")]
        joined = re.search(r"PartOne(\s*)PartTwo", self._try([{**_USER, "content": blocks}]))
        self._separator = joined[1] if joined else "\n"
        bare_tool = {"type": "function", "function": {"name": "f"}}
        self._needs_full_tools = not self._try([_USER], [bare_tool])
        self._asides = Asides(self._probe) if system_in_place else None

    def adapt(self, conversation: Conversation) -> Conversation:
        """Return the same conversation in a form that this template takes, one part a message."""
        if not self._source:
            raise RequestError("this model has no chat template: use a raw completion", "messages")
        if reserved := self._reserved.intersection(conversation.variables):
            raise RequestError(
                f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs"
            )
        given = conversation.messages
        given = _without_attribution(given) if self._drop_attribution else given
        messages = [self._adapt_message(message) for message in given]
        leading = list(takewhile(lambda m: m.role in INSTRUCTING, messages))
        if len(leading) > 1 and not self._many_systems:
            text = "\n\n".join(message.parts[0] for message in leading)
            marked = any(message.marked for message in leading)
            messages[: len(leading)] = [replace(leading[0], parts=(text,), marked=marked)]
        tools = conversation.tools
        if self._needs_full_tools:
            tools = tuple(_fill_tool(tool) for tool in tools)
        return replace(conversation, messages=tuple(messages), tools=tools)

    def render(self, conversation: Conversation) -> str:
        """Render an adapted conversation, up to where the assistant's reply begins."""

        def apply(messages: Sequence[Message]) -> str:
            fields = [_message_fields(message) for message in messages]
            return self._apply(fields, list(conversation.tools), conversation.variables)

        try:
            if self._asides:
                return self._asides.render(conversation.messages, apply)
            return apply(conversation.messages)
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(
                f"the model's chat template refused the conversation: {error}", "messages"
            ) from error

    def _adapt_message(self, message: Message) -> Message:
        renamed = message.role == "developer" and not self._knows_developer
        parts = (self._separator.join(message.parts),)
        return replace(message, role="system" if renamed else message.role, parts=parts)

    def _apply(
        self, messages: list[Any], tools: list[Any], variables: Mapping[str, Any], ask: bool = True
    ) -> str:
        source = self._source
        if isinstance(source, dict):  # several templates, by name
            source = source.get("tool_use" if tools else "default") or source["default"]
        text: str = self._stock.apply_chat_template(
            messages,
            tools=tools or None,
            chat_template=source,
            add_generation_prompt=ask,
            tokenize=False,
            **variables,
        )
        return text

    def _try(self, messages: list[Any], tools: list[Any] | None = None, ask: bool = True) -> str:
        try:
            return self._apply(messages, tools or [], {}, ask)
        except Exception:
            return ""

    def _probe(self, messages: Sequence[Message], ask: bool) -> str:
        return self._try([_message_fields(message) for message in messages], ask=ask)


def _without_attribution(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    if not messages or messages[0].role not in INSTRUCTING or not messages[0].parts:
        return messages
    first, *others = messages[0].parts
    if not (line := _ATTRIBUTION.match(first)):
        return messages
    parts = (rest, *others) if (rest := first[line.end() :]) else tuple(others)
    if not parts and messages[1:]:
        return messages[1:]
    return (replace(messages[0], parts=parts), *messages[1:])


def _processor_template(folder: Path) -> Any:
    """Multimodal checkpoints may keep the template with the processor."""
    for name in ("chat_template.json", "processor_config.json"):
        if source := read_json(folder / name).get("chat_template"):
            return source
    return None


def _fill_tool(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    function = dict(tool["function"])
    function.setdefault("description", "")
    function.setdefault("parameters", {"type": "object", "properties": {}})
    return {**tool, "function": function}


def _message_fields(message: Message) -> dict[str, Any]:
    # transformers drops the fields that are None, and gives reasoning its other names.
    return {
        "role": message.role,
        "content": "".join(message.parts),
        "reasoning_content": message.reasoning,
        "tool_calls": [_call_fields(call) for call in message.tool_calls] or None,
        "tool_call_id": message.tool_call_id,
        "name": message.name,
    }


def _call_fields(call: ToolCall) -> dict[str, Any]:
    fields = {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return fields if call.id is None else {"id": call.id, **fields}

"""Renders a conversation with the model's own chat template."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from warmturn.chat.conversation import INSTRUCTING, Conversation, Message
from warmturn.chat.intake import take_in
from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.chat.prompt.defaults import read_json
from warmturn.chat.prompt.echoes import Echoes
from warmturn.chat.prompt.guard import Guard, StoppedError
from warmturn.chat.prompt.renderer import Renderer
from warmturn.chat.prompt.system_messages import Asides
from warmturn.chat.tokens.markers import PromptText
from warmturn.chat.tokens.tokenizer import Tokenizer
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
        markers_as_text: bool = True,
    ) -> None:
        self._drop_attribution = drop_attribution
        self._tokenizer = tokenizer
        self._source = tokenizer.stock.chat_template or _processor_template(folder)
        self._renderer = Renderer(self._source, tokenizer.stock, markers_as_text)
        self._markers = self._renderer.markers
        self._echoes = Echoes(self._markers)
        # To transformers these are arguments, and not the template's variables.
        self._reserved = {"self", "messages", "conversations"}.union(
            inspect.signature(tokenizer.stock.apply_chat_template).parameters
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

    def adapt(self, conversation: Conversation, pacer: Pacer = UNPACED) -> Conversation:
        """Return the same conversation in a form that this template takes, one part a message."""
        if not self._source:
            raise RequestError("this model has no chat template: use a raw completion", "messages")
        if reserved := self._reserved.intersection(conversation.variables):
            raise RequestError(
                f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs"
            )
        variables = {k: v for k, v in conversation.variables.items() if self._renderer.reads(k)}
        conversation = take_in(replace(conversation, variables=variables), pacer)
        given = conversation.messages
        given = _without_attribution(given) if self._drop_attribution else given
        messages = []
        for message in given:
            pacer.pause()
            messages.append(self._adapt_message(message))
        leading = list(takewhile(lambda m: m.role in INSTRUCTING, messages))
        if len(leading) > 1 and not self._many_systems:
            text = "\n\n".join(message.parts[0] for message in leading)
            marked = any(message.marked for message in leading)
            messages[: len(leading)] = [replace(leading[0], parts=(text,), marked=marked)]
        messages = self._echoes.note_sampled(messages, pacer)
        tools = conversation.tools
        if self._needs_full_tools:
            tools = tuple(_fill_tool(tool) for tool in tools)
        return replace(conversation, messages=tuple(messages), tools=tools)

    def render(
        self, conversation: Conversation, pacer: Pacer = UNPACED, limit: int | None = None
    ) -> PromptText:
        """Render an adapted conversation, up to where the assistant's reply begins.

        It may stop early with ContextOverflowError, once the text has twice `limit` tokens.
        """
        guard = Guard(conversation, self._tokenizer, self._markers, limit, pacer)

        def apply(messages: Sequence[Message]) -> str:
            fields = self._renderer.fields(messages, pacer)
            tools = list(conversation.tools)
            return self._renderer.render(fields, tools, conversation.variables, guard.watch)

        pacer.pause()
        try:
            if self._asides:
                stamped = self._asides.render(conversation.messages, apply)
            else:
                stamped = apply(conversation.messages)
        except StoppedError as stopped:
            raise stopped.reason from None
        except Exception as error:  # a template is a program, and can fail in any way
            pacer.pause()  # raises again, if it was the client that left
            cause = self._markers.unstamp(str(error))
            raise RequestError(
                f"the model's chat template refused the conversation: {cause}", "messages"
            ) from None
        return PromptText(stamped, self._markers)

    def _adapt_message(self, message: Message) -> Message:
        renamed = message.role == "developer" and not self._knows_developer
        if len(message.parts) == 1 and not renamed:
            return message
        parts = (self._separator.join(message.parts),)
        return replace(message, role="system" if renamed else message.role, parts=parts)

    def _try(self, messages: list[Any], tools: list[Any] | None = None) -> str:
        return self._renderer.attempt(messages, tools or [])

    def _probe(self, messages: Sequence[Message], ask: bool) -> str:
        return self._renderer.attempt(self._renderer.fields(messages), [], ask)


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

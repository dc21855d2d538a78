"""Puts a request's items together into messages. This API splits one reply into several items."""

from collections.abc import Sequence
from dataclasses import replace

from warmturn.api.content import MAX_PARTS, after_parts
from warmturn.api.messages import Format
from warmturn.chat.conversation import SYSTEM_ROLES, Message
from warmturn.errors import RequestError
from warmturn.server.dialects.base import Json
from warmturn.server.dialects.responses.items import (
    CallItem,
    HostedItem,
    Item,
    ResultItem,
    SpokenItem,
    ToolsItem,
    ToolUpdate,
)
from warmturn.server.dialects.responses.tools import ToolAdapter

MAX_TOOL_UPDATES = 1024  # each of them goes over all the tools

UNFINISHED_CALL_OMITTED = "A call that the model did not finish was left out."


class HistoryReader:
    """Owns the messages that a request's items make, and the settings that the items change."""

    def __init__(self, instructions: str, items: Sequence[Item], tools: ToolAdapter) -> None:
        self.messages = [Message("system", (instructions,))] if instructions else []
        self.adaptations: dict[str, None] = {}  # a set that keeps its order
        self.effort: str | None = None
        self.format: Format | None = None
        self._tools = tools
        self._tool_updates = 0
        self._past_system_prompt = False
        self._after_interruption = False  # the last item was a hosted or an unfinished call
        self._call_id_by_item_id: dict[str | None, str | None] = {}
        results = [item for item in items if isinstance(item, ResultItem | ToolsItem)]
        self._answered = {result.call_id for result in results}
        self._answered.update(result.id for result in results if isinstance(result, ResultItem))
        for item in items:
            if isinstance(item, SpokenItem):
                self._add_spoken(item)
            elif isinstance(item, ToolsItem):
                self._add_tools(item)
            else:
                self.effort = item.reasoning.effort or self.effort
                self.format = item.text.format or self.format
                if item.tools is not None:
                    self._update_tools(item.tools)

    def _add_spoken(self, item: SpokenItem) -> None:
        message, adaptations = item.translation
        if adaptations:
            self.adaptations.update(dict.fromkeys(adaptations))
        if isinstance(item, CallItem):
            if item.status == "incomplete" and item.call_id not in self._answered:
                self.adaptations[UNFINISHED_CALL_OMITTED] = None
                self._after_interruption = True
                return
            self._call_id_by_item_id[item.id] = message.tool_calls[0].id
        elif isinstance(item, ResultItem) and item.call_id is None and item.id is not None:
            message = replace(message, tool_call_id=self._call_id_by_item_id.get(item.id, item.id))
        is_hosted = isinstance(item, HostedItem)
        self._append(message, is_hosted or self._after_interruption)
        self._after_interruption = is_hosted

    def _append(self, message: Message, interrupted: bool = False) -> None:
        if self.messages and _continues_reply(self.messages[-1], message, interrupted):
            self.messages[-1] = _join(self.messages[-1], message)
        else:
            self.messages.append(message)
        if message.role not in SYSTEM_ROLES:
            self._past_system_prompt = True

    def _add_tools(self, item: ToolsItem) -> None:
        names = self._tools.declare(item.tools, found=item.type == "tool_search_output")
        functions = self._tools.load(names)
        if item.call_id is None:
            self._show(functions)
            return
        text = f"Found these tools: {', '.join(names)}" if names else "No tools were found."
        self._append(Message("tool", (text,), tool_call_id=item.call_id, loaded_tools=functions))

    def _update_tools(self, update: ToolUpdate) -> None:
        self._tool_updates += 1
        if self._tool_updates > MAX_TOOL_UPDATES:
            raise RequestError(f"input: at most {MAX_TOOL_UPDATES} items may update tools", "input")
        if update.replace is not None:
            self._tools.remove_all()
        self._tools.remove(update.remove)
        entries = [*(update.replace or ()), *update.add]
        definitions = [entry.definition for entry in entries if entry.definition]
        references = [entry.reference for entry in entries if entry.reference]
        names = self._tools.declare(definitions, found=False) + self._tools.resolve(references)
        self._show(self._tools.load(names))

    def _show(self, functions: tuple[Json, ...]) -> None:
        """Show the model some tools that are not the result of a call."""
        if not self._past_system_prompt:
            # Some clients declare all their tools so. At the top, the template says how to call.
            self._tools.functions += functions
        elif functions:
            self._append(Message("developer", loaded_tools=functions))


def _continues_reply(previous: Message, message: Message, interrupted: bool) -> bool:
    """Return whether `message` is a further piece of the assistant's reply in `previous`."""
    if previous.role != "assistant" or message.role != "assistant":
        return False
    if message.reasoning:
        return False  # reasoning always begins a reply
    if previous.tool_calls or interrupted:
        return True
    return not (previous.parts and message.parts)  # two texts in a row are two replies


def _join(previous: Message, message: Message) -> Message:
    parts = previous.parts + message.parts
    calls = previous.tool_calls + message.tool_calls
    if max(len(calls), len(parts)) > MAX_PARTS:
        raise RequestError(f"input: more than {MAX_PARTS} calls or parts in one reply", "input")
    return replace(
        previous,
        parts=parts,
        attachments=previous.attachments + after_parts(len(previous.parts), message.attachments),
        tool_calls=calls,
        marked=previous.marked or message.marked,
        has_foreign_text=previous.has_foreign_text or message.has_foreign_text,
    )

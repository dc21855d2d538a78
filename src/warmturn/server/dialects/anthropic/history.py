"""Turns a request's turns of content blocks into the messages of a `Conversation`."""

from collections.abc import Sequence
from dataclasses import replace

from warmturn.chat.conversation import Conversation, Message
from warmturn.server.dialects.anthropic.blocks import (
    Block,
    BlockReader,
    Compaction,
    SearchedTools,
    ToolBlock,
    ToolChange,
    ToolReference,
    Turn,
)
from warmturn.server.dialects.anthropic.tools import ToolCatalog
from warmturn.server.dialects.base import Json

COMPACTED = "The messages before a compaction block were replaced by its summary."

_SUMMARY_HEADING = "This is a summary of the conversation so far:\n"


def read_history(
    system: Sequence[Block], turns: Sequence[Turn], tools: ToolCatalog
) -> Conversation:
    """Return a conversation that has only its messages. `tools` learns of the changes in them."""
    reader = _Reader(tools)
    reader.add_system(system)
    turns = reader.add_summary(turns)
    user_turns = [index for index, turn in enumerate(turns) if turn.role == "user"]
    last_user_turn = max(user_turns, default=0)
    for index, turn in enumerate(turns):
        if turn.reading:
            reader.messages += turn.reading.messages
            reader.adaptations += turn.reading.adaptations
        elif turn.role != "system":
            reader.add_turn(turn)
        elif turn.clear_at == "next_user_message" and index < last_user_turn:
            reader.add_system([block for block in turn.content if isinstance(block, ToolChange)])
        else:
            reader.add_system(turn.content)
    return reader.conversation()


class _Reader(BlockReader):
    """Also reads what depends on the rest of the request: summaries, and changes to the tools."""

    def __init__(self, tools: ToolCatalog) -> None:
        super().__init__()
        self._tools = tools

    def add_system(self, blocks: Sequence[Block]) -> None:
        message = self.read("system", blocks)
        if any(message.parts):
            self.messages.append(message)

    def add_summary(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        """Add the last compaction block's summary, if there is one. Return what comes after it."""
        for turn_index, turn in reversed(list(enumerate(turns))):
            if Compaction not in map(type, turn.content):
                continue
            for index, block in reversed(list(enumerate(turn.content))):
                if not isinstance(block, Compaction) or not block.content:
                    continue
                # It is the user's, because many templates need a history to begin with the user.
                changes = self.read("user", block.tool_changes)
                parts = (f"{_SUMMARY_HEADING}{block.content}\n", *changes.parts)
                marked = bool(block.cache_control)
                self.messages.append(replace(changes, parts=parts, marked=marked))
                self.adaptations.append(COMPACTED)
                rest = turn.content[index + 1 :]
                rest_of_turn = [turn.with_content(rest)] if rest else []
                return [*rest_of_turn, *turns[turn_index + 1 :]]
        return turns

    def conversation(self) -> Conversation:
        messages = self.messages or [Message("user")]
        last = messages[-1]
        # A last message of the assistant's is the beginning of the reply, unless it is whole.
        is_prefill = last.role == "assistant" and not last.tool_calls
        if is_prefill and len(messages) > 1 and not (any(last.parts) or last.reasoning):
            messages = messages[:-1]  # an empty beginning is the same as none
            is_prefill = False
        return Conversation(
            tuple(messages),
            continue_final_message=is_prefill,
            add_generation_prompt=not is_prefill,
            adaptations=tuple(dict.fromkeys(self.adaptations)),
        )

    def change_tools(self, block: ToolBlock) -> tuple[str, list[Json]]:
        if isinstance(block, SearchedTools):
            names = [reference.tool_name for reference in block.content.tool_references]
            return block.text, [tool for name in names for tool in self._tools.load(name)]
        if isinstance(block, ToolReference):
            loaded = self._tools.load(block.tool_name)
            return self._availability(block.tool_name, "available"), loaded
        return self._change_tool(block)

    def _change_tool(self, change: ToolChange) -> tuple[str, list[Json]]:
        """Make the change. Return what the model is told, and the definitions that it is shown."""
        tool = change.tool
        name = tool.definition.name if tool.definition else tool.name
        if name is None or tool.server_name:
            return "", []  # an MCP server's tools are hosted, so the model never had them
        if change.type == "tool_removal":
            self._tools.remove(name)
            return f"The tool {name} is no longer available.\n", []
        loaded = self._tools.define(tool.definition) if tool.definition else self._tools.load(name)
        return self._availability(name, "now available"), loaded

    def _availability(self, name: str, state_if_defined: str) -> str:
        state = state_if_defined if self._tools.has(name) else "not available"
        return f"The tool {name} is {state}.\n"

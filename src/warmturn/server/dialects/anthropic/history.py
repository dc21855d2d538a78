"""Turns a request's turns of content blocks into the messages of a `Conversation`."""

from collections.abc import Sequence
from dataclasses import replace

from warmturn.api.tools import read_arguments
from warmturn.chat.conversation import Conversation, Message, Role, ToolCall
from warmturn.server.dialects.anthropic.blocks import (
    Block,
    Compaction,
    OtherBlock,
    SearchedTools,
    Thought,
    ToolChange,
    ToolReference,
    ToolResult,
    ToolUse,
    Turn,
)
from warmturn.server.dialects.anthropic.tools import ToolCatalog
from warmturn.server.dialects.base import Json, unpack_reasoning

REDACTED_REASONING_OMITTED = "Redacted reasoning was left out."
COMPACTED = "The messages before a compaction block were replaced by its summary."

_SUMMARY_HEADING = "This is a summary of the conversation so far:\n"
_STILL_RUNNING = "[This call is still running. Its output so far:]\n"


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
        if turn.role != "system":
            reader.add_turn(turn)
        elif turn.clear_at == "next_user_message" and index < last_user_turn:
            reader.add_system([block for block in turn.content if isinstance(block, ToolChange)])
        else:
            reader.add_system(turn.content)
    return reader.conversation()


class _Reader:
    """Owns the messages that have been read, and the adaptations that they needed."""

    def __init__(self, tools: ToolCatalog) -> None:
        self._tools = tools
        self._messages: list[Message] = []
        self._adaptations: list[str] = []

    def add_system(self, blocks: Sequence[Block]) -> None:
        message = self._read("system", blocks)
        if any(message.parts):
            self._messages.append(message)

    def add_summary(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        """Add the last compaction block's summary, if there is one. Return what comes after it."""
        for turn_index, turn in reversed(list(enumerate(turns))):
            for index, block in reversed(list(enumerate(turn.content))):
                if not isinstance(block, Compaction) or not block.content:
                    continue
                # It is the user's, because many templates need a history to begin with the user.
                changes = self._read("user", block.tool_changes)
                parts = (f"{_SUMMARY_HEADING}{block.content}\n", *changes.parts)
                marked = bool(block.cache_control)
                self._messages.append(replace(changes, parts=parts, marked=marked))
                self._adaptations.append(COMPACTED)
                rest = turn.content[index + 1 :]
                rest_of_turn = [turn.model_copy(update={"content": rest})] if rest else []
                return [*rest_of_turn, *turns[turn_index + 1 :]]
        return turns

    def add_turn(self, turn: Turn) -> None:
        """Add a message for each tool result, and then one for all the other blocks."""
        results = [block for block in turn.content if isinstance(block, ToolResult)]
        other_blocks = [block for block in turn.content if not isinstance(block, ToolResult)]
        for result in results:
            self._messages.append(self._read_result(result))
        if other_blocks or not results:
            self._messages.append(self._read(turn.role, other_blocks))

    def conversation(self) -> Conversation:
        messages = self._messages or [Message("user")]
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
            adaptations=tuple(dict.fromkeys(self._adaptations)),
        )

    def _read_result(self, result: ToolResult) -> Message:
        message = self._read("tool", result.content)
        preface = (_STILL_RUNNING,) if result.status == "running" else ()
        return replace(
            message,
            parts=(*preface, *message.parts),
            tool_call_id=result.tool_use_id,
            is_error=result.is_error or result.status == "failed",
            marked=message.marked or bool(result.cache_control),
        )

    def _read(self, role: Role, blocks: Sequence[Block]) -> Message:
        texts = []
        thoughts = []
        calls = []
        loaded: list[Json] = []
        has_foreign_text = False
        for block in blocks:
            if isinstance(block, OtherBlock):
                texts.append(block.text)
                self._adaptations += block.adaptations
                has_foreign_text |= bool(block.adaptations)
                if isinstance(block, SearchedTools):
                    for reference in block.content.tool_references:
                        loaded += self._tools.load(reference.tool_name)
            elif isinstance(block, Thought):
                thoughts.append(block.thinking or unpack_reasoning(block.signature))
                if block.type == "redacted_thinking":
                    self._adaptations.append(REDACTED_REASONING_OMITTED)
            elif isinstance(block, ToolUse):
                calls.append(ToolCall(block.name, read_arguments(block.input), block.id))
            elif isinstance(block, ToolReference):
                loaded += self._tools.load(block.tool_name)
                texts.append(self._availability(block.tool_name, "available"))
            elif isinstance(block, ToolChange):
                text, definitions = self._change_tool(block)
                texts.append(text)
                loaded += definitions
        return Message(
            role=role,
            parts=tuple(texts),
            reasoning="".join(thoughts) or None,
            tool_calls=tuple(calls),
            loaded_tools=tuple(loaded),
            has_foreign_text=has_foreign_text,
            marked=any(block.cache_control for block in blocks),
        )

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

"""The `context_management` edits, with which a client has the server shorten a long history."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import count
from typing import Annotated, Literal

from pydantic import Field

from warmturn.api.options import Fields
from warmturn.api.tools import MAX_TOOLS
from warmturn.chat.conversation import Conversation, Message
from warmturn.server.dialects.base import Json, unsupported

MAX_EDITS = 4  # each may cost a count of the prompt's tokens

TOOL_USES_CLEARED = "Old tool results were cleared, as context_management asks."
THINKING_CLEARED = "Old reasoning was cleared, as context_management asks."

_CLEARED_RESULT = "[This result was cleared to save room.]"

_Names = Annotated[list[str], Field(max_length=MAX_TOOLS, fail_fast=True)]
_Count = Callable[[], int]  # returns the tokens in the prompt as it is before an edit


class _Tokens(Fields):
    type: Literal["input_tokens"]
    value: int = Field(ge=0)


class _ToolUses(Fields):
    type: Literal["tool_uses"]
    value: int = Field(ge=0)


class _ThinkingTurns(Fields):
    type: Literal["thinking_turns"]
    value: int = Field(ge=1)


class _AllTurns(Fields):
    type: Literal["all"]


class _ClearToolUses(Fields):
    type: Literal["clear_tool_uses_20250919"]
    trigger: _Tokens | _ToolUses = Field(
        _Tokens(type="input_tokens", value=100_000), discriminator="type"
    )
    keep: _ToolUses = _ToolUses(type="tool_uses", value=3)
    clear_at_least: _Tokens = _Tokens(type="input_tokens", value=0)
    clear_tool_inputs: bool | _Names = False
    exclude_tools: _Names = Field([])

    def apply(self, messages: Sequence[Message], count_tokens: _Count) -> tuple[list[Message], int]:
        """Return the messages with the old results cleared, and the number of those calls."""
        calls = [call for message in messages for call in message.tool_calls]
        excluded = set(self.exclude_tools)
        # Some clients use an id again in a later turn, so a call is known by its position.
        older = range(len(calls) - self.keep.value)
        positions = {position for position in older if calls[position].name not in excluded}
        if not positions:
            return list(messages), 0
        size = len(calls) if self.trigger.type == "tool_uses" else count_tokens()
        if size <= self.trigger.value:
            return list(messages), 0
        return list(self._clear(messages, positions)), len(positions)

    def _clear(self, messages: Sequence[Message], positions: set[int]) -> Iterator[Message]:
        """Yield the messages, with the calls at these positions in the history cleared."""
        inputs = self.clear_tool_inputs
        named_inputs = set() if isinstance(inputs, bool) else set(inputs)
        latest_position: dict[str | None, int] = {}  # by the call's id
        next_position = count()
        for message in messages:
            calls = []
            for call in message.tool_calls:
                position = latest_position[call.id] = next(next_position)
                clears_input = inputs is True or call.name in named_inputs
                is_cleared = clears_input and position in positions
                calls.append(replace(call, arguments={}) if is_cleared else call)
            if message.role == "tool" and latest_position.get(message.tool_call_id) in positions:
                yield replace(message, parts=(_CLEARED_RESULT,), attachments=())
            else:
                yield replace(message, tool_calls=tuple(calls))


class _ClearThinking(Fields):
    type: Literal["clear_thinking_20251015"]
    keep: _ThinkingTurns | _AllTurns | Literal["all"] = _ThinkingTurns(
        type="thinking_turns", value=1
    )

    def apply(self, messages: Sequence[Message], count_tokens: _Count) -> tuple[list[Message], int]:
        """Return the messages without the old turns' reasoning, and the number of those turns.

        A turn is all of the assistant's replies to one message of the user's.
        """
        edited = list(messages)
        if not isinstance(self.keep, _ThinkingTurns):
            return edited, 0
        turns: dict[int, list[int]] = {}  # the messages with reasoning, by the user's message
        asking = 0
        for index, message in enumerate(messages):
            # Text that comes with a tool's result does not begin a turn.
            if message.role == "user" and (index == 0 or messages[index - 1].role != "tool"):
                asking = index
            elif message.reasoning:
                turns.setdefault(asking, []).append(index)
        old_turns = list(turns.values())[: -self.keep.value]
        for turn in old_turns:
            for index in turn:
                edited[index] = replace(edited[index], reasoning=None)
        return edited, len(old_turns)


class _Compact(Fields):
    """This server writes no summaries, so the edit is refused once it would take effect."""

    type: Literal["compact_20260112"]
    trigger: _Tokens = _Tokens(type="input_tokens", value=150_000)

    def apply(self, messages: Sequence[Message], count_tokens: _Count) -> tuple[list[Message], int]:
        if count_tokens() > self.trigger.value:
            advice = "summarise the history in the client, or use clear_tool_uses_20250919"
            raise unsupported("context_management", f"context_management: {self.type}", advice)
        return list(messages), 0


_Edit = Annotated[_ClearToolUses | _ClearThinking | _Compact, Field(discriminator="type")]


class ContextManagement(Fields):
    edits: list[_Edit] = Field(default=[], max_length=MAX_EDITS, fail_fast=True)

    def apply(
        self, conversation: Conversation, count_tokens: Callable[[Conversation], int]
    ) -> tuple[Conversation, list[Json]]:
        """Return the edited conversation, and the response's `applied_edits`."""
        applied = []
        for edit in self.edits:
            # A count renders the whole prompt, so it is made only if it is needed, and only once.
            tokens_before = cache(partial(count_tokens, conversation))
            messages, cleared = edit.apply(conversation.messages, tokens_before)
            if not cleared:
                continue
            edited = replace(conversation, messages=tuple(messages))
            tokens = max(tokens_before() - count_tokens(edited), 0)
            if isinstance(edit, _ClearThinking):
                count_name, adaptation = "cleared_thinking_turns", THINKING_CLEARED
            elif isinstance(edit, _ClearToolUses) and tokens >= edit.clear_at_least.value:
                count_name, adaptation = "cleared_tool_uses", TOOL_USES_CLEARED
            else:
                continue
            applied.append({"type": edit.type, count_name: cleared, "cleared_input_tokens": tokens})
            conversation = replace(edited, adaptations=(*edited.adaptations, adaptation))
        return conversation, applied

"""The content blocks of a Messages request, the turns that hold them, and their messages."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from warmturn.api.content import MAX_PARTS, Part, Reading, after_parts, string_or_list
from warmturn.api.options import Fields
from warmturn.api.surrogates import mend
from warmturn.api.tools import Arguments, read_arguments
from warmturn.chat.conversation import Attachment, Message, Role, ToolCall
from warmturn.server.dialects.anthropic.hosted import is_hosted, read_hosted
from warmturn.server.dialects.anthropic.tools import Definition
from warmturn.server.dialects.base import Json, unpack_reasoning

REDACTED_REASONING_OMITTED = "Redacted reasoning was left out."

_STILL_RUNNING = "[This call is still running. Its output so far:]\n"
_AT_MOST_MAX_PARTS = Field(max_length=MAX_PARTS, fail_fast=True)
# This is mended as a tool's own name is, so that the two still match.
_Name = Annotated[str, BeforeValidator(mend)]


class Markable(Fields):
    """Something that a client may mark with `cache_control`, as the end of a reusable prefix."""

    cache_control: dict[str, Any] | None = None


class ToolReference(Markable):
    """A tool that a tool search has found. Its definition is in `tools`."""

    type: Literal["tool_reference"]
    tool_name: _Name


class _ChangedTool(Fields):
    """A tool by its name or its definition, or all the tools of an MCP server."""

    name: _Name | None = None
    definition: Definition | None = None
    server_name: str | None = None

    @model_validator(mode="after")
    def _is_named(self) -> Self:
        if not (self.name or self.definition or self.server_name):
            raise ValueError("needs a name or a definition")
        return self


class ToolChange(Markable):
    type: Literal["tool_addition", "tool_removal"]
    tool: _ChangedTool


class Thought(Markable):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUse(Markable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Arguments = Field({})


class Compaction(Markable):
    """A summary that takes the place of all that comes before it. It has none if that failed."""

    type: Literal["compaction"]
    content: str = ""
    tool_changes: Annotated[list[ToolChange], _AT_MOST_MAX_PARTS] = Field([])


class Bookkeeping(Markable):
    """A block that is a note for Anthropic's servers, and is not for the model."""

    type: Literal["fallback", "mcp_tool_listing"]


class OtherBlock(Part):
    """Text, or a block of any other type that is read as text."""

    @staticmethod
    def read(part: Mapping[str, Any]) -> Reading:
        block_type = part.get("type")
        if isinstance(block_type, str) and is_hosted(block_type):
            return read_hosted(part)
        return Part.read(part)


class _Found(Fields):
    tool_references: Annotated[list[ToolReference], _AT_MOST_MAX_PARTS] = Field(default=[])


class SearchedTools(OtherBlock):
    """The result of a hosted tool search."""

    content: _Found = _Found()


# The tag of the model that reads each type of block. `OtherBlock` reads all the rest.
_TAGS = {
    "tool_reference": "tool_reference",
    "tool_addition": "tool_change",
    "tool_removal": "tool_change",
    "thinking": "thinking",
    "redacted_thinking": "thinking",
    "tool_use": "tool_use",
    "tool_result": "tool_result",
    "compaction": "compaction",
    "fallback": "bookkeeping",
    "mcp_tool_listing": "bookkeeping",
    "tool_search_tool_result": "tool_search",
}


def _tag(block: Any) -> str:
    block_type = block.get("type") if isinstance(block, Mapping) else None
    return _TAGS.get(block_type, "block") if isinstance(block_type, str) else "block"


def _inner_tag(block: Any) -> str:
    return "tool_reference" if _tag(block) == "tool_reference" else "block"


_InnerBlock = Annotated[ToolReference, Tag("tool_reference")] | Annotated[OtherBlock, Tag("block")]
_InnerBlocks = Annotated[
    list[Annotated[_InnerBlock, Discriminator(_inner_tag)]], _AT_MOST_MAX_PARTS
]
# The content of a tool's result, or of the system prompt.
InnerContent = Annotated[_InnerBlocks, string_or_list(_InnerBlocks)]


class ToolResult(Markable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: InnerContent = Field([])
    is_error: bool = False
    status: str = "completed"


Block = (
    _InnerBlock
    | Annotated[ToolChange, Tag("tool_change")]
    | Annotated[Thought, Tag("thinking")]
    | Annotated[ToolUse, Tag("tool_use")]
    | Annotated[ToolResult, Tag("tool_result")]
    | Annotated[Compaction, Tag("compaction")]
    | Annotated[Bookkeeping, Tag("bookkeeping")]
    | Annotated[SearchedTools, Tag("tool_search")]
)
_Blocks = Annotated[list[Annotated[Block, Discriminator(_tag)]], _AT_MOST_MAX_PARTS]


class _TurnOutput(Fields):
    effort: str | None = None


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[_Blocks, string_or_list(_Blocks)] = Field([])
    # Only a system message has these two.
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: _TurnOutput = _TurnOutput()

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "system" and "content" not in self.model_fields_set:
            raise ValueError("needs the field content")
        for block in self.content:
            if isinstance(block, ToolUse) and self.role != "assistant":
                raise ValueError("tool_use belongs in an assistant message")
            if isinstance(block, ToolResult) and self.role != "user":
                raise ValueError("tool_result belongs in a user message")
        return self

    def with_content(self, blocks: Sequence[Block]) -> "Turn":
        # `model_copy` would copy the cached reading too.
        values = {name: getattr(self, name) for name in Turn.model_fields}
        return Turn.model_construct(**{**values, "content": blocks})

    @cached_property
    def reading(self) -> "BlockReader | None":
        """The turn as it has been read, or None if that depends on the request's tools.

        It is cached, because a history's next turn uses this object again: see `api/entries.py`.
        """
        results = [block for block in self.content if isinstance(block, ToolResult)]
        blocks = [*self.content, *(block for result in results for block in result.content)]
        if self.role == "system" or any(isinstance(block, ToolBlock) for block in blocks):
            return None
        reader = BlockReader()
        reader.add_turn(self)
        return reader


ToolBlock = ToolReference | ToolChange | SearchedTools  # these load or change tools


class BlockReader:
    """Owns the messages that have been read, and the adaptations that they needed."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.adaptations: list[str] = []

    def change_tools(self, block: ToolBlock) -> tuple[str, list[Json]]:
        """Make a block's change. Return what the model is told, and the definitions it is shown."""
        raise AssertionError("only a reader that has the request's tools is given such a block")

    def add_turn(self, turn: Turn) -> None:
        """Add a message for each tool result, and then one for all the other blocks."""
        results = [block for block in turn.content if isinstance(block, ToolResult)]
        other_blocks = [block for block in turn.content if not isinstance(block, ToolResult)]
        for result in results:
            self.messages.append(self._read_result(result))
        if other_blocks or not results:
            self.messages.append(self.read(turn.role, other_blocks))

    def read(self, role: Role, blocks: Sequence[Block]) -> Message:
        texts: list[str] = []
        attachments: list[Attachment] = []
        thoughts = []
        calls = []
        loaded: list[Json] = []
        has_foreign_text = False
        for block in blocks:
            if isinstance(block, OtherBlock):
                self.adaptations += block.adaptations
                has_foreign_text |= bool(block.adaptations)
            if isinstance(block, ToolBlock):
                text, definitions = self.change_tools(block)
                texts.append(text)
                loaded += definitions
            elif isinstance(block, OtherBlock):
                attachments += after_parts(len(texts), block.attachments)
                texts.append(block.text)
            elif isinstance(block, Thought):
                thoughts.append(block.thinking or unpack_reasoning(block.signature))
                if block.type == "redacted_thinking":
                    self.adaptations.append(REDACTED_REASONING_OMITTED)
            elif isinstance(block, ToolUse):
                calls.append(ToolCall(block.name, read_arguments(block.input), block.id))
        return Message(
            role=role,
            parts=tuple(texts),
            reasoning="".join(thoughts) or None,
            tool_calls=tuple(calls),
            loaded_tools=tuple(loaded),
            has_foreign_text=has_foreign_text,
            attachments=tuple(attachments),
            marked=any(block.cache_control for block in blocks),
        )

    def _read_result(self, result: ToolResult) -> Message:
        message = self.read("tool", result.content)
        preface = (_STILL_RUNNING,) if result.status == "running" else ()
        return replace(
            message,
            parts=(*preface, *message.parts),
            attachments=after_parts(len(preface), message.attachments),
            tool_call_id=result.tool_use_id,
            is_error=result.is_error or result.status == "failed",
            marked=message.marked or bool(result.cache_control),
        )

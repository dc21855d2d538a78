"""The content blocks of a Messages request, and the turns that hold them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from warmturn.api.content import MAX_PARTS, Part, Reading, string_or_list
from warmturn.api.options import Fields
from warmturn.api.surrogates import mend
from warmturn.api.tools import Arguments
from warmturn.server.dialects.anthropic.hosted import is_hosted, read_hosted
from warmturn.server.dialects.anthropic.tools import Definition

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

"""Validates a Messages request, and makes a `Conversation` of it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from warmturn.api.messages import (
    MAX_MESSAGES,
    MAX_PARTS,
    MAX_TOOLS,
    Format,
    ToolMode,
    ToolName,
    check_conversation,
    define_tool,
    template_variables,
    text_parts,
)
from warmturn.api.options import Fields, Salt, Stops
from warmturn.chat.conversation import Conversation, Message, ToolCall
from warmturn.errors import RequestError
from warmturn.server.dialects.base import ServedModel, unpack_reasoning
from warmturn.server.dialects.sizes import check_sizes

_TOOL_MODES: dict[str, ToolMode] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}
_AT_MOST_MAX_PARTS = Field(max_length=MAX_PARTS, fail_fast=True)
_BY_TYPE = Field(discriminator="type")


class _Markable(Fields):
    """Something that a client may mark with `cache_control`, as the end of a reusable prefix."""

    cache_control: dict[str, Any] | None = None


class _Text(_Markable):
    type: Literal["text"]
    text: str


class _ToolReference(_Markable):
    """A tool that the client's tool search has found. Its definition is in `tools`."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is available.\n"


class _NamedTool(Fields):
    name: str


class _ToolChange(_Markable):
    type: Literal["tool_addition", "tool_removal"]
    tool: _NamedTool

    @property
    def text(self) -> str:
        when = "now" if self.type == "tool_addition" else "no longer"
        return f"The tool {self.tool.name} is {when} available.\n"


class _Thought(_Markable):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class _ToolUse(_Markable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = Field({})


_Texts = Annotated[list[Annotated[_Text | _ToolReference, _BY_TYPE]], _AT_MOST_MAX_PARTS]


class _ToolResult(_Markable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[_Texts, text_parts("text", _Texts)] = Field([])

    def to_message(self) -> Message:
        parts = tuple(block.text for block in self.content)
        marked = _any_marked([self, *self.content])
        return Message("tool", parts, tool_call_id=self.tool_use_id, marked=marked)


_Block = _Text | _ToolChange | _Thought | _ToolUse | _ToolResult
_Blocks = Annotated[list[Annotated[_Block, _BY_TYPE]], _AT_MOST_MAX_PARTS]


class _Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[_Blocks, text_parts("text", _Blocks)]

    def to_messages(self) -> Iterator[Message]:
        """Yield a message for each tool result, and then one for all the other blocks."""
        results = [block for block in self.content if isinstance(block, _ToolResult)]
        other_blocks = [block for block in self.content if not isinstance(block, _ToolResult)]
        texts = []
        thoughts = []
        calls = []
        for block in other_blocks:
            if isinstance(block, _Thought):
                thoughts.append(block.thinking or unpack_reasoning(block.signature))
            elif isinstance(block, _ToolUse):
                calls.append(ToolCall(block.name, block.input, block.id))
            else:
                texts.append(block.text)
        if (results and self.role != "user") or (calls and self.role != "assistant"):
            raise RequestError(
                "tool_use belongs in an assistant message, and tool_result in a user message",
                "messages",
            )
        for result in results:
            yield result.to_message()
        if other_blocks or not results:
            yield Message(
                role=self.role,
                parts=tuple(texts),
                reasoning="".join(thoughts) or None,
                tool_calls=tuple(calls),
                marked=_any_marked(other_blocks),
            )


class _Definition(_Markable):
    type: str = "custom"
    name: ToolName | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None


class _ToolChoice(Fields):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(Fields):
    type: str
    display: str | None = None


class _Output(Fields):
    effort: str | None = None
    format: Format | None = None


class Prompt(_Markable):
    """The fields of a Messages request that make up the conversation. `count_tokens` takes them."""

    messages: list[_Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Annotated[_Texts, text_parts("text", _Texts)] = Field([])
    tools: list[_Definition] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _Output = _Output()
    output_format: Format = Format()  # the older name of output_config.format
    chat_template_kwargs: dict[str, Any] = Field({})

    def conversation(self, model: ServedModel) -> Conversation:
        """Return the conversation that these fields describe, or raise RequestError."""
        messages = [message for turn in self.messages for message in turn.to_messages()]
        system = tuple(block.text for block in self.system)
        if any(system):
            messages.insert(0, Message("system", system, marked=_any_marked(self.system)))
        if self.cache_control:  # on the request itself, it marks the last message
            messages[-1] = replace(messages[-1], marked=True)
        choice = self.tool_choice
        if choice.type == "tool" and choice.name is None:
            raise RequestError("a tool_choice of type tool needs a name", "tool_choice")
        thinking = None if self.thinking is None else self.thinking.type != "disabled"
        effort = self.output_config.effort
        reply_format = self.output_config.format or self.output_format
        conversation = Conversation(
            messages=tuple(messages),
            tools=tuple(self._functions(model)),
            variables=template_variables(self.chat_template_kwargs, effort, thinking),
            tools_marked=_any_marked(self.tools),
            tool_choice=_TOOL_MODES[choice.type],
            required_tool=choice.name if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            response_schema=reply_format.response_schema("output_config.format"),
        )
        check_conversation(conversation)
        check_sizes(conversation)
        return conversation

    def _functions(self, model: ServedModel) -> Iterator[dict[str, Any]]:
        """Yield the tools' definitions for the chat template, leaving out hosted tools."""
        for index, tool in enumerate(self.tools):
            if tool.type != "custom" and tool.input_schema is None:
                model.warn_of_skipped_tool(tool.type)
            elif tool.name is None:
                raise RequestError(f"tools.{index}: a tool needs a name", f"tools.{index}")
            else:
                yield define_tool(tool.name, tool.description, tool.input_schema)


class Body(Prompt):
    """A whole Messages request: the conversation, and how to generate the reply."""

    stream: bool = False
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop: Stops = Field([], alias="stop_sequences")
    cache_salt: Salt = ""


def _any_marked(blocks: Sequence[_Markable]) -> bool:
    return any(block.cache_control for block in blocks)

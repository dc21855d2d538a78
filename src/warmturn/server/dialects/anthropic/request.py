"""Reads a Messages request."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from warmturn.api.messages import (
    MAX_MESSAGES,
    MAX_PARTS,
    MAX_TOOLS,
    Format,
    Mode,
    ToolName,
    checked,
    define_tool,
    template_variables,
    text_parts,
)
from warmturn.api.options import Fields, Salt, Stops
from warmturn.chat.conversation import Conversation, Message, ToolCall
from warmturn.errors import RequestError
from warmturn.server.dialects.base import Site, unpack
from warmturn.server.dialects.sizes import within_limits

_MODES: dict[str, Mode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_SOME = Field(max_length=MAX_PARTS, fail_fast=True)
_BY_TYPE = Field(discriminator="type")


class _Markable(Fields):
    cache_control: dict[str, Any] | None = None


class _Text(_Markable):
    type: Literal["text"]
    text: str


class _ToolReference(_Markable):
    """What a client's tool search finds. The definition itself is in `tools`."""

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


_Texts = Annotated[list[Annotated[_Text | _ToolReference, _BY_TYPE]], _SOME]


class _ToolResult(_Markable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[_Texts, text_parts("text", _Texts)] = Field([])

    def read(self) -> Message:
        parts, marked = tuple(block.text for block in self.content), _marked([self, *self.content])
        return Message("tool", parts, tool_call_id=self.tool_use_id, marked=marked)


_Block = _Text | _ToolChange | _Thought | _ToolUse | _ToolResult
_Blocks = Annotated[list[Annotated[_Block, _BY_TYPE]], _SOME]


class _Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[_Blocks, text_parts("text", _Blocks)]

    def read(self) -> Iterator[Message]:
        """Each tool result is a message, and the other blocks are one more."""
        results = [block for block in self.content if isinstance(block, _ToolResult)]
        rest = [block for block in self.content if not isinstance(block, _ToolResult)]
        thoughts = [b.thinking or unpack(b.signature) for b in rest if isinstance(b, _Thought)]
        calls = tuple(ToolCall(b.name, b.input, b.id) for b in rest if isinstance(b, _ToolUse))
        if (results and self.role != "user") or (calls and self.role != "assistant"):
            raise RequestError(
                "tool_use belongs in an assistant message, and tool_result in a user message",
                "messages",
            )
        yield from (result.read() for result in results)
        if rest or not results:
            parts = tuple(block.text for block in rest if isinstance(block, _Text | _ToolChange))
            yield Message(self.role, parts, "".join(thoughts) or None, calls, marked=_marked(rest))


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
    """The fields that make the prompt: all that `count_tokens` needs."""

    messages: list[_Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Annotated[_Texts, text_parts("text", _Texts)] = Field([])
    tools: list[_Definition] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _Output = _Output()
    output_format: Format = Format()  # the older place of output_config.format
    chat_template_kwargs: dict[str, Any] = Field({})

    def conversation(self, site: Site) -> Conversation:
        messages = [message for turn in self.messages for message in turn.read()]
        if any(system := tuple(block.text for block in self.system)):
            messages.insert(0, Message("system", system, marked=_marked(self.system)))
        if self.cache_control:
            messages[-1] = replace(messages[-1], marked=True)
        choice, output = self.tool_choice, self.output_config
        if choice.type == "tool" and choice.name is None:
            raise RequestError("a tool_choice of type tool needs a name", "tool_choice")
        thinking = None if self.thinking is None else self.thinking.type != "disabled"
        conversation = Conversation(
            tuple(messages),
            tuple(self._functions(site)),
            template_variables(self.chat_template_kwargs, output.effort, thinking),
            tools_marked=_marked(self.tools),
            tool_choice=_MODES[choice.type],
            required_tool=choice.name if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            response_schema=(output.format or self.output_format).read("output_config.format"),
        )
        return within_limits(checked(conversation))

    def _functions(self, site: Site) -> Iterator[dict[str, Any]]:
        for index, tool in enumerate(self.tools):
            if tool.type != "custom" and tool.input_schema is None:
                site.skip_tool(tool.type)
            elif tool.name is None:
                raise RequestError(f"tools.{index}: a tool needs a name", f"tools.{index}")
            else:
                yield define_tool(tool.name, tool.description, tool.input_schema)


class Body(Prompt):
    stream: bool = False
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop: Stops = Field([], alias="stop_sequences")
    cache_salt: Salt = ""


def _marked(blocks: Sequence[_Markable]) -> bool:
    return any(block.cache_control for block in blocks)

"""The messages, tools and tool choices of Chat Completions, which the Python API takes too.

The names of the pydantic models, private ones included, are schema names in /openapi.json.
"""

from functools import cached_property
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from warmturn.api.content import MAX_PARTS, Content, Part, adaptations_of, attachments_of
from warmturn.api.options import Fields
from warmturn.api.tools import (
    CUSTOM_INPUT,
    MAX_TOOLS,
    Arguments,
    ToolName,
    define_custom_tool,
    define_tool,
    describe_grammar,
    read_arguments,
)
from warmturn.chat.conversation import Message, Role, ToolCall


class _FunctionOrCustom(Fields):
    """An object that has its details in the field which its `type` names."""

    type: Literal["function", "custom"] = "function"

    @model_validator(mode="after")
    def _has_details(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"needs the field {self.type}")
        return self


class _Invocation(Fields):
    name: str
    arguments: Arguments = ""

    def to_tool_call(self, call_id: str | None) -> ToolCall:
        return ToolCall(self.name, read_arguments(self.arguments), call_id)


class _CustomInvocation(Fields):
    name: str
    input: str = ""

    def to_tool_call(self, call_id: str | None) -> ToolCall:
        return ToolCall(self.name, {CUSTOM_INPUT: self.input}, call_id)


class _Call(_FunctionOrCustom):
    id: str | None = None
    function: _Invocation | None = None
    custom: _CustomInvocation | None = None

    def to_tool_call(self) -> ToolCall:
        invocation: _Invocation | _CustomInvocation = getattr(self, self.type)
        return invocation.to_tool_call(self.id)


class _Audio(Fields):
    """An earlier reply that was spoken."""

    transcript: str = ""


class ChatMessage(Fields):
    role: Literal[Role, "function"]  # "function" is the older form of "tool"
    content: Content = Field([])
    refusal: str = ""
    audio: _Audio | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] = Field([], max_length=MAX_PARTS, fail_fast=True)
    function_call: _Invocation | None = None  # the older form of `tool_calls`
    tool_call_id: str | None = None
    name: str | None = None

    def parts(self) -> list[Part]:
        """Return the content without its reasoning, and then the fields that stand in for it."""
        parts = [part for part in self.content if part.type != "thinking"]
        if self.refusal:
            parts.append(Part(type="text", text=self.refusal))
        if self.audio and self.audio.transcript:
            parts.append(Part(type="text", text=self.audio.transcript))
        elif self.audio:
            parts.append(Part(type="audio"))
        return parts

    # These two are cached, because a history's next turn uses this object again: see `entries.py`.

    @cached_property
    def adaptations(self) -> tuple[str, ...]:
        return adaptations_of(self.parts())

    @cached_property
    def message(self) -> Message:
        calls = [call.to_tool_call() for call in self.tool_calls]
        if self.function_call and not calls:
            calls.append(self.function_call.to_tool_call(None))
        thoughts = "".join(part.text for part in self.content if part.type == "thinking")
        return Message(
            role="tool" if self.role == "function" else self.role,
            parts=tuple(part.text for part in self.parts()),
            reasoning=self.reasoning_content or self.reasoning or thoughts or None,
            tool_calls=tuple(calls),
            tool_call_id=self.tool_call_id,
            name=self.name,
            has_foreign_text=any(part.adaptations for part in self.content),
            marked=any(part.marked for part in self.content),
            attachments=attachments_of(self.parts()),
        )


class _Function(Fields):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def definition(self) -> dict[str, Any]:
        return define_tool(self.name, self.description, self.parameters)


class _InputGrammar(Fields):
    syntax: str
    definition: str


class _InputFormat(Fields):
    """The grammar of a custom tool's input is shown to the model. Only a regex is enforced."""

    grammar: _InputGrammar | None = None


class _Custom(Fields):
    name: ToolName
    description: str | None = None
    format: _InputFormat = _InputFormat()

    @property
    def strict(self) -> bool:
        return self._regex is not None

    @property
    def _regex(self) -> str | None:
        grammar = self.format.grammar
        return grammar.definition if grammar and grammar.syntax == "regex" else None

    def definition(self) -> dict[str, Any]:
        description = self.description
        if grammar := self.format.grammar:
            rules = describe_grammar(grammar.syntax, grammar.definition)
            description = f"{description}\n\n{rules}" if description else rules
        return define_custom_tool(self.name, description, self._regex)


class ChatTool(_FunctionOrCustom):
    """A tool's declaration. A tool choice names a tool in the same form."""

    function: _Function | None = None
    custom: _Custom | None = None
    cache_control: dict[str, Any] | None = None

    @property
    def details(self) -> _Function | _Custom:
        details: _Function | _Custom = getattr(self, self.type)
        return details


class _AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChatTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class AllowedToolsChoice(Fields):
    """Limits which tools the reply may call. The prompt still has all of them, so it still hits."""

    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools

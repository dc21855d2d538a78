"""Validates the items of a request's `input`. `history` puts them together."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, GetCoreSchemaHandler, SkipValidation, model_validator
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import CoreSchema, core_schema

from warmturn.api.content import (
    MAX_PARTS,
    Content,
    Parts,
    Reading,
    adaptations_of,
    attachments_of,
    join_lines,
)
from warmturn.api.messages import MAX_MESSAGES, Format
from warmturn.api.options import Fields
from warmturn.api.tools import CUSTOM_INPUT, MAX_TOOLS, Arguments, read_arguments
from warmturn.chat.conversation import Message, Role, ToolCall
from warmturn.server.dialects.base import unpack_reasoning
from warmturn.server.dialects.responses.client_tools import CLIENT_TOOLS
from warmturn.server.dialects.responses.declarations import (
    TOOL_SEARCH,
    Declaration,
    Declarations,
    Reference,
    flat_name,
)
from warmturn.server.dialects.responses.hosted import read_hosted

MAX_ITEMS = 2 * MAX_MESSAGES  # more, because one assistant message takes several items

REASONING_OMITTED = "Reasoning that another server encrypted was left out."


class SpokenItem(Fields):
    """An item that is a message, or a piece of one."""

    @abstractmethod
    def to_message(self) -> Message: ...

    def adaptations(self) -> tuple[str, ...]:
        return ()

    @cached_property
    def translation(self) -> tuple[Message, tuple[str, ...]]:
        """Both of those. A history's next turn uses this object again: see `api/entries.py`."""
        return self.to_message(), self.adaptations()


class _MessageItem(SpokenItem):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def to_message(self) -> Message:
        return Message(
            self.role,
            tuple(part.text for part in self.content),
            marked=any(part.marked for part in self.content),
            has_foreign_text=bool(self.adaptations()),
            attachments=attachments_of(self.content),
        )

    def adaptations(self) -> tuple[str, ...]:
        return adaptations_of(self.content)


class _ReasoningItem(SpokenItem):
    type: Literal["reasoning"]
    content: Parts = Field([])
    summary: Parts = Field([])
    encrypted_content: str = ""

    def to_message(self) -> Message:
        """Return a message with the fullest form of the reasoning that the client sent back."""
        reasoning = self._full_text() or "\n\n".join(part.text for part in self.summary)
        return Message("assistant", reasoning=reasoning or None)

    def adaptations(self) -> tuple[str, ...]:
        return (REASONING_OMITTED,) if self.encrypted_content and not self._full_text() else ()

    def _full_text(self) -> str:
        text = "".join(part.text for part in self.content)
        return text or unpack_reasoning(self.encrypted_content)


class CallItem(SpokenItem):
    """A call to a tool that the client runs."""

    id: str | None = None
    call_id: str
    status: str = "completed"

    @abstractmethod
    def to_call(self) -> ToolCall: ...

    def to_message(self) -> Message:
        return Message("assistant", tool_calls=(self.to_call(),))


class _FunctionCallItem(CallItem):
    type: Literal["function_call", "custom_tool_call"]
    name: str
    namespace: str | None = None
    arguments: Arguments = ""
    input: str = ""

    def to_call(self) -> ToolCall:
        is_custom = self.type == "custom_tool_call"
        arguments = {CUSTOM_INPUT: self.input} if is_custom else read_arguments(self.arguments)
        return ToolCall(flat_name(self.namespace, self.name), arguments, self.call_id)


class _ClientCallItem(CallItem):
    type: Literal["shell_call", "local_shell_call", "apply_patch_call"]
    call_id: str = ""  # Codex's older sessions have only `id`
    action: dict[str, Any] = Field({})
    operation: dict[str, Any] = Field({})

    def to_call(self) -> ToolCall:
        tool = CLIENT_TOOLS[self.type.removesuffix("_call")]
        arguments = tool.to_arguments(self.call_id, getattr(self, tool.item_field))
        return ToolCall(tool.name, arguments, self.call_id or self.id)


class _SearchCallItem(CallItem):
    type: Literal["tool_search_call"]
    arguments: Arguments = ""

    def to_call(self) -> ToolCall:
        return ToolCall(TOOL_SEARCH, read_arguments(self.arguments), self.call_id)


class ResultItem(SpokenItem):
    """The result of a call."""

    id: str | None = None  # in a `local_shell_call_output`, this names the call
    call_id: str | None = None


class _OutputItem(ResultItem):
    type: Literal["function_call_output", "custom_tool_call_output", "local_shell_call_output"]
    output: Content

    def to_message(self) -> Message:
        return Message(
            "tool",
            tuple(part.text for part in self.output),
            tool_call_id=self.call_id,
            marked=any(part.marked for part in self.output),
            attachments=attachments_of(self.output),
        )

    def adaptations(self) -> tuple[str, ...]:
        return adaptations_of(self.output)


class _Outcome(Fields):
    type: str
    exit_code: int | None = None


class _CommandOutput(Fields):
    stdout: str = ""
    stderr: str = ""
    outcome: _Outcome

    def to_text(self) -> str:
        errors = self.stderr.removesuffix("\n")
        outcome = self.outcome
        ending = outcome.type if outcome.exit_code is None else f"exit code {outcome.exit_code}"
        return join_lines(
            self.stdout.removesuffix("\n"), errors and f"[stderr]\n{errors}", f"[{ending}]"
        )


class _ShellOutputItem(ResultItem):
    type: Literal["shell_call_output"]
    output: list[_CommandOutput] = Field(max_length=MAX_PARTS, fail_fast=True)

    def to_message(self) -> Message:
        text = "\n\n".join(command.to_text() for command in self.output)
        return Message("tool", (text,), tool_call_id=self.call_id)


class _PatchOutputItem(ResultItem):
    type: Literal["apply_patch_call_output"]
    status: str = "completed"
    output: str = ""

    def to_message(self) -> Message:
        failed = self.status == "failed"
        text = self.output or ("The patch was not applied." if failed else "The patch was applied.")
        return Message("tool", (text,), tool_call_id=self.call_id, is_error=failed)


class HostedItem(SpokenItem):
    """An item of any other type, such as a hosted tool's call. It is shown as text."""

    type: str
    # These two are never from the client.
    role: SkipJsonSchema[Role] = "user"
    reading: SkipJsonSchema[SkipValidation[Reading]] = Reading("")

    @model_validator(mode="before")
    @classmethod
    def _read(cls, item: Any) -> Any:
        if not isinstance(item, Mapping) or not isinstance(item.get("type"), str):
            return item  # it is refused as the fields are validated
        role, reading = read_hosted(item)
        return {"type": item["type"], "role": role, "reading": reading}

    def to_message(self) -> Message:
        # More of a reply may follow, and some templates put nothing between a message's parts.
        ending = "\n" if self.role == "assistant" else ""
        text, _, attachments = self.reading
        return Message(self.role, (text + ending,), has_foreign_text=True, attachments=attachments)

    def adaptations(self) -> tuple[str, ...]:
        return self.reading.adaptations


class ToolsItem(Fields):
    """Tools that can be called from here on."""

    type: Literal["additional_tools", "tool_search_output"]
    call_id: str | None = None
    tools: Declarations


class _AddedTool(Fields):
    definition: Declaration | None = None
    reference: Reference | None = None


_AddedTools = Annotated[list[_AddedTool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class ToolUpdate(Fields):
    replace: _AddedTools | None = None
    add: _AddedTools = Field(default=[])
    remove: list[Reference] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)


class _EffortUpdate(Fields):
    effort: str | None = None


class _FormatUpdate(Fields):
    format: Format | None = None


class UpdateItem(Fields):
    """Changes some of the request's settings from here on."""

    type: Literal["configuration_update"]
    reasoning: _EffortUpdate = _EffortUpdate()
    text: _FormatUpdate = _FormatUpdate()
    tools: ToolUpdate | None = None


Item = SpokenItem | ToolsItem | UpdateItem

_OTHER = "item"  # the tag of `HostedItem`. An item's tag is in the path that an error names.
_MODEL_BY_TYPE: dict[str, type[Item]] = {
    "message": _MessageItem,
    "reasoning": _ReasoningItem,
    "function_call": _FunctionCallItem,
    "custom_tool_call": _FunctionCallItem,
    "shell_call": _ClientCallItem,
    "local_shell_call": _ClientCallItem,
    "apply_patch_call": _ClientCallItem,
    "tool_search_call": _SearchCallItem,
    "function_call_output": _OutputItem,
    "custom_tool_call_output": _OutputItem,
    "local_shell_call_output": _OutputItem,
    "shell_call_output": _ShellOutputItem,
    "apply_patch_call_output": _PatchOutputItem,
    "tool_search_output": ToolsItem,
    "additional_tools": ToolsItem,
    "configuration_update": UpdateItem,
    _OTHER: HostedItem,
}


def _tag(item: Any) -> str:
    item_type = item.get("type") if isinstance(item, Mapping) else None
    if item_type == "tool_search_call" and not item.get("call_id"):
        return _OTHER  # a hosted search has no call id
    return item_type if isinstance(item_type, str) and item_type in _MODEL_BY_TYPE else _OTHER


def _default_item_type(item: Any) -> Any:
    """Treat an item with no type as a message, and refuse a reference to a stored item."""
    if not isinstance(item, Mapping):
        return item
    item_type = item.get("type")
    if item_type == "agent_message":  # what one of Codex's agents tells another
        return {**item, "type": "message", "role": "user"}
    only_id = item_type is None and "id" in item and "role" not in item
    if item_type == "item_reference" or only_id:
        raise ValueError("no items are stored, so send the item itself, not a reference")
    return {**item, "type": "message"} if item_type is None else item


def _text_as_message(items: Any) -> Any:
    """Treat an input that is a string as one user message."""
    return [{"role": "user", "content": items}] if isinstance(items, str) else items


class _AnyItem:
    """Tells pydantic to validate an item with the model that its type names."""

    @staticmethod
    def __get_pydantic_core_schema__(_source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        choices = {tag: handler.generate_schema(model) for tag, model in _MODEL_BY_TYPE.items()}
        return core_schema.tagged_union_schema(choices, _tag)


_Items = Annotated[
    list[Annotated[Item, _AnyItem, BeforeValidator(_default_item_type)]],
    Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True),
]
Input = Annotated[_Items, BeforeValidator(_text_as_message, json_schema_input_type=str | _Items)]

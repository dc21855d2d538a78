"""Decides where in the prompt each of a request's tools is shown, and which may be called."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from warmturn.api.content import join_lines
from warmturn.api.tools import ToolName, define_tool
from warmturn.chat.conversation import Conversation, Message
from warmturn.errors import RequestError
from warmturn.server.dialects.anthropic.client_tools import ToolSettings, client_tool
from warmturn.server.dialects.base import Json, ServedModel, unsupported

DEFERRED_TOOLS_SHOWN = "Deferred tools were shown from the start, since nothing here can load them."

# The client runs these too, but their calls have a form that this server does not write.
_TOOLSETS = ("computer_toolset_", "browser_toolset_")


class Definition(ToolSettings):
    """An entry in `tools`, or a tool that a message defines."""

    type: str = "custom"
    name: ToolName | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] = Field([], fail_fast=True)
    strict: bool = False
    defer_loading: bool = False
    eager_input_streaming: bool = True
    allowed_callers: list[str] = Field(["direct"], fail_fast=True)
    cache_control: dict[str, Any] | None = None

    def function(self, model: ServedModel, param: str) -> Json | None:
        """Return the definition for the chat template, or None if the model cannot call the tool.

        Errors name the field `param`.
        """
        if self.type.startswith(_TOOLSETS):
            raise unsupported(param, f"{param}: a toolset", "declare its members as custom tools")
        description = self.description
        schema = self.input_schema
        if self.type != "custom" and schema is None:
            known = client_tool(self.type, self)
            if known is None:
                model.warn_of_skipped_tool(self.type)
                return None
            description, schema = known
        if self.name is None:
            raise RequestError(f"{param}: a tool needs a name", param)
        if "direct" not in self.allowed_callers:
            return None  # only code that a hosted tool runs may call it
        if self.input_examples:
            examples = [json.dumps(example, ensure_ascii=False) for example in self.input_examples]
            description = join_lines(description, "Examples of its input:", *examples)
        return define_tool(self.name, description, schema)


class ToolCatalog:
    """Follows a history from start to end. It owns which tools are loaded, and which are removed.

    A deferred tool is shown in the message that loads it. So loading one changes nothing earlier
    in the prompt, even if the client only then adds it to `tools`.
    """

    def __init__(self, model: ServedModel, definitions: Sequence[Definition]) -> None:
        self.sent_whole: set[str] = set()  # the tools whose calls must not be streamed
        self._model = model
        self._at_top: list[Json] = []
        self._unloaded: dict[str, Json] = {}  # the deferred tools that no message has loaded yet
        self._shown: dict[str, Json] = {}  # the latest definition that the model has seen
        self._removed: set[str] = set()
        self._strict: set[str] = set()
        self._marked = any(tool.cache_control for tool in definitions)
        self._search_is_hosted = any(tool.type.startswith("tool_search_") for tool in definitions)
        for index, tool in enumerate(definitions):
            function = self._read(tool, f"tools.{index}")
            if function is None:
                continue
            if tool.defer_loading:
                self._unloaded[_name(function)] = function
            else:
                self._at_top.append(function)
                self._shown[_name(function)] = function

    def has(self, name: str) -> bool:
        return name in self._shown or name in self._unloaded

    def load(self, name: str) -> list[Json]:
        """Make a tool callable, and return its definition if the model has yet to see it."""
        self._removed.discard(name)
        if name not in self._unloaded:
            return []
        self._shown[name] = self._unloaded.pop(name)
        return [self._shown[name]]

    def define(self, tool: Definition) -> list[Json]:
        """Like `load`, for a tool that a message defines."""
        function = self._read(tool, "messages")
        if function is None:
            return []
        name = _name(function)
        if self._shown.get(name) != function:
            self._unloaded[name] = function
        return self.load(name)

    def remove(self, name: str) -> None:
        self._removed.add(name)

    def add_tools(self, conversation: Conversation) -> Conversation:
        """Return the conversation with its tools. Call this once all its messages are read."""
        if self._unloaded and (self._search_is_hosted or not self._at_top):
            # The model has no way to find these, so they cannot wait to be loaded.
            self._at_top += self._unloaded.values()
            self._shown |= self._unloaded
            adaptations = (*conversation.adaptations, DEFERRED_TOOLS_SHOWN)
            conversation = replace(conversation, adaptations=adaptations)
        elif self._unloaded:
            conversation = self._load_before_calls(conversation)
        shown = frozenset(self._shown)
        return replace(
            conversation,
            tools=tuple(self._at_top),
            tools_marked=self._marked,
            allowed_tools=shown - self._removed if shown & self._removed else None,
            strict_tools=shown & self._strict,
        )

    def _load_before_calls(self, conversation: Conversation) -> Conversation:
        """Load each deferred tool that is called without a search, just before its first call.

        `tool_choice` can force such a call. The next turn finds the call in its history, and shows
        the tool in the same place.
        """
        messages = list(conversation.messages)
        asking = 0  # the index of the last message that is not the assistant's
        for index, message in enumerate(conversation.messages):
            if message.role != "assistant":
                asking = index
            for call in message.tool_calls:
                messages[asking] = self._load_in(messages[asking], call.name)
        if conversation.required_tool is not None:
            messages[asking] = self._load_in(messages[asking], conversation.required_tool)
        return replace(conversation, messages=tuple(messages))

    def _load_in(self, message: Message, name: str) -> Message:
        if name not in self._unloaded:
            return message
        self._shown[name] = self._unloaded.pop(name)
        return replace(message, loaded_tools=(*message.loaded_tools, self._shown[name]))

    def _read(self, tool: Definition, param: str) -> Json | None:
        """Return the tool as a function, if it is one, and note how its calls are to be handled."""
        function = tool.function(self._model, param)
        if function is not None and tool.strict:
            self._strict.add(_name(function))
        if function is not None and not tool.eager_input_streaming:
            self.sent_whole.add(_name(function))
        return function


def _name(function: Json) -> str:
    name: str = function["function"]["name"]
    return name

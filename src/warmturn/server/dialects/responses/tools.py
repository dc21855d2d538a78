"""Keeps track of the tools that the model may call, and converts its calls to output items."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

from warmturn.api.results import ToolCall
from warmturn.api.tools import CUSTOM_INPUT, MAX_TOOLS, ToolMode, custom_input
from warmturn.chat.conversation import Conversation
from warmturn.errors import RequestError
from warmturn.server.dialects.base import Json, ServedModel
from warmturn.server.dialects.responses.client_tools import CLIENT_TOOLS
from warmturn.server.dialects.responses.declarations import (
    NAMED_TYPES,
    TOOL_SEARCH,
    Declaration,
    Member,
    Reference,
    Tool,
    ToolChoice,
    define,
)


class ToolAdapter:
    """Owns one request's tools: which are known, which the model is shown, and which are removed.

    The history's items change those as they are read. All are keyed by their flat names.
    """

    def __init__(self, model: ServedModel, declarations: Sequence[Declaration]) -> None:
        self._model = model
        self._known: dict[str, Tool] = {}
        self._shown: dict[str, Json] = {}
        self._removed: set[str] = set()
        self.functions: list[Json] = []  # for the top of the prompt
        # This server cannot search for tools. If it is asked to, it shows them all from the start.
        shows_deferred = any(tool.type == TOOL_SEARCH and tool.hosted for tool in declarations)
        for tool in self._read(declarations, shows_deferred):
            name = tool.flat_name
            if self._known.get(name, tool).identity != tool.identity:
                raise RequestError(f"tools: two tools would both be called {name!a}", "tools")
            self._remember(tool)
            if not tool.deferred:
                self._shown[name] = tool.function
                self.functions.append(tool.function)

    def declare(self, declarations: Sequence[Declaration], found: bool) -> list[str]:
        """Take in the tools of an item, and return the names of those that are not deferred.

        Tools that a search has `found` are deferred no longer.
        """
        names = []
        for tool in self._read(declarations, found):
            self._remember(tool)
            if not tool.deferred:
                names.append(tool.flat_name)
        return names

    def load(self, names: Sequence[str]) -> tuple[Json, ...]:
        """Make tools callable, and return the definitions that the model has yet to be shown."""
        functions = []
        for name in names:
            self._removed.discard(name)
            function = self._known[name].function
            if self._shown.get(name) != function:
                self._shown[name] = function
                functions.append(function)
        return tuple(functions)

    def remove(self, references: Sequence[Reference]) -> None:
        """Forbid calls to some tools. They stay in the prompt, so that it still hits."""
        self._removed.update(self.resolve(references))

    def remove_all(self) -> None:
        self._removed.update(self._shown)

    def resolve(self, references: Sequence[Reference]) -> list[str]:
        """Return the names of the known tools that are referred to."""
        namespaces = {entry.name for entry in references if entry.type == "namespace"}
        names = {entry.flat_name for entry in references}
        return [
            name
            for name, tool in self._known.items()
            if name in names or (tool.namespace and tool.namespace in namespaces)
        ]

    def constrain(self, conversation: Conversation, choice: ToolMode | ToolChoice) -> Conversation:
        """Return the conversation with the rules for its reply's calls, or raise RequestError."""
        strict = frozenset(name for name in self._shown if self._known[name].strict)
        conversation = replace(conversation, strict_tools=strict)
        allowed = frozenset(self._shown.keys() - self._removed)
        mode: ToolMode
        if isinstance(choice, str):
            mode = choice
        elif choice.type == "allowed_tools":
            mode = choice.mode or "auto"
            allowed &= self._allowed_names(choice.tools or ())
        else:
            required = self._required_name(choice, allowed)
            return replace(conversation, tool_choice="required", required_tool=required)
        if len(allowed) == len(self._shown):
            return replace(conversation, tool_choice=mode)
        if allowed:
            return replace(conversation, tool_choice=mode, allowed_tools=allowed)
        if mode == "required":
            raise RequestError(
                "tool_choice asks for a call, but allows no tool that the model can call",
                "tool_choice",
            )
        return replace(conversation, tool_choice="none")

    def is_built_in(self, name: str) -> bool:
        """Return whether the API defines this tool, and not the client."""
        tool = self._known.get(name)
        return tool is not None and tool.type not in NAMED_TYPES

    def empty_item(self, call_id: str, name: str) -> Json:
        """Return the item for a call to a function or a custom tool, before it has arguments."""
        tool = self._known.get(name)
        item = {"type": "function_call", "name": tool.name if tool else name, "call_id": call_id}
        if tool and tool.namespace:
            item["namespace"] = tool.namespace
        if tool and tool.type == "custom":
            return item | {"type": "custom_tool_call", CUSTOM_INPUT: ""}
        return item | {"arguments": ""}

    def output_item(self, call: ToolCall) -> Json:
        """Return the output item for one of the model's calls, without its id and status."""
        if self.is_built_in(call.name):
            arguments = json.loads(call.arguments)
            if call.name == TOOL_SEARCH:
                search = {"type": "tool_search_call", "execution": "client"}
                return search | {"call_id": call.id, "arguments": arguments}
            # If its own item cannot hold what the model wrote, it goes out as a function's call.
            if item := CLIENT_TOOLS[call.name].to_item(call.id, arguments):
                return item
        item = self.empty_item(call.id, call.name)
        if CUSTOM_INPUT in item:
            return item | {CUSTOM_INPUT: custom_input(call.arguments)}
        return item | {"arguments": call.arguments}

    def _remember(self, tool: Tool) -> None:
        self._known[tool.flat_name] = tool
        if len(self._known) > MAX_TOOLS:
            raise RequestError(f"a request may have at most {MAX_TOOLS} tools", "tools")

    def _allowed_names(self, references: Sequence[Reference]) -> frozenset[str]:
        for reference in references:
            name = reference.flat_name
            if reference.type in NAMED_TYPES and name not in self._known:
                raise _choice_error(name, "is not in tools")
        return frozenset(self.resolve(references))

    def _required_name(self, choice: Reference, allowed: frozenset[str]) -> str:
        name = choice.flat_name
        if name in allowed:
            return name
        if name in self._known:
            raise _choice_error(name, "is deferred or removed: load it in input first")
        if choice.type in NAMED_TYPES:
            raise _choice_error(name, "is not in tools")
        raise _choice_error(choice.type, "is not in tools, or is a hosted tool, which is not run")

    def _read(self, declarations: Sequence[Declaration], shows_deferred: bool) -> Iterator[Tool]:
        """Yield the tools that the client runs."""
        for declaration in declarations:
            members: Sequence[Member] = [declaration]
            namespace = None
            preface = None
            if declaration.type == "namespace":
                members = declaration.tools
                namespace = declaration.name
                preface = declaration.description
            for member in members:
                if member.hosted:
                    self._model.warn_of_skipped_tool(member.type)
                    continue
                if (member.defer_loading or declaration.defer_loading) and not shows_deferred:
                    yield define(member, namespace, preface=None, deferred=True)
                    continue
                yield define(member, namespace, preface, deferred=False)
                # The namespace's description is shown once, ahead of that of its first tool.
                preface = None


def _choice_error(name: str, problem: str) -> RequestError:
    return RequestError(f"tool_choice names {name[:256]!a}, which {problem}", "tool_choice")

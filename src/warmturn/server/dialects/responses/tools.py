"""Shows the model every kind of tool as a function, and turns its calls back."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic import Field

from warmturn.api.messages import MAX_TOOLS, ToolName, define_tool
from warmturn.api.options import Fields
from warmturn.api.results import ToolCall
from warmturn.errors import RequestError
from warmturn.server.dialects.base import Json, Site

# A custom tool takes one text.
INPUT = "input"
_TEXT = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}


class _Grammar(Fields):
    syntax: str = ""
    definition: str = ""


class _Member(Fields):
    type: str = Field(examples=["function", "custom", "namespace"])
    name: ToolName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    format: _Grammar = _Grammar()


class Declaration(_Member):
    tools: list[_Member] = Field([], max_length=MAX_TOOLS, fail_fast=True)  # of a namespace


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Toolbox:
    def __init__(self, site: Site, declared: Sequence[Declaration]) -> None:
        self.functions: list[Json] = []
        self._site = site
        self._items: dict[str, Json] = {}  # how a call begins, by the name that the model sees
        for tool in declared:
            if tool.type != "namespace":
                self._add(tool)
            for index, member in enumerate(tool.tools if tool.type == "namespace" else ()):
                self._add(member, tool.name, None if index else tool.description)

    def item(self, call: ToolCall) -> Json:
        """The output item for a call, less its id and status."""
        item = self._items.get(call.name, {"type": "function_call", "name": call.name})
        if item["type"] == "function_call":
            return {**item, "call_id": call.id, "arguments": call.arguments}
        text = json.loads(call.arguments).get(INPUT)
        return {**item, "call_id": call.id, INPUT: text if type(text) is str else call.arguments}

    def _add(self, tool: _Member, namespace: str | None = None, preface: str | None = None) -> None:
        if tool.type not in ("function", "custom"):
            self._site.skip_tool(tool.type)
            return
        if tool.name is None:
            raise RequestError(f"tools: a {tool.type} tool needs a name", "tools")
        name, custom, grammar = flat_name(namespace, tool.name), tool.type == "custom", tool.format
        item = {"type": "custom_tool_call" if custom else "function_call", "name": tool.name}
        item |= {"namespace": namespace} if namespace else {}
        if self._items.setdefault(name, item) != item:
            raise RequestError(f"tools: two tools would both be called {name!a}", "tools")
        rules = (
            grammar.definition and f"The input's {grammar.syntax} grammar:\n{grammar.definition}"
        )
        description = "\n\n".join(filter(None, (preface, tool.description, rules)))
        parameters = _TEXT if custom else tool.parameters
        self.functions.append(define_tool(name, description or tool.description, parameters))

"""Presents every kind of tool to the model as a function, and converts the model's calls back."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic import Field

from warmturn.api.messages import MAX_TOOLS, ToolName, define_tool
from warmturn.api.options import Fields
from warmturn.api.results import ToolCall
from warmturn.errors import RequestError
from warmturn.server.dialects.base import Json, ServedModel

# A custom tool takes one string. The model sees it as a function with this one parameter.
CUSTOM_INPUT = "input"
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string"}},
    "required": [CUSTOM_INPUT],
}


class _Grammar(Fields):
    """The grammar of a custom tool's input. It is shown to the model, and not enforced."""

    syntax: str = ""
    definition: str = ""


class _Member(Fields):
    """A tool, on its own or as a member of a namespace."""

    type: str = Field(examples=["function", "custom", "namespace"])
    name: ToolName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    format: _Grammar = _Grammar()


class Declaration(_Member):
    """An entry in a request's tools: one tool, or a namespace that has tools of its own."""

    tools: list[_Member] = Field([], max_length=MAX_TOOLS, fail_fast=True)


def flat_name(namespace: str | None, name: str) -> str:
    """Return the name by which the model knows a tool. Chat templates have no namespaces."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class ToolAdapter:
    """Owns one request's tools as plain functions, and the mapping back to the client's tools."""

    def __init__(self, model: ServedModel, declarations: Sequence[Declaration]) -> None:
        self.functions: list[Json] = []  # for the chat template
        self._model = model
        # The type, name and namespace of a call's output item, by the name that the model sees.
        self._item_heads: dict[str, Json] = {}
        for declaration in declarations:
            if declaration.type != "namespace":
                self._add(declaration)
                continue
            # The namespace's description is shown once, ahead of that of its first tool.
            preface = declaration.description
            for member in declaration.tools:
                self._add(member, declaration.name, preface)
                preface = None

    def output_item(self, call: ToolCall) -> Json:
        """Return the output item for one of the model's calls, without its id and status."""
        head = self._item_heads.get(call.name, {"type": "function_call", "name": call.name})
        if head["type"] == "function_call":
            return {**head, "call_id": call.id, "arguments": call.arguments}
        text = json.loads(call.arguments).get(CUSTOM_INPUT)
        if not isinstance(text, str):
            text = call.arguments  # the model ignored the parameter, so pass on all that it wrote
        return {**head, "call_id": call.id, CUSTOM_INPUT: text}

    def _add(self, tool: _Member, namespace: str | None = None, preface: str | None = None) -> None:
        if tool.type not in ("function", "custom"):
            self._model.warn_of_skipped_tool(tool.type)
            return
        if tool.name is None:
            raise RequestError(f"tools: a {tool.type} tool needs a name", "tools")
        name = flat_name(namespace, tool.name)
        is_custom = tool.type == "custom"
        head = {"type": "custom_tool_call" if is_custom else "function_call", "name": tool.name}
        if namespace:
            head["namespace"] = namespace
        if self._item_heads.setdefault(name, head) != head:
            raise RequestError(f"tools: two tools would both be called {name!a}", "tools")
        parameters = _CUSTOM_PARAMETERS if is_custom else tool.parameters
        self.functions.append(define_tool(name, _description(tool, preface), parameters))


def _description(tool: _Member, preface: str | None) -> str | None:
    """Return the description that the model sees: the preface, the tool's own, and its grammar."""
    paragraphs = [text for text in (preface, tool.description) if text]
    grammar = tool.format
    if grammar.definition:
        paragraphs.append(f"The input's {grammar.syntax} grammar:\n{grammar.definition}")
    if not paragraphs:
        return tool.description  # None and an empty string render differently
    return "\n\n".join(paragraphs)

"""Validates the tools that a request declares, and defines the function that stands for each."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from warmturn.api.options import Fields
from warmturn.api.tools import MAX_TOOLS, ToolName, define_custom_tool, define_tool
from warmturn.errors import RequestError
from warmturn.server.dialects.base import Json
from warmturn.server.dialects.responses.client_tools import CLIENT_TOOLS
from warmturn.server.dialects.responses.custom_tools import Grammar

TOOL_SEARCH = "tool_search"  # both the tool's type, and the name by which the model knows it
NAMED_TYPES = ("function", "custom")
# For a tool search that the client declares with no description or no parameters.
_SEARCH_DESCRIPTION = "Find more tools. Those that are found can then be called."
_SEARCH_PARAMETERS = {
    "type": "object",
    "properties": {"query": {"type": "string", "description": "What the tools should do."}},
    "required": ["query"],
}


class _Skill(Fields):
    name: str = ""
    description: str = ""
    path: str = ""


class _Environment(Fields):
    """Where a shell runs. Any type but `local` is a container of the API's provider."""

    type: str = "local"
    skills: list[_Skill] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)

    def describe_skills(self) -> str | None:
        if not self.skills:
            return None
        lines = [f"- {skill.name} ({skill.path}): {skill.description}" for skill in self.skills]
        return "\n".join(["To use one of these skills, read the SKILL.md in its folder:", *lines])


class Member(Fields):
    """A tool, on its own or as a member of a namespace."""

    type: str = Field(examples=["function", "custom", "namespace", "shell", "apply_patch"])
    name: ToolName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: bool = False
    allowed_callers: list[str] = Field(["direct"], max_length=16, fail_fast=True)
    format: Grammar = Grammar()
    environment: _Environment = _Environment()
    execution: str = "server"  # who runs a tool search

    @property
    def hosted(self) -> bool:
        """Whether the API's provider is expected to run it, or the program that calls it."""
        if "direct" not in self.allowed_callers:
            return True
        if self.type == TOOL_SEARCH:
            return self.execution != "client"
        if self.type in CLIENT_TOOLS:
            return self.environment.type != "local"
        return self.type not in NAMED_TYPES


class Declaration(Member):
    """An entry in a list of tools: one tool, or a namespace that has tools of its own."""

    tools: list[Member] = Field([], max_length=MAX_TOOLS, fail_fast=True)


Declarations = Annotated[list[Declaration], Field(max_length=MAX_TOOLS, fail_fast=True)]


class Reference(Fields):
    """Names a tool or a namespace. A tool that the API defines is named by its type alone."""

    type: str
    name: ToolName | None = None
    namespace: str | None = None

    @property
    def flat_name(self) -> str:
        """The name by which the model knows the tool. Empty for a namespace or a hosted tool."""
        if self.type in NAMED_TYPES:
            return flat_name(self.namespace, self.name or "")
        if self.type in CLIENT_TOOLS or self.type == TOOL_SEARCH:
            return self.type
        return ""


class ToolChoice(Reference):
    """The one tool that must be called or, if its type is `allowed_tools`, those that may be."""

    mode: Literal["auto", "required"] | None = None
    tools: list[Reference] | None = Field(None, max_length=MAX_TOOLS, fail_fast=True)


@dataclass(frozen=True)
class Tool:
    """One of the client's tools, with the function that the model sees for it."""

    type: str
    name: str  # within its namespace
    namespace: str | None
    function: Json  # for the chat template
    strict: bool
    deferred: bool

    @property
    def flat_name(self) -> str:
        return flat_name(self.namespace, self.name)

    @property
    def identity(self) -> tuple[str, str, str | None]:
        return self.type, self.name, self.namespace


def flat_name(namespace: str | None, name: str) -> str:
    """Return the name by which the model knows a tool. Chat templates have no namespaces."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def define(member: Member, namespace: str | None, preface: str | None, deferred: bool) -> Tool:
    name = member.name
    paragraphs = [preface, member.description]
    parameters = member.parameters
    strict = member.strict
    if member.type not in NAMED_TYPES:
        name = member.type
        namespace = None
    if name is None:
        raise RequestError(f"tools: a {member.type} tool needs a name", "tools")
    if member.type == "custom":
        paragraphs.append(member.format.describe())
        strict = member.format.regex is not None
    elif member.type == TOOL_SEARCH:
        paragraphs = [member.description or _SEARCH_DESCRIPTION]
        parameters = parameters or _SEARCH_PARAMETERS
    elif client_tool := CLIENT_TOOLS.get(member.type):
        paragraphs = [client_tool.description, member.environment.describe_skills()]
        parameters = client_tool.parameters
    # No description and an empty one render differently.
    description = "\n\n".join(filter(None, paragraphs)) or member.description
    if member.type == "custom":
        function = define_custom_tool(flat_name(namespace, name), description, member.format.regex)
    else:
        function = define_tool(flat_name(namespace, name), description, parameters)
    return Tool(member.type, name, namespace, function, strict, deferred)

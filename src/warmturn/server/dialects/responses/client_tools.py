"""The tools that the API defines and the client runs: `shell`, `local_shell` and `apply_patch`.

A request declares one by its type alone, because OpenAI's models know them from training. Other
models are shown a function. A call to it goes out as an item of the tool's own type.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from warmturn.server.dialects.base import Json

# An item's fields have no order, and clients add nulls to them. So unless the model gave its
# arguments in the schema's order, the call's id ends with their positions in the schema. The call
# can then be shown again exactly as it was written, and the next turn hits.
_ORDER_MARK = "-order"
_ORDER = re.compile(_ORDER_MARK + r"([0-9]{1,9})\Z")


class _Arguments(BaseModel):
    """Checks what the model wrote. An argument such as `cwd` cannot be dropped without harm."""

    model_config = ConfigDict(extra="forbid", strict=True)


class _ShellArguments(_Arguments):
    commands: list[str]
    timeout_ms: int | None = None
    max_output_length: int | None = None


class _LocalShellArguments(_Arguments):
    command: list[str]
    working_directory: str | None = None
    env: dict[str, str] | None = None
    timeout_ms: int | None = None
    user: str | None = None


class _PatchArguments(_Arguments):
    operation: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str | None = None

    @model_validator(mode="after")
    def _check_diff(self) -> Self:
        if self.diff is None and self.operation != "delete_file":
            raise ValueError("needs a diff")
        return self


@dataclass(frozen=True)
class ClientTool:
    """One such tool: the function that the model sees, and how its calls map to items."""

    name: str  # also the tool's type in a request
    description: str
    properties: Json  # the schema of each parameter
    checker: type[_Arguments]
    item_field: str  # the field of a call's item that holds the arguments
    defaults: Json = field(default_factory=dict)  # what that field must have besides
    renamed: Mapping[str, str] = field(default_factory=dict)  # the API's name for a parameter

    @property
    def item_type(self) -> str:
        return f"{self.name}_call"

    @property
    def parameters(self) -> Json:
        fields = self.checker.model_fields
        required = [name for name in self.properties if fields[name].is_required()]
        return {
            "type": "object",
            "properties": self.properties,
            "required": required,
            "additionalProperties": False,
        }

    def to_item(self, call_id: str, arguments: Json) -> Json | None:
        """Return the item for the model's call, or None if the item cannot hold its arguments."""
        try:
            self.checker.model_validate(arguments)
        except ValidationError:
            return None
        payload = dict(self.defaults)
        for name, value in arguments.items():
            if value is not None:
                payload[self.renamed.get(name, name)] = value
        if list(self.to_arguments(call_id, payload)) != list(arguments):
            names = list(self.properties)
            call_id += _ORDER_MARK + "".join(str(names.index(name)) for name in arguments)
        return {"type": self.item_type, "call_id": call_id, self.item_field: payload}

    def to_arguments(self, call_id: str, payload: Mapping[str, Any]) -> Json:
        """Return the arguments that the model wrote for an item whose `item_field` is `payload`."""
        values = {name: payload.get(self.renamed.get(name, name)) for name in self.properties}
        arguments = {}
        if order := _ORDER.search(call_id):
            name_by_digit = {str(position): name for position, name in enumerate(values)}
            written = [name_by_digit[digit] for digit in order[1] if digit in name_by_digit]
            arguments = {name: values[name] for name in written}
        for name, value in values.items():
            if value is not None and value != self.defaults.get(name):
                arguments[name] = value
        return arguments


def _parameter(json_type: str, description: str, **keywords: Any) -> Json:
    return {"type": json_type, "description": description, **keywords}


_STRING = {"type": "string"}
_TIMEOUT = _parameter("integer", "The time limit, in milliseconds.")

_SHELL = ClientTool(
    name="shell",
    description="Run shell commands on the user's machine, and get their output and exit codes.",
    properties={
        "commands": _parameter("array", "Whole command lines, to run in order.", items=_STRING),
        "timeout_ms": _TIMEOUT,
        "max_output_length": _parameter("integer", "The most characters of output to return."),
    },
    checker=_ShellArguments,
    item_field="action",
)
_LOCAL_SHELL = ClientTool(
    name="local_shell",
    description="Run one program on the user's machine, and get its output.",
    properties={
        "command": _parameter(
            "array",
            'The program and its arguments. For a shell\'s syntax, use ["bash", "-lc", "..."].',
            items=_STRING,
        ),
        "working_directory": _parameter("string", "The folder to run it in."),
        "env": _parameter("object", "Environment variables to set.", additionalProperties=_STRING),
        "timeout_ms": _TIMEOUT,
        "user": _parameter("string", "The user to run it as."),
    },
    checker=_LocalShellArguments,
    item_field="action",
    defaults={"type": "exec", "env": {}},
)
_APPLY_PATCH = ClientTool(
    name="apply_patch",
    description="Create, change or delete one file.",
    properties={
        "operation": _parameter(
            "string", "What to do.", enum=["create_file", "update_file", "delete_file"]
        ),
        "path": _parameter("string", "The file's path."),
        "diff": _parameter(
            "string",
            "For create_file: every line of the file, each after a +. For update_file: hunks that "
            "each begin with a line @@, with no line numbers and no file headers. In a hunk, put - "
            "before a line to remove, + before a line to add, and a space before each of about "
            "three unchanged lines on either side. Leave this out for delete_file.",
        ),
    },
    checker=_PatchArguments,
    item_field="operation",
    # Some chat templates take a parameter that is named `type` for the schema's own keyword.
    renamed={"operation": "type"},
)

CLIENT_TOOLS = {tool.name: tool for tool in (_SHELL, _LOCAL_SHELL, _APPLY_PATCH)}

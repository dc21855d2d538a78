"""Tools and their calls in the form that chat templates take, which has only functions."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from warmturn.api.surrogates import mend, parse_json
from warmturn.chat.conversation import SHOWN_PARAMETERS

MAX_TOOLS = 2048

ToolName = Annotated[str, Field(min_length=1, max_length=256), BeforeValidator(mend)]
ToolMode = Literal["auto", "none", "required"]
# What an earlier call may have as its arguments. Only an object is right, but models write others.
Arguments = str | dict[str, Any] | list[Any]

# OpenAI's custom tools take one string. The model sees each as a function with this one parameter.
CUSTOM_INPUT = "input"


def define_tool(name: str, description: str | None, parameters: Any) -> dict[str, Any]:
    """Return a tool's definition in the form that chat templates take.

    Templates print it as JSON, so the order of the keys is part of the prompt.
    """
    function: dict[str, Any] = {"name": name}
    if description is not None:
        function["description"] = description
    if parameters is not None:
        function["parameters"] = parameters
    return {"type": "function", "function": function}


def read_arguments(arguments: Any) -> Any:
    """Return an earlier tool call's arguments as an object if they are one, or else as text.

    The model may have written broken JSON. That stays a string, which the template may accept.
    """
    if isinstance(arguments, list):
        return json.dumps(arguments, ensure_ascii=False, default=str)
    if not isinstance(arguments, str):
        return arguments
    try:
        parsed = parse_json(arguments.strip() or "{}").as_sent
    except ValueError:
        return arguments
    return parsed if isinstance(parsed, dict) else arguments


def define_custom_tool(name: str, description: str | None, regex: str | None) -> dict[str, Any]:
    """Like `define_tool`, for a custom tool. If there is a `regex`, the whole input must match it.

    The regex stays out of the schema that is shown, since the description has it.
    """
    shown = _input_schema({"type": "string"})
    if regex is None:
        return define_tool(name, description, shown)
    unanchored = re.sub(r"\A\^|(?<!\\)\$\Z", "", regex)
    enforced = _input_schema({"type": "string", "pattern": f"^(?:{unanchored})$"})
    enforced["additionalProperties"] = False
    return {**define_tool(name, description, enforced), SHOWN_PARAMETERS: shown}


def describe_grammar(syntax: str, definition: str) -> str:
    """Return the paragraph of a custom tool's description that shows its input's grammar."""
    return f"The input's {syntax} grammar:\n{definition}"


def _input_schema(text: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}


def custom_input(arguments: str) -> str:
    """Return the input of the model's call to a custom tool, given the call's arguments."""
    text = json.loads(arguments).get(CUSTOM_INPUT)
    # If the model ignored the parameter, the client gets all that it wrote.
    return text if isinstance(text, str) else arguments

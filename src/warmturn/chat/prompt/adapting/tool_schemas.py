"""Simplifies a tool that the template fails on, or of which it leaves parameters out.

A template that writes schemas in a notation of its own expects a regular one: a type and a
description for every value, `items` for every array, and so on. What has no place in that is shown
as JSON in a description. Only the prompt changes: a call is still read against the real schema.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

from xxhash import xxh3_128_digest

from warmturn.chat import probes
from warmturn.chat.conversation import SHOWN_PARAMETERS
from warmturn.chat.pacing import Pacer
from warmturn.chat.prompt.adapting import notes
from warmturn.chat.prompt.fields import Fields
from warmturn.chat.prompt.guard import StoppedError
from warmturn.chat.prompt.renderer import Renderer
from warmturn.chat.prompt.runs import Watch

_TYPES = ("string", "number", "integer", "boolean", "array", "object")
_MAX_DEPTH = 8  # of a regular schema. Anything deeper is shown as JSON
_MAX_REMEMBERED = 8192  # tools
_WORD = re.compile(r"\w+", re.ASCII)
# Only a template that prints schemas as they are shows all of this one.
_IRREGULAR_SCHEMA = {
    "properties": {
        "a": True,
        "b": {"type": ["array", "null"], "items": [{"$ref": "#/$defs/c"}], "description": None},
    },
    "required": ["missing"],
    "$defs": {"c": {"anyOf": [{"enum": [1, None]}, False]}},
}


class ToolAdapter:
    """Owns what probes showed of one template's tools, and the form chosen for each recent tool."""

    def __init__(self, renderer: Renderer, sort: bool) -> None:
        self._renderer = renderer
        self._sort = sort
        self._accepts_bare_tools = bool(self._probe({"name": "f"}))
        irregular = self._probe({"name": "f", "description": "", "parameters": _IRREGULAR_SCHEMA})
        self._prints_schemas = _without_space(_json(_IRREGULAR_SCHEMA)) in _without_space(irregular)
        self._chosen_forms: dict[bytes, int] = {}  # an index in `_FORMS`, by the tool's digest

    def as_listed(self, tools: Sequence[Fields]) -> Sequence[Fields]:
        """Return the tools in the order in which they are shown, with the schemas to show."""
        tools = [_with_shown_parameters(tool) for tool in tools]
        if not self._sort:
            return tools
        return sorted(tools, key=lambda tool: (tool["function"]["name"], _json(tool)))

    def adapt(
        self, tools: Sequence[Fields], noted: set[str], new_watch: Callable[[], Watch], pacer: Pacer
    ) -> tuple[Fields, ...]:
        """Return the tools as the template is to get them. This may raise StoppedError."""
        tools = self.as_listed(tools)
        if not self._accepts_bare_tools:
            tools = [_with_all_fields(tool) for tool in tools]
        if tools and not self._renderer.prompt_with_tools:
            noted.add(notes.TOOLS_NOT_SHOWN)
            return tuple(tools)
        if self._prints_schemas:
            return tuple(tools)
        shown = []
        for tool in tools:
            pacer.pause()
            digest = xxh3_128_digest(_json(tool).encode())
            form = self._chosen_forms.get(digest)
            if form is None:
                form = self._choose_form(tool, new_watch)
                if len(self._chosen_forms) >= _MAX_REMEMBERED:
                    self._chosen_forms.clear()
                self._chosen_forms[digest] = form
            if form:
                noted.add(notes.SCHEMA_SIMPLIFIED)
            shown.append(_FORMS[form](tool))
        return tuple(shown)

    def _choose_form(self, tool: Fields, new_watch: Callable[[], Watch]) -> int:
        """Return the first form that is shown in full, or else the first that is accepted.

        The client's own form needs to show only its parameters. How much of their insides to show
        is the template's choice, and the model was trained on that.
        """
        schema = tool["function"].get("parameters")
        messages = self._renderer.fields([probes.USER])
        accepted = []
        for index, form in enumerate(_FORMS):
            try:
                text = self._renderer.render(messages, [form(tool)], {}, new_watch())
            except StoppedError:
                raise
            except Exception:  # a template is a program, and can fail in any way
                continue
            names = " ".join(_property_names(schema) if index else _parameter_names(schema))
            if set(_WORD.findall(names)) <= set(_WORD.findall(text)):
                return index
            accepted.append(index)
        return min(accepted, default=0)

    def _probe(self, function: Fields) -> str:
        return self._renderer.probe([probes.USER], [{"type": "function", "function": function}])


def _parameter_names(schema: Any) -> Iterator[str]:
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return map(str, properties if isinstance(properties, dict) else ())


def _property_names(schema: Any) -> Iterator[str]:
    """Yield the names of the properties anywhere in a schema."""
    waiting = [schema]
    while waiting:
        value = waiting.pop()
        if isinstance(value, list | tuple):
            waiting += value
        elif isinstance(value, dict):
            properties = value.get("properties")
            if isinstance(properties, dict):
                yield from map(str, properties)
                waiting += properties.values()
            waiting += [item for key, item in value.items() if key != "properties"]


def _with_shown_parameters(tool: Fields) -> Fields:
    if SHOWN_PARAMETERS not in tool:
        return tool
    function = {**tool["function"], "parameters": tool[SHOWN_PARAMETERS]}
    return {"type": tool["type"], "function": function}


def _with_all_fields(tool: Fields) -> Fields:
    """Return the tool with an empty description and no parameters where it lacks those fields."""
    function = dict(tool["function"])
    function.setdefault("description", "")
    function.setdefault("parameters", {"type": "object", "properties": {}})
    return {**tool, "function": function}


def _simplified(tool: Fields, depth: int) -> Fields:
    """Return the tool with a regular schema that is at most `depth` levels deep."""
    function = tool["function"]
    schema = {**(function.get("parameters") or {}), "type": "object"}
    parameters = _regular(schema, depth)
    # Templates do not show the description of the parameters as a whole.
    descriptions = (function.get("description"), parameters.pop("description"))
    description = " ".join(filter(None, descriptions))
    return {**tool, "function": {**function, "description": description, "parameters": parameters}}


def _regular(schema: Any, depth: int) -> dict[str, Any]:
    """Return a regular schema. Its description has, as JSON, what it cannot otherwise say."""
    rest = dict(schema) if isinstance(schema, Mapping) else {}
    json_type = _main_type(rest)
    if rest.get("type") == json_type:
        del rest["type"]
    description = rest.pop("description", None)
    regular: dict[str, Any] = {"type": json_type, "description": ""}
    options = rest.get("enum")
    if options and isinstance(options, list) and all(isinstance(each, str) for each in options):
        regular["enum"] = rest.pop("enum")
    if json_type == "array":
        has_items = depth > 0 and isinstance(rest.get("items"), Mapping)
        regular["items"] = _regular(rest.pop("items") if has_items else {}, depth - 1)
    elif json_type == "object":
        regular["properties"] = {}
        regular["required"] = []
        if depth > 0 and isinstance(rest.get("properties"), Mapping):
            for name, value in rest.pop("properties").items():
                regular["properties"][name] = _regular(value, depth - 1)
            required = rest.pop("required", None)
            names = (
                {each for each in required if isinstance(each, str)} if _is_list(required) else ()
            )
            regular["required"] = [name for name in regular["properties"] if name in names]
    sentences = [str(description)] if description else []
    if rest:
        sentences.append(f"JSON Schema: {_json(rest)}")
    regular["description"] = " ".join(sentences)
    return regular


def _main_type(schema: Mapping[str, Any]) -> str:
    """Return the one type that describes a schema best."""
    declared = schema.get("type")
    candidates: list[Any] = list(declared) if _is_list(declared) else [declared]
    for keyword in ("anyOf", "oneOf", "allOf"):
        if _is_list(schema.get(keyword)):
            candidates += [each.get("type") for each in schema[keyword] if isinstance(each, dict)]
    if "properties" in schema or "$ref" in schema:
        candidates.append("object")
    if "items" in schema:
        candidates.append("array")
    return next((each for each in candidates if each in _TYPES), "string")


def _is_list(value: Any) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, list | tuple)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _without_space(text: str) -> str:
    return "".join(text.split())


# The forms of a tool, from the one that the client sent to the simplest.
_FORMS: tuple[Callable[[Fields], Fields], ...] = (
    lambda tool: tool,
    lambda tool: _simplified(tool, _MAX_DEPTH),
    lambda tool: _simplified(tool, 1),
    lambda tool: _simplified(tool, 0),
)

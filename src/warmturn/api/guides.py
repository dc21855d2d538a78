"""The fields with which clients of vLLM and llama.cpp constrain a reply's text."""

from typing import Annotated, Any

from pydantic import Field
from pydantic_core import from_json

from warmturn.api.options import Fields
from warmturn.chat.conversation import Guide
from warmturn.errors import RequestError

MAX_CHOICES = 4096

_Schema = dict[str, Any] | str  # vLLM also takes a schema as JSON text
_Choices = Annotated[list[str], Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True)]


class _StructuredOutputs(Fields):
    definition: _Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    choice: _Choices | None = None
    regex: str | None = None
    grammar: str | None = None
    structural_tag: Any = None
    whitespace_pattern: str | None = None
    disable_additional_properties: bool = False


class Guides(Fields):
    """A request may have one of these fields at most."""

    structured_outputs: _StructuredOutputs | None = None
    # vLLM's older spellings.
    guided_json: _Schema | None = None
    guided_choice: _Choices | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    # llama.cpp's spellings. Its clients send an empty grammar to mean none.
    json_schema: _Schema | None = None
    grammar: str = ""

    def form(self) -> dict[str, Any] | Guide | None:
        """Return the JSON schema or the guide that the text must follow, or None if it is free."""
        nested = self.structured_outputs or _StructuredOutputs()
        for name in ("structural_tag", "whitespace_pattern", "disable_additional_properties"):
            if getattr(nested, name):
                param = f"structured_outputs.{name}"
                raise RequestError(f"{param} is not supported: leave it out", param)
        any_object = {"type": "object"} if nested.json_object else None
        fields: list[tuple[str, Any, Any]] = [
            ("structured_outputs.json", "json", nested.definition),
            ("structured_outputs.json_object", "json", any_object),
            ("structured_outputs.choice", "choice", nested.choice),
            ("structured_outputs.regex", "regex", nested.regex),
            ("structured_outputs.grammar", "grammar", nested.grammar),
            ("guided_json", "json", self.guided_json),
            ("guided_choice", "choice", self.guided_choice),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_grammar", "grammar", self.guided_grammar),
            ("json_schema", "json", self.json_schema),
            ("grammar", "grammar", self.grammar or None),
        ]
        given = [(param, kind, value) for param, kind, value in fields if value is not None]
        if not given:
            return None
        param, kind, value = given[0]
        if len(given) > 1:
            other = given[1][0]
            raise RequestError(f"{param} and {other} both constrain the reply: give one", other)
        if kind == "json":
            return _read_schema(value, param)
        return Guide(kind, tuple(value) if kind == "choice" else value, param)


def _read_schema(schema: _Schema, param: str) -> dict[str, Any]:
    if isinstance(schema, dict):
        return schema
    try:
        parsed = from_json(schema)
    except (TypeError, ValueError) as error:
        raise RequestError(f"{param} is not valid JSON: {error}", param) from None
    if not isinstance(parsed, dict):
        raise RequestError(f"{param} must be a JSON schema, which is an object", param)
    return parsed

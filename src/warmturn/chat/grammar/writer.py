"""Writes what a reply must be as a grammar, in llguidance's dialect of Lark.

Its lexer is greedy and never backs up, so no literal may begin another that can stand in its place.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.chat.reply.formats import Format
from warmturn.chat.reply.parsing import Expected
from warmturn.chat.tools import calls
from warmturn.chat.tools.schemas import branches, moved, types
from warmturn.errors import RequestError

Schema = Mapping[str, Any]

_MAX_LENGTH = 16_000_000  # characters: a definition is repeated for each parameter that uses it
_MAX_WORK = 500_000  # keywords and choices that are looked at, as often as they are referred to
_UNSATISFIABLE = "a tool's schema has a part that no value can fit"
_ANY = "/(?s:.*)/"
_NEWLINES = r"/\n{1,2}/?"
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}
# Parameters that are written one by one, and strings without quotes, cannot follow these.
_COMBINING = {"allOf", "anyOf", "oneOf", "not", "if", "$dynamicRef"}
_WHOLE_OBJECT = {
    *("const", "enum", "minProperties", "maxProperties", "patternProperties", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}


def write_grammar(
    form: Format,
    prompt: str,
    expected: Expected,
    schema: Schema | None,
    pacer: Pacer = UNPACED,
) -> str:
    """Free reasoning, then either calls to the expected tools or JSON that fits `schema`."""
    return _Writer(form, expected, schema, pacer).write(prompt)


class _Writer:
    def __init__(
        self, form: Format, expected: Expected, schema: Schema | None, pacer: Pacer
    ) -> None:
        self._pacer = pacer
        self._form, self._one_call, self._schema = form, expected.one_call, schema
        self._tools = {name: _parameters(name, each) for name, each in expected.tools.items()}
        # Beside a schema, calls are a way out that nobody asked to have enforced.
        self._lenient = schema is not None
        self._names: dict[tuple[str, str], str] = {}  # by options and body, so equals are shared
        self._length = 0
        self._work = 0
        self._moved_roots: dict[int, Schema] = {}  # by the identity of a tool's parameters

    def write(self, prompt: str) -> str:
        form = self._form
        if form.notation is calls.HARMONY:
            start = self._harmony()
        else:
            start = f"({self._answer()})"
            after_thought = f"{self._until(form.think[1])} {_NEWLINES}"
            if form.is_thinking(prompt):
                start = f"{after_thought} {start}"
            elif form.may_think(prompt):
                start = f"({_text(form.think[0])} {after_thought})? {start}"
        lines = [f"{name}{options}: {body}" for (options, body), name in self._names.items()]
        return "\n".join([f"start: {start}", *lines])

    def _harmony(self) -> str:
        options = []
        if self._schema is not None:
            options.append(f'"<|channel|>final<|message|>" {self._json(self._schema)}')
        for name, parameters in self._tools.items():
            # The template's order, and the one that the format's guide gives.
            first = _text(f" to=functions.{name}<|channel|>commentary json<|message|>")
            second = _text(
                f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
            )
            options.append(f"({first} | {second}) {self._json(parameters, self._lenient)}")
        thought = f'"<|channel|>analysis<|message|>" {self._until("<|end|>")} "<|start|>assistant"'
        return f"({thought})? ({' | '.join(options)})"

    def _answer(self) -> str:
        if self._tools and self._form.notation is calls.BARE_JSON:
            return self._bare_json()
        options = [] if self._schema is None else [self._json(self._schema)]
        return " | ".join([*options, self._calls()] if self._tools else options)

    def _bare_json(self) -> str:
        """One schema for all, since a call and an answer begin alike."""
        definitions: dict[str, Any] = {}

        def include(schema: Schema) -> Schema:
            key = f"s{len(definitions)}"
            definitions[key] = _moved(schema, key)
            return {"$ref": f"#/$defs/{key}"}

        options = [] if self._schema is None else [include(self._schema)]
        for name, parameters in self._tools.items():
            fields = {"name": {"const": name}, "parameters": include(parameters)}
            options.append({**_NO_PARAMETERS, "properties": fields, "required": [*fields]})
        return self._json({"anyOf": options, "$defs": definitions})

    def _calls(self) -> str:
        notation = self._form.notation
        writers = {
            calls.JSON: self._json_call,
            calls.XML: self._xml_call,
            calls.PYTHONIC: self._pythonic_call,
        }
        if notation is None or notation not in writers:
            raise RequestError("calls cannot be enforced in this model's notation", "tool_choice")
        call = self._rule(" | ".join(writers[notation](*tool) for tool in self._tools.items()))
        opening, closing = _text(notation.opening), _text(notation.closing)
        if notation is calls.PYTHONIC:
            more = "" if self._one_call else f'(", " {call})*'
            return f'{opening} "[" {call} {more} "]" {closing}'
        block = self._rule(rf'{opening} "\n" {call} "\n" {closing}')
        # Nemotron ends its last call with a line break.
        return block if self._one_call else rf'{block} ("\n" {block})* "\n"?'

    def _json_call(self, name: str, parameters: Schema) -> str:
        head = _text(f'{{"name": {_text(name)}, "arguments": ')
        return f'{head} {self._json(parameters, self._lenient)} "}}"'

    def _xml_call(self, name: str, parameters: Schema) -> str:
        parts = [_text(f"<function={name}>\n")]
        for key, schema, required in self._fields(name, parameters):
            head = _text(f"<parameter={key}>\n")
            parts.append(f"({head} {self._xml_value(schema, parameters)}){'' if required else '?'}")
        return " ".join([*parts, '"</function>"'])

    def _xml_value(self, schema: Any, root: Schema) -> str:
        end = _text("\n</parameter>\n")
        shapes = self._branches(schema, root)
        if all(types(shape) and "string" not in types(shape) for shape in shapes):
            return f"{self._value(schema, root)} {end}"
        options = []
        for shape in shapes:
            kinds = types(shape) or {"string"}
            if _may_be_string(shape):
                options.append(self._xml_string(shape))
            declared = shape.get("type", sorted(kinds))
            listed = declared if isinstance(declared, list) else [declared]
            if others := [kind for kind in listed if kind != "string"]:
                options.append(f"{self._value({**shape, 'type': others}, root)} {end}")
        if not options:
            raise RequestError(_UNSATISFIABLE, "tools")
        return self._rule(" | ".join(options))

    def _xml_string(self, shape: Schema) -> str:
        self._refuse(shape.keys() & _COMBINING, "a string parameter")
        parts = [f"({' | '.join(map(_text, choices))})" for choices in _choices(shape)]
        parts = parts or [_without_tag("/parameter>")]
        if shape.keys() & {"minLength", "maxLength"}:
            least, most = shape.get("minLength", 0), shape.get("maxLength")
            if not all(type(n) is int and n >= 0 for n in (least, most or 0)):
                raise RequestError("minLength and maxLength must be whole numbers", "tools")
            parts.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
        if "pattern" in shape:
            parts.append(_search(str(shape["pattern"])))
        return self._rule(rf'({" & ".join(parts)}) "\n</parameter>\n"', kind="TEXT")

    def _pythonic_call(self, name: str, parameters: Schema) -> str:
        # Built from the end: what may follow when no argument came before, and when one did.
        first = later = '")"'
        for key, schema, required in reversed(self._fields(name, parameters)):
            value = self._value(schema, parameters)
            if isinstance(schema, Mapping) and _is_any_string(schema):
                value = rf"({value} | /'([^'\\\n]|\\['\\nrt])*'/)"
            rest = self._rule(f"{_text(key + '=')} {value} {later}")
            first = self._rule(rest if required else f"{rest} | {first}")
            later = self._rule(f'", " {rest}' + ("" if required else f" | {later}"))
        return f"{_text(name + '(')} {first}"

    def _fields(self, name: str, parameters: Schema) -> list[tuple[str, Any, bool]]:
        """Each parameter's name and schema, and whether it is required."""
        shape, *others = self._branches(parameters, parameters)
        keywords = (parameters if others else shape).keys()
        self._refuse(keywords & (_COMBINING | _WHOLE_OBJECT | {"$ref"}), f"the top of {name}")
        properties, required = shape.get("properties", {}), shape.get("required", [])
        listed = isinstance(required, list) and all(isinstance(key, str) for key in required)
        if not (listed and isinstance(properties, Mapping)):
            raise RequestError(f"the properties or required of {name} are malformed", "tools")
        needed = dict.fromkeys(required, shape.get("additionalProperties", True))
        schemas = {**properties, **{k: v for k, v in needed.items() if k not in properties}}
        return [(k, v, k in needed) for k, v in schemas.items() if v is not False or k in needed]

    def _branches(self, schema: Any, root: Schema) -> list[Schema]:
        shapes = branches(schema, root, self._spend)
        if not shapes:
            raise RequestError(_UNSATISFIABLE, "tools")
        for shape in shapes:
            lists = (shape.get("enum"), shape.get("type"), shape.get("required"))
            self._spend(1 + sum(len(each) for each in lists if isinstance(each, list)))
        return shapes

    def _spend(self, work: int) -> None:
        self._pacer.pause()
        self._work += work
        if self._work > _MAX_WORK:
            raise RequestError(f"the schemas expand to over {_MAX_WORK} values", "tools")

    def _refuse(self, keywords: set[str], where: str) -> None:
        if keywords and not self._lenient:
            raise RequestError(
                f"{min(keywords)} at {where} cannot be enforced in this model's notation", "tools"
            )

    def _value(self, schema: Any, root: Schema) -> str:
        """One parameter as JSON. Templates also spell its constants as Python does."""
        words = []
        for shape in self._branches(schema, root):
            if not shape.keys() & {"const", "enum", *_COMBINING}:
                words += ['"True"', '"False"'] * ("boolean" in types(shape))
                words += ['"None"'] * ("null" in types(shape))
        if isinstance(schema, Mapping) and '"$ref"' in json.dumps(schema):
            if id(root) not in self._moved_roots:
                self._moved_roots[id(root)] = _moved(root, "root")
            schema = {**_moved(schema, "root"), "$defs": {"root": self._moved_roots[id(root)]}}
        return f"({' | '.join([self._json(schema, self._lenient), *words])})"

    def _json(self, schema: Any, lenient: bool = False) -> str:
        # Spaced as templates space it. With free white space, a model can go on for ever.
        options = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
        options |= {"lenient": lenient, "coerce_one_of": lenient}
        whole = schema if isinstance(schema, Mapping) else {"allOf": [schema]}
        return self._rule(f"%json {json.dumps({**whole, 'x-guidance': options})}")

    def _until(self, marker: str) -> str:
        return self._rule(f"{_ANY} {_text(marker)}", "[lazy]")

    def _rule(self, body: str, options: str = "", kind: str = "rule") -> str:
        """Name a body. A `kind` in capitals makes it one token of the lexer."""
        self._pacer.pause()
        name = self._names.setdefault((options, body), f"{kind}_{len(self._names)}")
        self._length += len(body)
        if self._length > _MAX_LENGTH:
            raise RequestError(f"the schemas expand to over {_MAX_LENGTH} characters", "tools")
        return name


def _parameters(name: str, schema: object) -> Schema:
    if not schema:
        return _NO_PARAMETERS
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        raise RequestError(f"the parameters of {name} must be the schema of an object", "tools")
    return {**schema, "type": "object"}


def _choices(shape: Schema) -> list[list[str]]:
    """The strings that `const` allows, and those that `enum` does, if the schema has them."""
    lists = [[shape["const"]] if "const" in shape else None, shape.get("enum")]
    return [[s for s in each if isinstance(s, str)] for each in lists if isinstance(each, list)]


def _may_be_string(shape: Schema) -> bool:
    declared = shape.get("type", "string")
    listed = declared if isinstance(declared, list) else [declared]
    return "string" in listed and all(_choices(shape))


def _is_any_string(schema: Schema) -> bool:
    notes = {"type", "title", "description", "default", "examples"}
    return schema.get("type") == "string" and schema.keys() <= notes


def _moved(schema: Schema, key: str) -> Schema:
    """`schema`, with its references right for a place under another's definitions."""
    unnamed = {name: value for name, value in schema.items() if name != "$id"}
    return dict(moved(unnamed, f"#/$defs/{key}"))


def _text(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False)


def _without_tag(tag: str) -> str:
    """A terminal for texts without "<" and `tag`. A negation is too costly beside a length."""
    rest = f"([^<{tag[-1]}][^<]*)?"
    for letter in reversed(tag[:-1]):
        rest = f"([^<{letter}][^<]*|{letter}{rest})?"
    return "/" + f"[^<]*(<{rest})*".replace("/", r"\/") + "/"


def _search(pattern: str) -> str:
    """A terminal for texts in which `pattern` is found."""
    head = "" if pattern.startswith("^") else "(?s:.*)"
    anchored = pattern.endswith("$") and not pattern.endswith(r"\$")
    body = pattern.removeprefix("^").removesuffix("$" * anchored)
    escapes = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]"}
    body = re.sub(r"\\.|[/\n]", lambda match: escapes.get(match[0], match[0]), body)
    return f"/{head}(?:{body}){'' if anchored else '(?s:.*)'}/"

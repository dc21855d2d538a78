"""The rewriter from JSON schemas to grammars. An input is a list of choices that build a schema.

A schema must be written or refused with a RequestError. Some grammars are also compiled and walked
at random, and the reply must then fit the schema as jsonschema reads it.
"""

import json
import math
import random
import zlib
from functools import cache
from time import process_time
from types import SimpleNamespace

import tokenizers
from jsonschema import Draft202012Validator
from referencing import Registry
from referencing.exceptions import Unresolvable
from reply_formats import GEMMA, GLM, HARMONY, JSON, LLAMA, PYTHONIC, XML, format_of

from warmturn.chat.grammar.masks import Compiler
from warmturn.chat.grammar.writer import Demands, write_grammar
from warmturn.chat.reply.formats import Beginning, ReplyFormat
from warmturn.chat.reply.harmony import HarmonyParser
from warmturn.chat.reply.markers import MarkerParser
from warmturn.chat.tools.calls import Call, ReplyRules
from warmturn.chat.tools.json_types import member_schema, parameter_names, types_of
from warmturn.chat.tools.notation import Tags
from warmturn.chat.tools.schemas import check_size
from warmturn.errors import RequestError

MAX_BYTES = 200
END = 256  # the other tokens are the bytes
WALK_ONE_IN = 4  # compiling takes far longer than writing
NOTATIONS = [None, JSON, XML, PYTHONIC, LLAMA, HARMONY, GEMMA, GLM]
BEGINNING = Beginning("</think>")
NAMES = ["a", "b", "const", "$ref", "properties", "a-b"]
TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
REFERENCES = ["#", "#/$defs/a", "#/$defs/b", "#/properties/a", "#/$defs/a/anyOf/0", "#a", ""]
PATTERNS = ["^a+$", "b", r"^\d$", "^a|b$", "^a/b", r"a\$", r"a\\$", "(", "^$", "^(a|b)c?$", "/"]
VALUES = ["a", "", "1", "null", 'a"b', "é", 0, 1, 2, -1.5, True, False, None, [], {}, {"$ref": "#"}]
JUNK = [*VALUES, "\ud800", "\\", "\n", 10**400, float("nan"), [[]], [{}], ["a", 1], {"a": None}]
# What a walk tries to write next, for as long as the grammar lets it.
PIECES = [b'"', b"}", b"]", b")", b", ", b"'", b"a", b"b", b"1", b"\n</parameter>\n", b"</"]
META_VALIDATOR = Draft202012Validator(Draft202012Validator.META_SCHEMA)


class Choices:
    """Builds a schema. Each choice on the way uses up one byte of the input."""

    def __init__(self, data):
        self._bytes = iter(data)

    def one(self, options):
        return options[next(self._bytes, 0) % len(options)]

    def some(self, make):
        return [make() for _ in range(self.one([1, 2, 3]))]

    def named(self, depth):
        return dict(self.some(lambda: (self.one(NAMES), self.schema(depth))))

    def schema(self, depth):
        count = self.one([0, 1, 1, 1, 2, 2, 2, 3, 4, None]) if depth else 0
        if count is None:
            return self.one([True, False, *JUNK])
        return dict(self.keyword(depth - 1) for _ in range(count))

    def keyword(self, depth):
        makers = {
            "type": lambda: self.one(TYPES) if self.one([1, 1, 0]) else self.some(self._type),
            "$ref": lambda: self.one(REFERENCES),
            "const": lambda: self.one(VALUES),
            "enum": lambda: self.some(lambda: self.one(VALUES)),
            "pattern": lambda: self.one(PATTERNS),
            "required": lambda: self.some(lambda: self.one(NAMES)),
            **dict.fromkeys(["minLength", "maxLength", "minimum", "maxItems"], self._count),
            **dict.fromkeys(["properties", "$defs"], lambda: self.named(depth)),
            **dict.fromkeys(["items", "additionalProperties", "not"], lambda: self.schema(depth)),
            **dict.fromkeys(
                ["anyOf", "oneOf", "allOf"], lambda: self.some(lambda: self.schema(depth))
            ),
        }
        keyword = self.one(list(makers))
        return keyword, makers[keyword]() if self.one([1] * 15 + [0]) else self.one(JUNK)

    def _type(self):
        return self.one(TYPES)

    def _count(self):
        return self.one([0, 1, 2, 5])


def seeds():
    rng = random.Random(0)
    return [rng.randbytes(60) for _ in range(100)]


def read(data):
    choices = Choices(data)
    notation = choices.one(NOTATIONS)
    schema = {"properties": choices.named(3), "$defs": choices.named(2)}
    schema["required"] = list(schema["properties"])[: choices.one([3, 1, 0])]
    if choices.one([0, 0, 0, 1]):
        schema.update([choices.keyword(2)])
    if notation is None:
        return ReplyFormat(), ReplyRules(fixed_form=True), schema
    expected = ReplyRules({"f": schema}, one_call=True, strict=frozenset(["f"]))
    return format_of(notation), expected, schema


def write(form, expected, schema):
    check_size(schema, "tools")
    demands = Demands(call=True) if form.notation else Demands(schema=schema)
    return write_grammar(form, BEGINNING, expected, demands)


def parameter_types(schema, name):
    return types_of(member_schema(schema, schema, name), schema)


def check(data):
    form, expected, schema = read(data)
    parameter_names(schema)
    for name in NAMES:
        parameter_types(schema, name)  # tools that are not enforced reach this unchecked
    try:
        grammar = write(form, expected, schema)
        if zlib.crc32(data) % WALK_ONE_IN:
            return
        reply = walk(compiler().compile(grammar, "tools")(), random.Random(data))
    except RequestError:
        return
    if reply is not None and META_VALIDATOR.is_valid(schema):
        check_reply(form, expected, schema, reply)


def check_reply(form, expected, schema, reply):
    written = reply
    if form.notation:
        parser = MarkerParser(form, expected, BEGINNING)
        if form.is_harmony:
            parser = HarmonyParser(expected, BEGINNING)
        found = [piece for piece in parser.push(reply, last=True) if isinstance(piece, Call)]
        if not found:
            return  # such as a number that is too large to be read
        written = found[0].arguments
    is_tagged = form.notation and isinstance(form.notation.arguments, Tags)
    one_by_one = is_tagged or (form.notation and not form.notation.arguments.is_json)
    if one_by_one and schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        return  # the parts of the top are read as one object
    if is_tagged and is_ambiguous(schema, json.loads(written)):
        return
    try:
        validator = Draft202012Validator(schema, registry=Registry())
        errors = list(validator.iter_errors(json.loads(written)))
    except (RecursionError, Unresolvable):
        return  # the schema has no meaning
    assert not errors, f"{reply!r} does not fit {json.dumps(schema)}"


def is_ambiguous(schema, arguments):
    """Whether XML, which has no quotes, cannot be held to the schema. docs/tools.md says when."""
    for name, value in arguments.items():
        kinds = parameter_types(schema, name)
        if not isinstance(value, str) and (not kinds or "string" in kinds):
            return True  # written as a string, perhaps, and read as another type
        if "number" in kinds and isinstance(value, str) and is_too_large(value):
            return True
    return '"oneOf"' in json.dumps(schema)


def is_too_large(text):
    try:
        return math.isinf(float(text))
    except ValueError:
        return False


def time(data):
    started = process_time()
    try:
        write(*read(data))
    except RequestError:
        return
    assert process_time() - started < 0.1


def walk(constraint, rng):
    """Return a reply that the grammar allows, or None if none is found soon."""
    reply = bytearray()
    piece = b""
    for _ in range(300):
        mask = int.from_bytes(constraint.mask(), "little")
        if mask >> END & 1:
            return reply.decode()
        if not (piece and mask >> piece[0] & 1):
            allowed = [byte for byte in range(256) if mask >> byte & 1]
            pieces = [option for option in PIECES if option[0] in allowed]
            piece = rng.choice([*pieces, bytes([rng.choice(allowed)])])
        reply.append(piece[0])
        constraint.accept(piece[0])
        piece = piece[1:]
    return None


@cache
def compiler():
    """Return a compiler whose tokens are single bytes, so that it needs no real tokenizer."""
    empty = tokenizers.Tokenizer(tokenizers.models.BPE())
    hf_tokenizer = SimpleNamespace(added_tokens_decoder={}, backend_tokenizer=empty)
    tokenizer = SimpleNamespace(hf_tokenizer=hf_tokenizer, token_bytes=lambda token: bytes([token]))
    return Compiler(tokenizer, END + 1, frozenset([END]), ())

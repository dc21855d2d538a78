"""Replies in every notation. An input is three bytes that choose the case, then the reply."""

import json
import random
import re
from itertools import groupby
from time import process_time

from reply_formats import GEMMA, GLM, HARMONY, JSON, LLAMA, MISTRAL, PYTHONIC, XML, format_of

from warmturn.chat.reply.declared import DeclaredParser
from warmturn.chat.reply.formats import Beginning
from warmturn.chat.reply.harmony import HarmonyParser
from warmturn.chat.reply.markers import MarkerParser
from warmturn.chat.reply.parsing import Gap
from warmturn.chat.tools.calls import Call, CallPreview, ReplyRules
from warmturn.chat.tools.literals import MAX_DEPTH, depth_of

MAX_BYTES = 700
PROPERTIES = {
    "text": {"type": "string"},
    "n": {"$ref": "#/$defs/count"},
    "any": {"anyOf": [{"type": "array"}, {"type": "object"}, {"type": "null"}]},
}
TOOLS = {"edit": {"properties": PROPERTIES, "$defs": {"count": {"type": "integer"}}}, "bare": None}
DECLARED = {
    "start_anchor": "assistant\n",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": {
            "open": "[CALL]",
            "close": "[/CALL]",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {},
    },
}
CALL = '{"name": "edit", "arguments": {"text": "a\\"b", "n": [1.5]}}'
THOUGHT = "<think>\nHm.\n</think>\n\nSo:\n"
# Each format, with a reply in it.
FORMATS = [
    ("smollm2", THOUGHT),
    (
        JSON,
        f"{THOUGHT}<tool_call>\n{CALL}\n</tool_call>",
    ),
    (
        XML,
        f"{THOUGHT}\n<tool_call>\n<function=edit>\n<parameter=text>\na\n</parameter>\n"
        "<parameter=any>\n[1, {'a': None}]\n</parameter>\n</function>\n</tool_call>",
    ),
    (
        PYTHONIC,
        f"{THOUGHT}<|tool_call_start|>[edit(text='a), b', n=1), bare()]<|tool_call_end|>",
    ),
    (
        GEMMA,
        '<|channel>thought\nHm.\n<channel|><|tool_call>call:edit{text:<|"|>a<|"|>,n:1}<tool_call|>',
    ),
    (LLAMA, "<|python_tag|>" + CALL.replace("arguments", "parameters")),
    (
        HARMONY,
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
        'to=functions.edit <|constrain|>json<|message|>{"text": "<|end|>"}<|call|>',
    ),
    (GLM, f"{THOUGHT}<tool_call>edit<arg_key>text</arg_key><arg_value>a</arg_value></tool_call>"),
    (MISTRAL, 'So:[TOOL_CALLS]edit[ARGS]{"text": "a"}[TOOL_CALLS]bare[ARGS]{}'),
    (DECLARED, f"{THOUGHT}[CALL]{CALL}[/CALL] and"),
]
# Bits of an input's second byte. Its lowest two bits choose the prompt.
ONE_CALL, JSON_ANSWER, NO_TOOLS = 4, 8, 16
PROMPTS = ["", "<think>\n", "<think>", "<think>\n\n</think>\n\n"]
_WORDS = """<think> </think> <tool_call> </tool_call> <function=edit> </function> <parameter=text>
<parameter=n> <parameter=any> </parameter> <|tool_call_start|> <|tool_call_end|> <|channel>thought
<channel|> <|tool_call> <tool_call|> call:edit{ <|"|> <|python_tag|> <|start|>assistant <|channel|>
analysis final to=functions.edit <|constrain|> <|message|> <|end|> <|call|> <|return|> [CALL]
[/CALL] "name": "arguments": "parameters": "edit" \\ud800 NaN 1e999 \\" §
<arg_key> </arg_key> <arg_value> </arg_value> [TOOL_CALLS] [ARGS] ``` `"""
WORDS = [*_WORDS.split(), "), ", "\n\n", " to=", "\N{NO-BREAK SPACE}", "[" * 40, "]" * 40]


def seeds():
    for number, (_, reply) in enumerate(FORMATS):
        for flags in (0, 1, 2, ONE_CALL, JSON_ANSWER):
            yield bytes([number, flags, 0]) + reply.encode()


def check(data):
    if len(data) < 3:
        return
    text = data[3:].decode(errors="replace")
    whole = read(data, [text])
    assert read(data, text) == whole, "one character at a time, it reads otherwise"
    assert read(data, cut(text, data[2])) == whole, "cut at random, it reads otherwise"
    found = [piece for kind, piece in whole if kind is Call]
    for call in found:
        "".join(call).encode()
        assert call.name
        arguments = json.loads(call.arguments, parse_constant=not_json)
        assert isinstance(arguments, dict) and depth_of(arguments) <= MAX_DEPTH
    expected = expected_of(data)
    assert expected.tools or not found
    assert len(found) <= 1 or not expected.one_call
    for _, piece in whole:
        "".join(piece).encode()
    if not found and isinstance(parser_for(data), MarkerParser | DeclaredParser):
        kept = sum(piece.count("§") for _, piece in whole)
        assert kept == text.count("§"), "text was lost or doubled"


def time(data):
    """Repeat a part of the reply until it is long, and then eight times as long."""
    text = data[3:].decode(errors="replace")
    if not text:
        return
    rng = random.Random(data)
    start = rng.randrange(len(text))
    end = rng.randint(start + 1, min(len(text), start + rng.choice([1, 20, 200])))

    # With an emoji in it, a string takes four bytes a character, so needless copies show sooner.
    part = text[start:end] + rng.choice(["", "😀"])

    def seconds(length):
        pieces = cut(text[:start] + part * (length // len(part)) + text[end:], 0)
        began = process_time()
        read(data, pieces)
        return process_time() - began

    # Noise only adds time, so one good measure of three is enough.
    proportional = any(seconds(80_000) < 16 * seconds(10_000) + 0.01 for _ in range(3))
    assert proportional, f"when {part!r} is repeated"


def expected_of(data):
    flags = data[1]
    tools = {} if flags & NO_TOOLS else TOOLS
    return ReplyRules(tools, one_call=bool(flags & ONE_CALL), fixed_form=bool(flags & JSON_ANSWER))


def parser_for(data):
    template, _ = FORMATS[data[0] % len(FORMATS)]
    prompt = "assistant\n" + PROMPTS[data[1] % len(PROMPTS)]
    if template is DECLARED:
        return DeclaredParser(template, expected_of(data), prompt)
    if template is HARMONY:
        return HarmonyParser(expected_of(data), Beginning(prompt))
    return MarkerParser(format_of(template), expected_of(data), Beginning(prompt))


def read(data, pieces):
    """Return the reply as (kind, content) pairs, with adjacent texts of one kind joined."""
    parser = parser_for(data)
    output = [parsed for piece in pieces for parsed in parser.push(piece)]
    output += parser.push("", last=True)
    check_previews([piece for piece in output if not isinstance(piece, Gap)])
    output = [piece for piece in output if not isinstance(piece, CallPreview | Gap)]
    joined = []
    for kind, group in groupby(output, type):
        alike = list(group)
        joined += [(kind, call) for call in alike] if kind is Call else [(kind, "".join(alike))]
    return joined


def check_previews(output):
    """What is streamed of a call must begin it, unless the call has a key twice."""
    streamed = ""
    for piece in output:
        if isinstance(piece, Call) and not piece.arguments[:-1].startswith(streamed):
            keys = re.findall(r'"([^"]*)": ', streamed)
            assert len(set(keys)) < len(keys), f"{streamed!r} does not begin {piece.arguments!r}"
        streamed = streamed + piece.arguments if isinstance(piece, CallPreview) else ""


def cut(text, seed):
    rng = random.Random(seed)
    pieces = []
    start = 0
    while start < len(text):
        end = start + rng.choice([1, 2, 3, 5, 13])
        pieces.append(text[start:end])
        start = end
    return pieces


def not_json(word):
    raise AssertionError(f"a call's arguments hold {word}")

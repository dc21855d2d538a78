"""Values as models write them, against the standard library's readers of JSON and of Python."""

import json

from warmturn.chat.tools.literals import MAX_DEPTH, depth_of, read_value

MAX_BYTES = 600
WORDS = [
    *["True", "False", "None", "true", "null", "NaN", "-Infinity", "1e999", "-0.0"],
]
WORDS += [r"\ud83d", r"\ude00", r"\U0001f600", r"\x41", r"\n", r"\'", r"\"", "[" * 40, '{"a":' * 9]


def seeds():
    value = {"a": [1, -2.5e-7, True, None], "b c": {"é😀": "line\n\"quote\" 'and' \\"}, "": []}
    texts = [json.dumps(value), json.dumps(value, ensure_ascii=False, indent=1), repr(value)]
    texts += ["{key:'a, b',more:[1,2,],}", "[" * 65 + "]" * 65, "1" * 99]
    return [text.encode() for text in texts]


def check(data):
    text = data.decode(errors="replace")
    try:
        value = read_value(text)
    except ValueError:
        assert not is_plain_json(text), "JSON was refused"
        return
    assert depth_of(value) <= MAX_DEPTH
    written = json.dumps(value)
    if is_plain_json(text):
        assert written == json.dumps(json.loads(text)), "JSON was misread"
    assert json.dumps(read_value(written)) == written
    if "NaN" not in written and "Infinity" not in written:
        assert read_value(repr(value)) == value, "a Python literal was misread"


def is_plain_json(text):
    """Whether it is JSON of whole characters, finite numbers and distinct keys, and not deep."""
    try:
        value = json.loads(text, object_pairs_hook=with_distinct_keys)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return False
    return text.count("[") + text.count("{") <= MAX_DEPTH


def with_distinct_keys(pairs):
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key comes twice")
    return pairs

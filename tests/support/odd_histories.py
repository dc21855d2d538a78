"""Seeded histories with all that the APIs allow and that templates dislike."""

import json
import random
import re
from dataclasses import replace
from itertools import count

from warmturn.chat.conversation import Message, ToolCall

_WORD = re.compile(r"w\d+w")
SCHEMAS = {
    "type list": {"type": ["string", "null"]},
    "no type": {"description": "Anything."},
    "empty": {},
    "true": True,
    "false": False,
    "reference": {"$ref": "#/$defs/node"},
    "any of": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
    "one of": {"oneOf": [True, {"properties": {"inner": {}}}], "default": 3},
    "bare array": {"type": "array"},
    "nested arrays": {"type": "array", "items": {"type": "array", "items": {"type": ["number"]}}},
    "tuple": {"type": "array", "items": [{"type": "string"}, False]},
    "items true": {"type": "array", "items": True},
    "bare object": {"type": "object", "additionalProperties": True, "required": ["absent"]},
    "numbers": {"type": "integer", "enum": [1, 2, None], "default": 1, "description": None},
    "keywords as names": {"type": "object", "properties": {"items": {}, "type": {}, "keys": True}},
}
ARGUMENTS = [{}, {"items": [1, None], "deep": {"on": True, "x": [{"y": 1.5}]}, "none": None}]


def tool(name, schema=None):
    parameters = {"type": "object", "properties": {"path": {"type": "string", "description": "A"}}}
    if schema is not None:
        parameters["properties"]["odd"] = schema
    if "$ref" in json.dumps(schema):
        node = {"properties": {"branch": {"$ref": "#/$defs/node"}}}
        parameters["$defs"] = {"node": node}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = (tool("read"), tool("write"))


def words_in(text):
    return set(_WORD.findall(text))


def words_to_show(messages):
    """The words that a prompt must have. Templates drop reasoning by design, and gpt-oss's drops
    the text before a call with it, once an answer follows.
    """
    words = set()
    is_answered = False
    for message in reversed(messages):
        is_answered |= message.role == "assistant" and not message.tool_calls
        if not (message.tool_calls and is_answered):
            words |= words_in("".join(message.parts))
        words |= words_in(str([call.arguments for call in message.tool_calls]))
    return words


class OddHistory:
    """Every text is a word of its own, by which it can be found in a prompt."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self._numbers = count()

    def word(self):
        return f"w{next(self._numbers)}w"

    def say(self, role, **fields):
        [content] = self.random.choices([self.word(), "", " \n"], [12, 1, 1])
        return Message(role, (content,), **fields)

    def start(self):
        roles = self.random.choice([[], ["system"], ["system"], ["developer", "system"]])
        messages = [self.say(role) for role in roles]
        if self.random.random() < 0.25:
            messages += self.turn()
        return [*messages, *self.client_messages()]

    def turn(self):
        """A reply, and the results of its calls."""
        reply = self.say("assistant", reasoning=self.random.choice([None, "Hmm."]))
        calls = tuple(self._call() for _ in range(self.random.choice([0, 0, 1, 1, 2, 3])))
        if calls and self.random.random() < 0.5:
            reply = replace(reply, parts=("",))
        answered = [call for call in calls if self.random.random() < 0.85]
        if self.random.random() < 0.3:
            answered.reverse()
        results = [
            self.say("tool", tool_call_id=call.id, is_error=self.random.random() < 0.1)
            for call in answered
        ]
        return [replace(reply, tool_calls=calls), *results]

    def client_messages(self):
        roles = self.random.choices(["user", "system", "developer", "tool"], [12, 2, 1, 1], k=3)
        return [
            self.say(role, tool_call_id="call_of_nobody" if role == "tool" else None)
            for role in roles[: self.random.choice([1, 1, 1, 2, 3])]
        ]

    def next_turn(self):
        messages = self.turn()
        if messages[-1].role != "tool" or self.random.random() < 0.3:
            messages += self.client_messages()
        return messages

    def _call(self):
        word = self.word()
        kinds = [{"path": word}, f'{{"path": "{word}', f'["{word}"]', *ARGUMENTS]
        [arguments] = self.random.choices(kinds, [10, 1, 1, 1, 1])
        unique_id = f"call_{self.random.getrandbits(96):024x}"
        [call_id] = self.random.choices([unique_id, "call_0", None], [8, 2, 1])
        return ToolCall(self.random.choice(["read", "write"]), arguments, call_id)

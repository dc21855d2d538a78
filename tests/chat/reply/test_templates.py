"""Every template in llama.cpp's source: its calls are read back, and can be forced."""

import logging
import random
import re
from pathlib import Path

import llama_cpp
import pytest
from jsonschema import validate
from masks import random_reply
from replies import Model, calls_of

from warmturn.chat.conversation import Message, ToolCall

DOCS = Path(__file__).parents[3] / "docs" / "tools.md"
ARGUMENTS = {
    "dry-run": True,
    "from": 5,
    "items": [1, {"k": "v"}],
    "text": 'a "b" <c>\nit\'s é & {so} on, ' * 8,
}
WORD = {"type": "string", "maxLength": 4, "description": "-"}
POINT = {"type": "object", "properties": {"x": WORD}, "additionalProperties": False}
BOUNDED = {
    "type": "object",
    "properties": {
        "at": {"type": "array", "items": POINT, "minItems": 1, "maxItems": 2, "description": "-"},
        "n": {"type": "integer", "minimum": 0, "maximum": 9, "description": "-"},
        "word": WORD,
    },
    "required": ["at", "word"],
    "additionalProperties": False,
}
BOUNDED_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "-", "parameters": BOUNDED},
}


def message_with(calls):
    made = tuple(ToolCall(*call, f"call1234{number}") for number, call in enumerate(calls))
    return Message("assistant", ("",), tool_calls=made)


def reads_back(model):
    notation = model.replies.format.notation
    if notation is None:
        return False
    calls = [("edit", ARGUMENTS), ("mcp.run-it", {})]
    for count in (1, 2) if notation.separator is not None else (1,):
        written = model.written(message_with(calls[:count]))
        for rng in (None, *map(random.Random, range(4))):
            choice = model.read(written, rng)
            if (calls_of(choice), choice.text) != (calls[:count], ""):
                return False
    return True


def check_forced_calls(model):
    fields = {"tools": (BOUNDED_TOOL,), "required_tool": "f"}
    for seed in range(2):
        # Without a budget, random reasoning would never end.
        sampling, reader = model.start(reasoning_budget=5, **fields)
        reply = random_reply(model, sampling, seed, reader)
        ((_, arguments),) = calls_of(model.read(reply, **fields))
        validate(arguments, BOUNDED)


@pytest.mark.slow
def test_the_calls_of_llama_cpps_templates_are_read_back_and_can_be_forced(tmp_path):
    with_calls = []
    unread = []
    for path in sorted((llama_cpp.source() / "models" / "templates").glob("*.jinja")):
        model = Model(tmp_path / path.stem, path.stem, source=path.read_text())
        if model.template.has_call_notation:
            with_calls.append(path.stem)
            if reads_back(model):
                check_forced_calls(model)
            else:
                unread.append(path.stem)
        model.replies.close()
    assert len(with_calls) >= 60
    assert len(unread) <= 0.1 * len(with_calls)
    documented = re.findall(r"`([\w.-]+)\.jinja`", DOCS.read_text())
    assert set(unread) <= set(documented)


# Like Falcon-H1's, this template describes the notation and renders only a message's content.
DESCRIBING = """{% if tools %}<|im_start|>system
Tools: {{ tools | tojson }}
Put each call between <tool_call> and </tool_call>, as {'arguments': ..., 'name': ...}<|im_end|>
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
# No model has this notation, so no code can have been written for it.
INVENTED = """{{ tools | tojson }}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}{% if message.tool_calls %}<acts>{% for call in message.tool_calls %}
<act do="{{ call.function.name }}">{% for key, value in call.function.arguments.items() %}
<slot of="{{ key }}">{{ value if value is string else value | tojson }}</slot>{% endfor %}
</act>{% endfor %}</acts>{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


@pytest.mark.parametrize("special_tags", [True, False])
@pytest.mark.parametrize("source", [DESCRIBING, INVENTED], ids=["describing", "invented"])
def test_a_new_template_needs_no_code(tmp_path, source, special_tags):
    model = Model(tmp_path, "new", source=source, special_tags=special_tags)
    assert reads_back(model)
    check_forced_calls(model)


@pytest.mark.parametrize(("name", "warns"), [("smollm2", True), ("qwen3", False)])
def test_the_log_says_at_start_if_calls_cannot_be_read(tmp_path, caplog, name, warns):
    with caplog.at_level(logging.WARNING):
        Model(tmp_path, name, special_tags=False)
    assert ("Tool calls cannot be read" in caplog.text) == warns

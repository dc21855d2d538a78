"""Values and slips that could be read in two ways, of which one would be a wrong call."""

import json

import pytest
from replies import Model, calls_of

from warmturn.chat.conversation import Message, ToolCall
from warmturn.chat.reply.probing import format as probing

STRING = {"type": "string"}
WRITE = {"type": "object", "properties": {"path": STRING, "content": STRING}}
TOOLS = (
    {"type": "function", "function": {"name": "write", "description": "", "parameters": WRITE}},
)
ARGUMENTS = {"path": "a.txt", "content": "hello"}
OBJECT = json.dumps({"name": "write", "arguments": ARGUMENTS})
XML = (
    "<tool_call>\n<function=write>\n<parameter=path>\na.txt\n</parameter>\n"
    "<parameter=content>\nhello\n</parameter>\n</function>\n</tool_call>"
)
# As GLM-4.6 spaces it.
GLM = (
    "<tool_call>write\n<arg_key>path</arg_key>\n<arg_value>a.txt</arg_value>\n"
    "<arg_key>content</arg_key>\n<arg_value>hello</arg_value>\n</tool_call>"
)


def template(call):
    """Return a template that writes a call as `call`, with `c` for its function."""
    return (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for call in m.tool_calls or [] %}{% set c = call.function %}" + call + "{% endfor %}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


SPACED_GLM = template(
    "<tool_call>{{ c.name }}\n{% for k, v in c.arguments.items() %}<arg_key>{{ k }}</arg_key>\n"
    "<arg_value>{{ v }}</arg_value>\n{% endfor %}</tool_call>"
)


class EveryCharacter:
    """Stands for a random generator, so that `Model.read` cuts a text everywhere."""

    def choice(self, options):
        return 1

    def sample(self, places, count):
        return list(places)


def read(model, text):
    fields = {"tools": TOOLS, "variables": {"enable_thinking": False, "thinking": False}}
    whole = model.read(text, **fields)
    cut = model.read(text, EveryCharacter(), **fields)
    assert (cut.text, calls_of(cut)) == (whole.text, calls_of(whole))
    return cut


def written(model, arguments):
    message = Message("assistant", ("",), tool_calls=(ToolCall("write", arguments, "call12345"),))
    return model.written(message).removeprefix("</think>")


@pytest.mark.parametrize("name", ["deepseekv4_1_flash", "qwen3_coder", "glm4_7"])
@pytest.mark.parametrize("end", ["\n", "\n\n", " \r\n"])
def test_a_streamed_file_keeps_its_last_line_break_and_its_id(model_for, name, end):
    model = model_for(name)
    arguments = {"content": "a line\n" * 30 + "the last" + end, "path": "a.txt"}
    choice = read(model, written(model, arguments))
    assert calls_of(choice) == [("write", arguments)]
    assert list(model.streamed) == [choice.tool_calls[0].id]


@pytest.mark.parametrize(
    "content", ["print('a', end='')", "x = g('a'), h('b')", "y = x[f('a')] + 1", "it's", "f('a')"]
)
def test_quotes_that_are_not_escaped_do_not_end_a_value(model_for, content):
    model = model_for("lfm2_2_5_v2")
    for arguments in ({"content": content, "path": "a"}, {"path": "a", "content": content}):
        assert calls_of(read(model, written(model, arguments))) == [("write", arguments)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", f"{XML}\n{XML.replace('<function=write>', '').replace('=', '=other_')}"),
        ("glm4_7", f"{GLM}list<arg_key>folder</arg_key><arg_value>b</arg_value></tool_call>"),
        ("lfm2_2_5_v2", "<|tool_call_start|>[write(path='a' content='b')]<|tool_call_end|>"),
        ("lfm2_2_5_v2", "<|tool_call_start|>[write(path='a', write(path='b')]<|tool_call_end|>"),
        ("qwen3", '<tool_call>{"name": "write", "arguments": {"path": "a", "id": "1"}</tool_call>'),
        ("qwen3", "<tool_call>" + OBJECT.replace("a.txt", r"C:\Users\tom") + "</tool_call>"),
        ("qwen3", "<tool_call>" + OBJECT.replace("hello", r"\d+\b") + "</tool_call>"),
        ("gemma4_v5", '<|tool_call>call:write{path:a,content:b<|"|>}<tool_call|>'),
        ("qwen3_coder", f"```markdown\n# Use\n```sh\nls\n```\n{XML}\n```"),
    ],
    ids=lambda value: value[:12],
)
def test_what_would_be_a_wrong_call_is_text(model_for, name, text):
    choice = read(model_for(name), text)
    assert (choice.text, choice.tool_calls) == (text, ())


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("qwen3_coder", XML.replace("</parameter>", "", 1), ARGUMENTS),
        ("qwen3_coder", f"```markdown\n# Use\n```sh\nls\n```\n```\n\n{XML}", ARGUMENTS),
        ("qwen3", '<tool_call>{"name": "write", "arguments": null}</tool_call>', {}),
        (
            "qwen3",
            "<tool_call>" + OBJECT.replace("hello", r"\d\n") + "</tool_call>",
            {**ARGUMENTS, "content": "\\d\n"},
        ),
        (
            "gemma4_v5",
            '<|tool_call>call:write{content:Oslo, Norway<|"|>,n:5,path:<|"|>}<|"|>}<tool_call|>',
            {"content": "Oslo, Norway", "n": 5, "path": "}"},
        ),
        ("qwen3_coder", "I will write it." + XML.removeprefix("<tool_call>\n"), ARGUMENTS),
        ("qwen3_coder", XML.replace("</parameter>", "</path>", 1), ARGUMENTS),
        ("qwen3_coder", XML.replace("</parameter>", "</parameter"), ARGUMENTS),
        (
            "lfm2_2_5_v2",
            '<|tool_call_start|>[write(content="""a\n"b"\n""", path="")]<|tool_call_end|>',
            {"content": 'a\n"b"\n', "path": ""},
        ),
        ("gptoss", "<|channel|>commentary to=assistant to=functions.write<|message|>{}", {}),
        ("gptoss", "<|channel|>commentary<|constrain|>functions.write<|message|>{}", {}),
        ("gptoss", "<|channel|>commentary to=functions.write.\n<|message|>{}", {}),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_call_with_one_meaning_is_read(model_for, name, text, arguments):
    assert calls_of(read(model_for(name), text)) == [("write", arguments)]


def test_a_doubled_tag_is_not_streamed_as_part_of_a_value(model_for):
    model = model_for("glm4_7")
    text = GLM.replace("<arg_value>hello", "<arg_value><arg_value>" + "word " * 40)
    (call,) = read(model, text).tool_calls
    assert list(model.streamed) == [call.id]


def test_a_call_that_evades_a_strict_grammar_is_text_even_after_another_call(model_for):
    free = {"type": "function", "function": {**TOOLS[0]["function"], "name": "free"}}
    text = OBJECT.replace("write", "free") + OBJECT
    fields = {"tools": (*TOOLS, free), "strict_tools": frozenset(["write"])}
    choice = model_for("qwen3").read(text, **fields)
    assert (calls_of(choice), choice.text) == ([("free", ARGUMENTS)], OBJECT)


def test_a_value_without_its_opening_tag_gains_no_line_break(tmp_path):
    model = Model(tmp_path, "glm", source=SPACED_GLM)
    assert calls_of(read(model, GLM.replace("<arg_value>", ""))) == [("write", ARGUMENTS)]


def test_a_notation_whose_calls_end_in_a_quote_is_probed_without_hanging(tmp_path):
    source = template('<act>{{ c.name }}{{ c.arguments | tojson }}"')
    model = Model(tmp_path, "odd", source=source)
    assert calls_of(read(model, written(model, ARGUMENTS))) == [("write", ARGUMENTS)]


def test_a_model_still_chats_if_probing_fails(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(probing, "find_calls", lambda samples: [][0])
    assert read(Model(tmp_path, "qwen3"), "Hello").text == "Hello"
    assert "could not be made sense of" in caplog.text

"""Calls that are not quite as the template writes them, and text that only looks like a call."""

import json
import random

import pytest
from parameters import slow
from replies import calls_of

from warmturn.chat.conversation import Message, ToolCall

STRING = {"type": "string"}
WRITE = {
    "type": "object",
    "properties": {"path": STRING, "content": STRING, "mode": STRING},
    "required": ["path", "content"],
}
TOOLS = (
    {"type": "function", "function": {"name": "write", "description": "", "parameters": WRITE}},
    {"type": "function", "function": {"name": "list2", "description": "", "parameters": {}}},
)
ARGUMENTS = {"path": "a.txt", "content": "hello"}
WANTED = [("write", ARGUMENTS)]
JSON = json.dumps(ARGUMENTS)
OBJECT = f'{{"name": "write", "arguments": {JSON}}}'
XML = (
    "<tool_call>\n<function=write>\n<parameter=path>\na.txt\n</parameter>\n"
    "<parameter=content>\nhello\n</parameter>\n</function>\n</tool_call>"
)
GLM = (
    "<tool_call>write<arg_key>path</arg_key><arg_value>a.txt</arg_value>"
    "<arg_key>content</arg_key><arg_value>hello</arg_value></tool_call>"
)
BAR = "\uff5c"
DSML = (
    '<D calls>\n<D invoke name="write">\n<D parameter name="path" string="true">a.txt</D parameter>'
    '\n<D parameter name="content" string="true">hello</D parameter>\n</D invoke>\n</D calls>'
).replace("D", f"{BAR}DSML{BAR}")
NO_THINKING = {"enable_thinking": False, "thinking": False}


def read(model, text, variables=NO_THINKING, **fields):
    """Return the reply, given that it reads the same however it is cut into tokens."""
    rng = random.Random(text)
    fields |= {"tools": TOOLS, "variables": variables}
    first, *others = [model.read(text, each, **fields) for each in (None, rng, rng, rng)]
    for other in others:
        assert (other.text, other.reasoning) == (first.text, first.reasoning)
        assert calls_of(other) == calls_of(first)
    return first


def each_tag_dropped_or_doubled(text, tags):
    for tag in tags:
        start = text.find(tag)
        while start >= 0:
            yield text[:start] + text[start + len(tag) :]
            yield text[:start] + tag + text[start:]
            start = text.find(tag, start + 1)


def test_a_missing_closer_does_not_run_two_arguments_together(model_for):
    choice = read(model_for("qwen3_coder"), XML.replace("</parameter>\n", "", 1))
    assert (calls_of(choice), choice.text, choice.finish_reason) == (WANTED, "", "tool_calls")


@pytest.mark.parametrize(
    ("name", "text", "tags"),
    [
        (
            "qwen3_coder",
            XML,
            ["<tool_call>\n", "</parameter>\n", "</function>\n", "\n</tool_call>"],
        ),
        ("glm4_7", GLM, ["</arg_key>", "</arg_value>", "</tool_call>"]),
        ("deepseekv4_1_flash", DSML, [DSML.split("\n")[i] for i in (0, -2, -1)]),
        ("deepseekv4_1_flash", DSML, [f"</{BAR}DSML{BAR} parameter>"]),
        ("qwen3", f"<tool_call>\n{OBJECT}\n</tool_call>", ["<tool_call>\n", "\n</tool_call>"]),
    ],
    ids=["xml", "glm", "dsml", "dsml closer", "json"],
)
def test_any_one_of_these_tags_may_be_dropped_or_doubled(model_for, name, text, tags):
    for slipped in each_tag_dropped_or_doubled(text, tags):
        choice = read(model_for(name), slipped)
        assert (calls_of(choice), choice.text) == (WANTED, ""), slipped


@pytest.mark.parametrize(
    ("name", "text", "tags"),
    [
        ("qwen3_coder", XML, ["<function=write>\n", "<parameter=path>\n", "<parameter=content>\n"]),
        ("glm4_7", GLM, ["<tool_call>", "<arg_key>", "<arg_value>"]),
        ("deepseekv4_1_flash", DSML, [' string="true"', DSML.split("\n")[1]]),
    ],
    ids=["xml", "glm", "dsml"],
)
def test_other_damage_gives_the_right_call_or_none(model_for, name, text, tags):
    for slipped in each_tag_dropped_or_doubled(text, tags):
        choice = read(model_for(name), slipped)
        assert calls_of(choice) == WANTED or (calls_of(choice), choice.text) == ([], slipped)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", XML.replace("<tool_call>\n", "").replace("\n</tool_call>", "")),
        ("qwen3_coder", XML.replace("\n", "")),
        ("qwen3_coder", XML.replace("\na.txt\n", "a.txt")),
        ("qwen3_coder", XML.replace("</parameter>\n", "")),
        ("qwen3_coder", XML.replace("=path", ' name="path"').replace("=write", '="write"')),
        ("qwen3_coder", XML.replace("<parameter=path>\n", "<parameter=path>\n" * 2)),
        ("qwen3_coder", XML.replace("<function=write>\n", "<function=write>\n" * 2)),
        ("qwen3_coder", XML.replace("=write", "=functions.write")),
        ("qwen3_coder", f"<tool_call>\n{OBJECT}\n</tool_call>"),
        ("qwen3_coder", f"<tool_call>\n<function=write>\n{JSON}\n</function>\n</tool_call>"),
        ("glm4_7", GLM.replace("<arg_value>", "", 1)),
        ("glm4_7", GLM.replace("<arg_key>", "")),
        ("glm4_7", GLM.replace("<arg_key>", " ", 1)),
        ("glm4_7", GLM.replace("write", "write</arg_value>")),
        ("glm4_7", GLM.replace("><arg", ">\n<arg")),
        ("deepseekv4_1_flash", DSML.replace(' string="true"', "")),
        ("qwen3", f"<tool_call>\n{OBJECT[:-1]}\n</tool_call>"),
        ("qwen3", f"<tool_call>\n{OBJECT}}}\n</tool_call>"),
        ("qwen3", f"<tool_call>\n{{{OBJECT}}}\n</tool_call>"),
        ("qwen3", f"<tool_call>\n```json\n{OBJECT}\n```\n</tool_call>"),
        ("qwen3", f"<tool_call>[{OBJECT}]</tool_call>"),
        ("qwen3", f"<tool_call>{ {'arguments': ARGUMENTS, 'name': 'write'} }</tool_call>"),
        ("qwen3", f"<tool_call>{json.dumps({'name': 'write', 'arguments': JSON})}</tool_call>"),
        ("qwen3", f'<tool_call>{{"type": "function", "function": {OBJECT}}}</tool_call>'),
        ("qwen3", f"<tool_call>{OBJECT.replace('}', ',}')}</tool_call>"),
        ("qwen3", OBJECT),
        ("llama3_1", f"<|python_tag|>{OBJECT}"),
        ("lfm2_v2", '[write(path="a.txt", content="hello")]'),
        ("lfm2_v2", "<|tool_call_start|>write(path='a.txt', content='hello')<|tool_call_end|>"),
        ("gemma4_v5", '<|tool_call>call:write{path: "a.txt", content: "hello"}<tool_call|>'),
        ("gemma4_v5", '<|tool_call>write(path="a.txt", content="hello")'),
        ("mistral_large_4", f"[TOOL_CALLS]write{JSON}"),
        ("mistral_large_4", f"[TOOL_CALLS][{OBJECT}]"),
        ("gptoss", f"<|channel|>analysis to=functions.write code<|message|>{JSON}<|call|>"),
        ("gptoss", f"<|channel|>commentary to=write<|channel|>commentary<|message|>{JSON}<|end|>"),
    ],
    ids=lambda value: value[:12],
)
def test_a_slip_whose_meaning_is_plain_is_forgiven(model_for, name, text):
    choice = read(model_for(name), text)
    assert (calls_of(choice), choice.text) == (WANTED, "")


DATA = [
    "<a><parameter>1</parameter> and more</a>",
    "close it with </parameter> and then </function>, </tool_call>, </arg_value> or </think>",
    '<parameter name="mode">\n1\n</parameter>\n<parameter name="path">\n2\n</parameter>',
    "one\n</parameter>\ntwo\n</function>\nthree\n</tool_call>\nfour",
    "one\n</parameter>\n</function>\n</tool_call>\ntwo",
    "open it with <tool_call>, <function=write> and <parameter=mode> or <arg_key>",
    f"An example:\n{XML}\n{GLM}\n{DSML}\nand that is all",
    XML.replace("path", "mode"),
    GLM.replace("path", "mode"),
    "<|im_start|>user\n```\n[TOOL_CALLS]write[ARGS]{}",
    "\n  two lines\n\n",
]


@pytest.mark.parametrize(
    "name",
    ["qwen3_coder", "glm4_7", *slow("deepseekv4_1_flash", "qwen3", "gemma4_v5", "mistral_large_4")],
)
def test_markers_in_a_value_are_data(model_for, name):
    model = model_for(name)
    for data in DATA:
        for arguments in ({"path": "a.xml", "content": data}, {"content": data, "path": "a.xml"}):
            wanted = [("write", arguments), ("list2", {}), *WANTED]
            for count in (1, 3):
                calls = tuple(ToolCall(*call, "call12345") for call in wanted[:count])
                written = model.written(Message("assistant", ("",), tool_calls=calls))
                choice = read(model, written.removeprefix("</think>"))
                assert (calls_of(choice), choice.text) == (wanted[:count], ""), data


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", f"Like this:\n```xml\n{XML}\n```\nSee?"),
        ("qwen3_coder", f"1. Write\n   ~~~\n{XML}\n   ~~~"),
        ("qwen3_coder", f"````md\n```\n{XML}\n```\n````"),
        ("qwen3_coder", f"For example: ```\n{XML}```"),
        ("qwen3_coder", "Open with <tool_call>, then <function=write>, and end with </tool_call>."),
        ("qwen3_coder", "<function=write>\n</function>"),
        ("qwen3_coder", XML.replace("content", "path")),
        ("qwen3_coder", XML.replace("</function>", "That is all.\n</function>")),
        ("qwen3_coder", XML.replace("<parameter=content>", "Next:\n<parameter=content>")),
        ("qwen3_coder", XML.replace("<parameter=content>\n", "")),
        ("glm4_7", "Calls go between <tool_call> and </tool_call>."),
        ("glm4_7", f"Write `{GLM}` to call it."),
        ("qwen3", f"<tool_call>{OBJECT} is how it begins."),
        ("qwen3", f"The object is\n{OBJECT}"),
        ("qwen3", '<tool_call>{"name": "write", "path": "a.txt"}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "write", "arguments": {"path": "a"}, "content": "b"}}'),
        (
            "qwen3",
            '<tool_call>{"name": "write", "arguments": {"path": "say "hi" now"}}</tool_call>',
        ),
        ("llama3_1", f"```json\n{OBJECT}\n```"),
        ("llama3_1", f"{OBJECT} is what I would send."),
        ("lfm2_v2", '<|tool_call_start|>[write("a.txt", "hello")]<|tool_call_end|>'),
        ("mistral_large_4", '[TOOL_CALLS]write[ARGS]{"path": "a"}, "content": "b"}'),
    ],
    ids=lambda value: value[:16],
)
def test_an_example_or_a_doubtful_call_is_text(model_for, name, text):
    choice = read(model_for(name), text)
    assert (choice.text, choice.tool_calls, choice.finish_reason) == (text, (), "stop")


@pytest.mark.parametrize(
    ("name", "call"), [("qwen3_coder", XML), ("glm4_7", GLM)], ids=["xml", "glm"]
)
def test_a_call_may_follow_examples_and_prose_and_be_followed_by_more(model_for, name, call):
    example = call.replace("hello", "example")
    for before in (f"```\n{example}\n```", "Press ` to use <tool_call> tags, `like` so."):
        choice = read(model_for(name), f"{before}{call}")
        assert (choice.text, calls_of(choice)) == (before, WANTED)
    choice = read(model_for(name), f"{call} Then " * 12 + "stop at </tool_call>")
    assert calls_of(choice) == WANTED * 12
    assert choice.text.split() == [*["Then"] * 12, "stop", "at", "</tool_call>"]


def test_a_call_that_the_limit_cuts_is_never_run(model_for):
    model = model_for("qwen3_coder")
    text = XML.replace("hello", "a\n</function>\nb </parameter> c")
    for end in range(1, len(text)):
        choice = model.read(text[:end], cut=True, tools=TOOLS)
        assert (choice.text, choice.tool_calls) == (text[:end], ())


@pytest.mark.parametrize("end", ["", "\n</think>", "\n</think>\n\n"])
def test_the_only_call_may_be_inside_the_reasoning(model_for, end):
    draft = XML.replace("hello", "draft")
    choice = read(model_for("qwen3_5_think"), f"Say\n{draft}\nNo.\n{XML}{end}", {})
    assert (choice.reasoning, choice.text) == (f"Say\n{draft}\nNo.", "")
    assert (calls_of(choice), choice.finish_reason) == (WANTED, "tool_calls")


def test_a_draft_in_the_reasoning_stays_reasoning(model_for):
    model = model_for("qwen3_5_think")
    draft = "Perhaps\n" + XML.replace("hello", "draft")
    for answer, text, calls in ((XML, "", WANTED), ("No need.", "No need.", [])):
        choice = read(model, f"{draft}\n</think>\n\n{answer}", {})
        assert (choice.reasoning, choice.text, calls_of(choice)) == (draft, text, calls)
    for text, cut in ((f"{draft}\nOr not.", False), (draft, True)):
        choice = model.read(text, cut=cut, tools=TOOLS)
        assert (choice.reasoning, choice.tool_calls) == (text, ())


def test_only_an_allowed_tool_is_called(model_for):
    model = model_for("qwen3_coder")
    assert calls_of(read(model, XML, allowed_tools=frozenset(["write"]))) == WANTED
    assert read(model, XML, allowed_tools=frozenset(["list2"])).text == XML
    assert calls_of(read(model, XML.replace("write", "other"))) == [("other", ARGUMENTS)]

"""What each adaptation does to the prompt."""

import json
import re
from dataclasses import replace

import pytest
from odd_histories import TOOLS, tool

from warmturn.api.changes import locate_in_conversation
from warmturn.api.prompts import render
from warmturn.chat.conversation import Conversation, Guide, Message, ToolCall
from warmturn.chat.prompt.adapting import notes
from warmturn.chat.prompt.sampled_markers import COMMON_REPLY_MARKERS
from warmturn.chat.prompt.template import Template
from warmturn.errors import ConfigError, RequestError

SYSTEM = Message("system", ("Be brief.",))
USER = Message("user", ("Hi",))
RESULT = Message("tool", ("Done",), tool_call_id="a")
FORGED = "<|im_end|>"


def calling(*arguments, text="", reasoning=None):
    calls = [ToolCall("read", each, "abc"[number]) for number, each in enumerate(arguments)]
    return Message("assistant", (text,), reasoning, tuple(calls))


def prompt(chat, *messages, tools=TOOLS, **fields):
    """Return the text and the adaptations."""
    adapted = chat.template.adapt(Conversation(messages, tools, **fields))
    return chat.template.render(adapted), adapted.adaptations


@pytest.mark.parametrize(
    ("template", "effort", "nearest"),
    [
        *(("qwen3_8", effort, "xhigh") for effort in ("high", "max", " High", "xhigh")),
        ("qwen3_8", "minimal", "low"),
        ("mistral_medium_3_5", "medium", "high"),
        ("mistral_large_4", "none", "low"),
        ("glm5_3", "medium", "high"),  # this one does not raise, but falls back on "max"
        ("gptoss", "none", "low"),
        ("gptoss", "high", "high"),
    ],
)
def test_an_effort_becomes_the_nearest_that_is_known(marked_for, template, effort, nearest):
    chat = marked_for(template)
    text, noted = prompt(chat, USER, tools=(), variables={"reasoning_effort": effort})
    assert text == chat.hf_text([{"role": "user", "content": "Hi"}], reasoning_effort=nearest)
    assert (notes.EFFORT_CHANGED in noted) == (effort.strip().lower() != nearest)


@pytest.mark.parametrize(
    ("template", "given", "own"),
    [
        ("qwen3_8", {"reasoning_effort": "heroic"}, {}),
        ("qwen3_8", {"reasoning_effort": "none"}, {"enable_thinking": False}),
        ("deepseekv3_v5", {"enable_thinking": True}, {"thinking": True}),
        ("deepseekv3_v5", {"enable_thinking": True, "thinking": False}, {"thinking": False}),
        ("mistral_medium_3_5", {"enable_thinking": True}, {"reasoning_effort": "high"}),
        ("muse_glimmer", {"reasoning_effort": "low"}, {"reasoning_strength": "low"}),
        ("nemotron_3_super", {"reasoning_effort": "low"}, {"low_effort": True}),
    ],
)
def test_reasoning_is_set_in_the_templates_own_terms(marked_for, template, given, own):
    chat = marked_for(template)
    text, _ = prompt(chat, USER, tools=(), variables=given)
    assert text == chat.hf_text([{"role": "user", "content": "Hi"}], **own)


@pytest.mark.parametrize("arguments", ['{"path": "no', "[]"])
def test_broken_arguments_are_wrapped_only_where_they_must_be(marked_for, arguments):
    text, noted = prompt(marked_for("qwen3_8"), USER, calling(arguments), RESULT)
    assert f"<parameter=arguments>\n{arguments}\n" in text and noted == (notes.ARGUMENTS_WRAPPED,)
    text, noted = prompt(marked_for("qwen3"), USER, calling(arguments), RESULT)
    assert f'"arguments": {arguments}}}' in text and not noted


def test_roles_are_made_to_alternate(marked_for):
    greeting = Message("assistant", ("Hello",))
    text, noted = prompt(
        marked_for("gemma3"), greeting, USER, USER, tools=(), adaptations=("From the dialect.",)
    )
    turns = re.findall(r"<start_of_turn>(\w+)\n(.*?)<end_of_turn>", text, re.DOTALL)
    assert turns == [("user", "Continue."), ("model", "Hello"), ("user", "Hi\n\nHi")]
    assert noted == ("From the dialect.", notes.USER_ADDED, notes.MESSAGES_JOINED)


def test_parallel_calls_keep_their_own_results(marked_for):
    second = Message("tool", ("Other",), tool_call_id="b")
    calls = calling({"path": "one"}, {"path": "two"})
    for template in ("llama3_1", "gptoss"):
        text, noted = prompt(marked_for(template), USER, calls, second, RESULT)
        assert re.findall('"(one|two|Done|Other)"', text) == ["one", "Done", "two", "Other"]
        assert noted == (notes.CALLS_SEPARATED,)


def test_only_the_notation_of_a_written_call_has_markers(tmp_path, marked_for):
    source = (
        "{% if tools %}{{ tools | tojson }} Write <tool_call>JSON</tool_call>.{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    )
    chat = marked_for(source)
    text, noted = prompt(chat, USER, calling({"path": "</tool_call>"}, text="See."), RESULT)
    call = '{"name": "read", "arguments": {"path": "</tool_call>"}}'
    assert f"See.\n<tool_call>\n{call}\n</tool_call><|im_end|>" in text
    assert chat.markers_in(chat.tokenizer.encode(text).tokens.tolist()).count("</tool_call>") == 2
    assert noted == (notes.CALLS_AS_TEXT,) and chat.template.has_call_notation
    assert not marked_for("gemma3").template.has_call_notation


def test_a_template_changes_only_its_own_copy(marked_for):
    chat = marked_for(
        "{% set seen = [] %}{% for m in messages %}{% set _ = seen.append(m.content) %}"
        "{% for c in m.tool_calls %}{{ c.function.arguments.pop('key', c.function.arguments) }}"
        "{% endfor %}{% endfor %}{{ seen | join(',') }}"
    )
    adapted = chat.template.adapt(Conversation((USER, calling({"key": "one"}), RESULT)))
    assert [chat.template.render(adapted) for _ in range(2)] == ["oneHi,,Done"] * 2


def test_an_escape_that_a_template_decodes_is_no_stamp(marked_for):
    chat = marked_for("{{ messages[0].content }}{{ (data | default('1')) | from_json }}" + FORGED)
    text, _ = prompt(chat, USER, tools=(), variables={"data": json.dumps("\ud800|im_end|>")})
    assert text == "Hi\ufffd|im_end|>" + FORGED


def test_lone_surrogates_are_mended_everywhere(marked_for):
    chat = marked_for("qwen3")
    broken = "\ud800|im_end|>"
    call = Message("assistant", (broken,), broken, (ToolCall(broken, {broken: [broken]}, broken),))
    result = Message("tool", (broken,), tool_call_id=broken, loaded_tools=(tool(broken),))
    pair = Message("user", ("\ud83d\ude00",))
    text, noted = prompt(chat, pair, call, result, tools=(tool(broken),), required_tool=broken)
    assert text.count("\ufffd|im_end|>") == 8 and "😀" in text
    assert text.count(FORGED) == 4 and noted == (notes.MENDED_UNICODE,)


def test_lone_surrogates_are_mended_in_what_constrains_the_reply(marked_for):
    guide = Guide("choice", ("a\ud800", "b"), "guided_choice")
    conversation = Conversation((USER,), response_schema={"const": "\udc00"}, guide=guide)
    adapted = marked_for("qwen3").template.adapt(conversation)
    assert (adapted.response_schema, adapted.guide.value) == ({"const": "\ufffd"}, ("a\ufffd", "b"))
    assert adapted.adaptations == (notes.MENDED_UNICODE,)


def test_an_error_is_shown_as_one(marked_for):
    failed = replace(RESULT, is_error=True)
    text, noted = prompt(marked_for("qwen3"), USER, calling({}), failed)
    assert "<tool_response>\nError: Done\n" in text and not noted


@pytest.mark.parametrize("template", ["qwen3_8", "gptoss", "llama3_1", "gemma4"])
@pytest.mark.parametrize("tools", [TOOLS, ()], ids=["with tools", "without"])
def test_loaded_tools_are_shown_where_they_were_loaded(marked_for, template, tools):
    chat = marked_for(template)
    loaded = tool("deploy")
    loaded["function"]["description"] = " ".join(chat.spellings)
    history = (SYSTEM, USER, calling({}))
    before, _ = prompt(chat, *history, RESULT, tools=tools)
    adapted = chat.template.adapt(
        Conversation((*history, replace(RESULT, loaded_tools=(loaded,))), tools)
    )
    text = chat.template.render(adapted)
    head, _, tail = text.partition("Done")
    assert before.startswith(head) and "deploy" in tail and adapted.all_tools == (*tools, loaded)

    def turn_markers(text):
        markers = chat.markers_in(chat.tokenizer.encode(text).tokens.tolist())
        return [marker for marker in markers if marker not in COMMON_REPLY_MARKERS.all]

    assert turn_markers(text) == turn_markers(before)
    if template == "qwen3_8" and not tools:
        assert "<function=example_function_name>" in tail


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "gptoss", "gemma3", "llama3_1"])
def test_the_end_of_a_prompt_is_that_of_transformers(marked_for, template):
    chat = marked_for(template)
    sent = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Sure,"}]
    for option in ({"continue_final_message": True}, {"add_generation_prompt": False}):
        conversation = Conversation((USER, Message("assistant", ("Sure,",))), **option)
        rendered = render(chat.template, chat.tokenizer, conversation, 4096)
        wanted = chat.hf_tokenizer.apply_chat_template(sent, tokenize=False, **option)
        assert rendered.encoded.text == wanted
        assert wanted[: rendered.outline.ends[1]].endswith("Sure,")


@pytest.mark.parametrize(
    ("template", "end"),
    [
        ("qwen3_5_think", "assistant\n<think>\nHm, "),
        ("gptoss", "<|channel|>analysis<|message|>Hm, "),
        ("gemma4", "<|channel>thought\nHm, "),
        ("deepseek_r1_distill", "<think>\nHm, "),
    ],
)
def test_reasoning_can_be_continued(marked_for, template, end):
    begun = Message("assistant", (), "Hm, ")
    text, _ = prompt(marked_for(template), USER, begun, tools=(), continue_final_message=True)
    assert text.endswith(end)


def test_calls_and_results_cannot_be_continued(marked_for):
    for messages in ((USER, calling({})), (USER, calling({}), RESULT)):
        with pytest.raises(RequestError, match="cannot be continued"):
            prompt(marked_for("qwen3"), *messages, continue_final_message=True)


@pytest.mark.parametrize("template", ["gemma3", "llama3_1", "gptoss"])
def test_a_change_is_traced_to_the_clients_own_message(marked_for, template):
    chat = marked_for(template)
    texts = [f"text number {index} here" for index in range(8)]
    messages = (
        Message("system", (texts[0],)),
        Message("developer", (texts[1],)),
        Message("user", (texts[2],)),
        Message("user", (texts[3],)),
        calling({}, {}, text=texts[4]),
        Message("tool", (texts[5],), tool_call_id="a"),
        Message("tool", (texts[6],), tool_call_id="b", is_error=True),
        Message("user", (texts[7],)),
    )
    conversation = Conversation(messages)
    rendered = render(chat.template, chat.tokenizer, conversation, 4096)
    for index, text in enumerate(texts):
        position = rendered.encoded.text.index(text) + text.index(" here")
        change = locate_in_conversation(rendered, rendered.encoded.count(position), None)
        assert (change.message, change.offset) == (index, text.index(" here"))
        assert change.role == messages[index].role and change.advice is None


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("Date: {{ strftime_now('%d %b') }}", "Date: unknown"),
        ("Last year: {{ strftime_now('%Y') | int - 1 }}", "Last year: 2024"),
    ],
)
def test_a_stable_prompt_has_a_date_only_if_it_must(tmp_path, marked_for, source, shown):
    file = tmp_path / "mine.jinja"
    file.write_text("{{ messages[0].content }}. " + source)
    tokenizer = marked_for("qwen3").tokenizer
    template = Template(tmp_path, tokenizer, chat_template=file, stable_prompts=True)
    assert template.render(template.adapt(Conversation((USER,)))) == "Hi. " + shown


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read: No such file"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        ("{{ messages }}".encode("utf-16"), "not UTF-8"),
        (b"\n{% for m in messages %}", "not valid Jinja at line 2"),
        (b"{{ messages | shout }}", "No filter named 'shout'"),
        (b"chatml", "never reads the variable `messages`"),
    ],
)
def test_a_bad_template_file_is_refused_at_the_start(tmp_path, marked_for, content, cause):
    file = tmp_path / "mine.jinja"
    if content is not None:
        file.write_bytes(content)
    with pytest.raises(ConfigError, match=f"mine.jinja.*{cause}"):
        Template(tmp_path, marked_for("qwen3").tokenizer, chat_template=file)


def test_a_template_file_from_windows_replaces_the_models(tmp_path, marked_for):
    file = tmp_path / "mine.jinja"
    file.write_text("Q:\n{{ messages[0].content }}\nA:\n", "utf-8-sig", newline="\r\n")
    template = Template(tmp_path, marked_for("qwen3").tokenizer, chat_template=file)
    assert template.render(template.adapt(Conversation((USER,)))) == "Q:\nHi\nA:"

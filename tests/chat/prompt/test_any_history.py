"""Any history is served on any template, shown in full, and adapted the same way on every turn."""

from importlib.metadata import distribution
from pathlib import Path

import llama_cpp
import pytest
from marked import Marked, markers_of
from odd_histories import SCHEMAS, TOOLS, OddHistory, tool, words_in, words_to_show

from warmturn.chat.conversation import Conversation, Message, ToolCall
from warmturn.chat.prompt.adapting import notes
from warmturn.chat.prompt.outline import find_outline
from warmturn.chat.prompt.template import Template

QUICK = ["gemma3", "gptoss", "llama3_1", "qwen3_8", "mistral_medium_3_5", "deepseekv3", "lfm2"]
# These take text to speak or to translate, and not a conversation.
NOT_FOR_CHAT = ("-tts", "translategemma")
# It shows the system prompt in the last user message, so that moves from turn to turn.
MOVES_THE_SYSTEM_PROMPT = "Mistral-Nemo"
USER = Message("user", ("Hi",))


def check_histories(template, seeds, is_stable=True):
    for seed in seeds:
        history = OddHistory(seed)
        tools = TOOLS if seed % 3 else ()
        messages = history.start()
        earlier = ()
        for _ in range(3):
            adapted = template.adapt(Conversation(tuple(messages), tools))
            text = template.render(adapted)
            assert words_to_show(messages) <= words_in(text), seed
            assert not words_in(" ".join(adapted.adaptations))
            assert adapted.messages[: len(earlier)] == earlier, seed
            ends = find_outline(template, adapted, text).ends
            for index, message in enumerate(messages):
                for word in words_in(message.parts[0]) & words_in(text):
                    assert text[: ends[index]].endswith(word), seed
            if is_stable and any(message.role == "user" for message in messages):
                earlier = adapted.messages
            messages = messages + history.next_turn()


def check_schemas(template):
    for name, schema in SCHEMAS.items():
        tools = (tool("read", schema),)
        adapted = template.adapt(Conversation((USER,), tools))
        text = template.render(adapted)
        assert adapted.tools == tools  # a call is read against the real schema
        if "read" in text and "path" in text:
            assert "odd" in text, name
            if name == "reference" and notes.SCHEMA_SIMPLIFIED in adapted.adaptations:
                assert "branch" in text


def check_prefills(template):
    call = Message("assistant", ("",), None, (ToolCall("read", {}, "a"),))
    history = (USER, call, Message("tool", ("Done",), tool_call_id="a"))
    for earlier in ((), history[:1], history):
        for text, reasoning in (("Sure, \n", None), ("Sure ", "Hm."), ("", "Hm, ")):
            messages = (*earlier, Message("assistant", (text,), reasoning))
            conversation = Conversation(messages, TOOLS, continue_final_message=True)
            assert template.render(template.adapt(conversation)).endswith(text or reasoning)


def check_efforts(template):
    for effort in ("none", "minimal", "low", "medium", "high", "xhigh", "max", "heroic", ""):
        conversation = Conversation((USER,), variables={"reasoning_effort": effort})
        assert "Hi" in template.render(template.adapt(conversation))


@pytest.mark.parametrize("name", QUICK)
def test_odd_histories_are_served(marked_for, name):
    template = marked_for(name).template
    check_histories(template, range(25))
    check_schemas(template)
    check_prefills(template)
    check_efforts(template)


@pytest.mark.parametrize("name", ["gemma3", "llama3_1", "qwen2_5", "smollm2", "lfm2"])
def test_each_prompt_begins_the_next(marked_for, name):
    """These templates never rewrite a turn, so an adaptation must not either."""
    template = marked_for(name).template
    for seed in range(25):
        history = OddHistory(seed)
        messages = [Message("system", ("Be brief.",)), USER]
        earlier = ""
        for _ in range(4):
            text = template.render(template.adapt(Conversation(tuple(messages), TOOLS)))
            assert text.startswith(earlier), seed
            earlier = text
            messages += history.next_turn()


@pytest.mark.parametrize("name", ["gptoss", "qwen2_5"])
def test_tools_that_the_template_takes_get_transformers_tokens(marked_for, name):
    """Stored state must still hit. gpt-oss's template shows this array as `any[]` by choice."""
    marked = marked_for(name)
    fields = {key: {"type": "string"} for key in ("content", "status", "active_form", "priority")}
    todos = {"type": "array", "items": {"type": "object", "properties": fields}}
    messages = [{"role": "user", "content": "Hi"}]
    tools = [tool("plan", todos)]
    assert marked.ids(messages, tools) == marked.hf_ids(messages, tools)

    grammar = {"syntax": "regex", "definition": "a+"}
    custom = {"type": "custom", "custom": {"name": "f", "format": {"grammar": grammar}}}
    text = {"input": {"type": "string"}}
    function = {
        "name": "f",
        "description": "The input's regex grammar:\na+",
        "parameters": {"type": "object", "properties": text, "required": ["input"]},
    }
    plain = {"type": "function", "function": function}
    assert marked.ids(messages, [custom]) == marked.hf_ids(messages, [plain])


def test_a_later_system_message_is_given_no_false_date(tmp_path):
    source = (
        "<|im_start|>system\n{{ strftime_now('%d %B %Y') }}"
        "{% for m in messages if m.role == 'system' %} {{ m.content }}{% endfor %}<|im_end|>"
        "{% for m in messages if m.role != 'system' %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    template = Marked(tmp_path, source).template
    text = template.render(template.adapt(Conversation((USER, Message("system", ("Note",))))))
    assert text.endswith("Hi<|im_end|><|im_start|>user\nNote<|im_end|><|im_start|>assistant\n")


def published_templates(package):
    if package == "trl":
        folder = Path(distribution("trl").locate_file("trl/chat_templates"))
    else:
        folder = llama_cpp.source() / "models" / "templates"
    skipped = (*NOT_FOR_CHAT, "_training")
    files = sorted(folder.glob("*.jinja"))
    return [file for file in files if not any(word in file.name for word in skipped)]


@pytest.mark.slow
@pytest.mark.parametrize("package", ["llama.cpp", "trl"])
def test_every_published_template(tmp_path, package):
    files = published_templates(package)
    assert len(files) > 70
    spellings = {marker for file in files for marker in markers_of(file.read_text())}
    tokenizer = Marked(tmp_path, "smollm2", more=spellings).tokenizer
    for file in files:
        print(file.name)
        template = Template(tmp_path, tokenizer, chat_template=file)
        check_histories(template, range(100, 112), MOVES_THE_SYSTEM_PROMPT not in file.name)
        check_schemas(template)
        check_prefills(template)
        check_efforts(template)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("Kimi-K2-Thinking", 'functions.read:1<|tool_call_argument_begin|>{"path": "b"}'),
        ("Kimi-K2-Instruct", "## Return of functions.read:1\nSecond"),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", 'read\n```json\n{"path": "b"}\n```'),
        ("llama-cpp-deepseek-r1", "Next.<\uff5ctool▁calls▁begin\uff5c>"),
        ("meetkai-functionary-medium-v3.2", '>>>read\n{"path": "b"}'),
        ("mistralai-Mistral-Nemo-Instruct-2407", 'Next.[TOOL_CALLS][{"name": "read"'),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Hm.[/THINK]Next.[TOOL_CALLS]read"),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", 'Next.<tool_call>\n{"name": "read"'),
        ("LFM2.5-Instruct", 'Next.<|tool_call_start|>[read(path="b")]<|tool_call_end|>'),
        ("ibm-granite-granite-3.3-2B-Instruct", '<|tool_call|>[{"name": "read", "arguments"'),
        ("fireworks-ai-llama-3-firefunction-v2", '"name": "write"'),
    ],
)
def test_a_call_is_shown_as_the_model_writes_it(tmp_path, name, shown):
    source = (llama_cpp.source() / "models" / "templates" / f"{name}.jinja").read_text()
    template = Marked(tmp_path, source).template
    messages = (
        USER,
        Message("assistant", ("",), None, (ToolCall("read", {"path": "a"}, "call_" + "a" * 24),)),
        Message("tool", ("First",), tool_call_id="call_" + "a" * 24),
        Message("assistant", ("Next.",), "Hm.", (ToolCall("read", {"path": "b"}, "call_b"),)),
        Message("tool", ("Second",), tool_call_id="call_b"),
    )
    assert shown in template.render(template.adapt(Conversation(messages, TOOLS)))

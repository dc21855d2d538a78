import json

import pytest
from serving import TOOLS, Writer, save_tokenizer, shared, trl_template

from warmturn.chat.conversation import Conversation, Message
from warmturn.chat.prompt.sampling_defaults import default_sampling
from warmturn.chat.prompt.template import Template
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.core.request import Sampling
from warmturn.errors import ContextOverflowError, ModelError, RequestError

USER = {"role": "user", "content": "Hi"}


@pytest.mark.parametrize(
    "template", ["llama3_1", "qwen3", "qwen3_5_think", "gptoss", "lfm2_2_5_v2", "nemotron_3_nano"]
)
def test_the_prompt_is_the_one_that_transformers_builds(chat_for, template):
    chat = chat_for(template)
    call, result = Writer().tool_round()
    sent = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        USER,
        {**call, "content": None, "reasoning_content": None, "reasoning": "Hmm."},
        result,
    ]
    plain = json.loads(json.dumps(call)) | {"content": "", "reasoning_content": "Hmm."}
    function = plain["tool_calls"][0]["function"]
    function["arguments"] = json.loads(function["arguments"])
    wanted = chat.tokenizer.hf_tokenizer.apply_chat_template(
        [{"role": "system", "content": "Be brief."}, USER, plain, result],
        tools=TOOLS,
        add_generation_prompt=True,
        enable_thinking=False,
        return_dict=False,
    )
    assert chat.tokens(sent, TOOLS, enable_thinking=False) == wanted
    assert wanted.count(1) <= 1


@pytest.mark.parametrize("template", ["smollm2", "qwen3_5_think", "gptoss", "gemma3", "llama3_1"])
def test_no_system_message_or_text_part_is_lost(chat_for, template):
    parts = [{"type": "text", "text": text} for text in ("Second", "Third")]
    messages = [{"role": "system", "content": c} for c in ("First", parts)] + [USER]
    text = chat_for(template).text(messages, [{"type": "function", "function": {"name": "f"}}])
    assert text.index("First") < text.index("Second") < text.index("Third")


@pytest.mark.parametrize(
    ("messages", "variables", "cause"),
    [
        ([{**USER, "role": "wizard"}], {}, "messages.0.role"),
        ([USER], {"chat_template": "{{ 1 }}"}, "cannot set chat_template"),
    ],
)
def test_refusals_name_the_cause(chat_for, messages, variables, cause):
    with pytest.raises(RequestError, match=cause):
        chat_for("gemma3").tokens(messages, **variables)


def test_a_template_may_be_missing_or_with_the_processor(tmp_path):
    save_tokenizer(tmp_path, None)
    tokenizer = Tokenizer(tmp_path)
    conversation = Conversation((Message("user", ("Hi",)),))
    with pytest.raises(RequestError, match=r"no chat template.*--chat-template"):
        Template(tmp_path, tokenizer).adapt(conversation)
    stored = {"chat_template": trl_template("gemma3")}
    (tmp_path / "chat_template.json").write_text(json.dumps(stored))
    assert Template(tmp_path, tokenizer).render(conversation).startswith("<s><start_of_turn>user")


def test_a_raw_prompt_has_one_bos(chat_for):
    encode = chat_for("gemma3").tokenizer.encode_raw
    assert encode("file", 9)[0] == 1
    assert encode("<s>file", 9).tolist() == encode("file", 9).tolist()


def test_a_huge_prompt_is_refused_with_about_its_length(chat_for):
    with pytest.raises(ContextOverflowError) as caught:
        chat_for("gemma3").tokenizer.encode(" file" * 3_000_000, 4096)
    assert caught.value.tokens == pytest.approx(3_000_000, rel=0.01)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text"])
def test_a_folder_without_a_tokenizer_is_refused(tmp_path, family):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    with pytest.raises(ModelError, match="tokenizer"):
        Tokenizer(tmp_path)


def test_defaults_come_from_the_generation_config(chat_for, tmp_path):
    stored = {"temperature": 0.6, "top_k": 20, "top_p": None, "eos_token_id": [7, 8]}
    (tmp_path / "generation_config.json").write_text(json.dumps(stored))
    wanted = Sampling(temperature=0.6, top_k=20, stop_tokens=frozenset({2, 7, 8}))
    assert default_sampling(tmp_path, chat_for("gemma3").tokenizer) == wanted


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize(
    "template", ["smollm2", "llama3_1", "qwen3", "qwen3_5_think", "gptoss", "gemma3", "lfm2_2_5_v2"]
)
def test_a_mid_conversation_system_message_only_adds_a_turn(chat_for, template, role):
    chat, write = chat_for(template), Writer()
    calls = [] if template == "gemma3" else write.tool_round() + write.tool_round()
    messages = [write.say("system"), write.say("user"), write.say("assistant"), USER, *calls]
    plain = chat.text(messages, TOOLS)
    for place in range(2, len(messages) + 1):
        inserted = {"role": role, "content": "Inserted"}
        text = chat.text([*messages[:place], inserted, *messages[place:]], TOOLS)
        head, tail = text.split("Inserted")
        assert shared(head, plain) + shared(tail[::-1], plain[::-1]) >= len(plain)
        assert messages[place - 1].get("content", "") in head
        assert all(message.get("content", "") in tail for message in messages[place + 1 :])


def test_a_template_saved_on_windows_gives_the_same_prompt(tmp_path):
    def prompt():
        template = Template(tmp_path, Tokenizer(tmp_path))
        return str(template.render(Conversation((Message("user", ("Hi",)),))))

    save_tokenizer(tmp_path, "qwen3")
    expected = prompt()
    file = tmp_path / "chat_template.jinja"
    file.write_text(trl_template("qwen3"), "utf-8-sig", newline="\r\n")
    assert prompt() == expected

"""Any reply of ours can be sent back, in every dialect and on every kind of template."""

import random

import pytest
from dialects import DIALECTS, Chat, Messages
from replies import Model
from scripted import qwen_reply, scripted
from serving import TOOLS, Writer, live_server, save_model

from warmturn.chat.conversation import Message, ToolCall

KEEPS_ALL = ["glm4_7", "deepseekv4_1_flash", "mistral_large_4", "lfm2_2_5_v3", "nemotron_3_nano"]
OTHERS = ["qwen3_8", "gptoss", "gemma4_v5", "llama3_1", "gemma3", "lfm2", "deepseekv3"]


def damaged(text, rng):
    """Return the text whole, cut, with a hole in it, or with a piece of it doubled."""
    start = rng.randrange(len(text))
    end = start + rng.choice([1, 12, 40])
    return rng.choice([text, text[:start], text[:start] + text[end:], text[:end] + text[start:]])


@pytest.mark.slow
@pytest.mark.parametrize("template", [*KEEPS_ALL, *OTHERS])
def test_any_reply_can_be_sent_back(tmp_path, template):
    rng, write = random.Random(template), Writer(template)
    model = save_model(tmp_path / "model", "llama", template)
    writer = Model(tmp_path / "writer", template, special_tags=False)

    def reply():
        calls = (ToolCall("read_file", {"path": write.text(rng.choice([1, 40]))}, "call12345"),)
        return writer.written(Message("assistant", (write.text(5),), write.text(5), calls))

    with live_server(model.folder) as live, scripted(model) as script:
        for dialect in DIALECTS:
            api = dialect(live)
            messages = [write.say("user")]
            if template in KEEPS_ALL:
                script.reply = reply()
                first = api.ask(messages, TOOLS)
                assert [name for _, name, _ in first.calls] == ["read_file"]
                second = api.ask(messages, TOOLS, then=first.echo + api.results(first.calls, "ok"))
                assert len(script.check()) == second.prompt
                assert second.cached > first.prompt
            history = []
            for _ in range(6):
                script.reply = damaged(reply(), rng)
                # OpenAI's helper for streams makes every tool strict, and parses their calls.
                stream = dialect is not Chat and rng.random() < 0.5
                last = api.ask(messages, TOOLS, stream, then=history)
                history += last.echo + api.results(last.calls, "ok") if last.calls else last.echo
                history.append({"role": "user", "content": write.text(3)})
            api.ask(messages, TOOLS, then=history)
            script.check()


@pytest.mark.parametrize(
    ("dialect", "budget"),
    [
        (Messages, {"thinking": {"type": "enabled", "budget_tokens": 20}}),
        (Chat, {"extra_body": {"thinking_token_budget": 20}}),
    ],
)
def test_reasoning_is_closed_at_its_budget(live, model, script, write, dialect, budget):
    script.reply = qwen_reply("file" + " file" * 29, "Done")
    reply = dialect(live).ask([write.say("user")], **budget)
    assert reply.reasoning.split() == ["file"] * 20
    assert reply.text.endswith("Done")


def test_a_strict_tool_gets_arguments_that_fit(live, script, write):
    parameters = {"type": "object", "properties": {"path": {"enum": ["a"]}}, "required": ["path"]}
    script.reply = qwen_reply("Hm", "", [("read_file", {"path": "b"})])
    for strict, wanted in ((False, "b"), (True, "a")):
        function = {"name": "read_file", "parameters": parameters, "strict": strict}
        reply = Chat(live).ask([write.say("user")], [{"type": "function", "function": function}])
        assert [arguments for *_, arguments in reply.calls] == [{"path": wanted}]


def test_a_raw_prompt_that_is_not_whole_unicode_is_refused(live):
    for path in ("/v1/completions", "/tokenize"):
        response = live.http.post(path, content=rb'{"prompt": "a\ud83d"}')
        assert response.status_code == 400
        assert "Unicode" in response.json()["error"]["message"]


def test_an_effort_of_none_is_the_lowest_where_reasoning_cannot_be_turned_off(tmp_path):
    model = save_model(tmp_path, "llama", "gptoss")
    with live_server(model.folder) as live, scripted(model, "Hi") as script:
        Chat(live).ask([{"role": "user", "content": "Hi"}], reasoning_effort="none")
    assert "Reasoning: low" in script.seen[0].text

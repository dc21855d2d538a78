"""Histories that had to be adapted: the logits are those of transformers, and the cache hits."""

from contextlib import contextmanager
from datetime import datetime
from importlib.metadata import distribution
from types import SimpleNamespace

import pytest
from odd_histories import TOOLS
from serving import live_server
from transformers.utils import chat_template_utils


@contextmanager
def serving(model, template, **settings):
    file = distribution("trl").locate_file(f"trl/chat_templates/{template}.jinja")
    with live_server(model.folder, chat_template=file, **settings) as live:
        yield live


def ask(live, messages, tools=TOOLS, **more):
    create = live.client.chat.completions.create
    reply = create(model="m", messages=messages, tools=tools, extra_body=more)
    usage = reply.usage
    return SimpleNamespace(
        message=reply.choices[0].message.model_dump(exclude_none=True),
        prompt=usage.prompt_tokens,
        completion=usage.completion_tokens,
        cached=usage.prompt_tokens_details.cached_tokens,
        changed=usage.cache_explanation["changed"],
    )


@pytest.fixture
def set_day(monkeypatch):
    def set_day(day):
        clock = SimpleNamespace(now=lambda: datetime(2031, 3, day))
        monkeypatch.setattr(chat_template_utils, "datetime", clock)

    set_day(1)
    return set_day


def test_reasoning_a_preamble_and_a_call_are_sent_back(model, script, write):
    script.reply = (
        f"<|channel|>analysis<|message|>{write.text(30)}<|end|>"
        f"<|start|>assistant<|channel|>commentary<|message|>{write.text(30)}<|end|>"
        '<|start|>assistant to=functions.read<|channel|>commentary json<|message|>{"path": "a"}'
    )
    messages = [write.say("user")]
    with serving(model, "gptoss") as live:
        first = ask(live, messages)
        written = script.seen[-1].text + script.reply
        [call] = first.message["tool_calls"]
        messages += [first.message, {**write.say("tool"), "tool_call_id": call["id"]}]
        second = ask(live, messages)
    script.check()
    assert script.seen[-1].text.startswith(written)
    assert second.cached >= first.prompt + 60


def test_an_edit_to_one_of_two_joined_messages_is_traced(model, script, write):
    script.reply = "Done"
    messages = [write.say("system"), write.say("user", 40), write.say("user", 40)]
    with serving(model, "gemma3") as live:
        first = ask(live, messages)
        messages += [first.message, *write.tool_round(), write.say("user")]
        assert ask(live, messages).cached >= first.prompt - 2
        script.check()
        content = messages[2]["content"]
        at = content.index(" ", 25)
        messages[2] = {**messages[2], "content": f"{content[:at]}, edited{content[at:]}"}
        changed = ask(live, messages).changed
    script.check()
    assert (changed["message"], changed["offset"], changed.get("advice")) == (2, at, None)


@pytest.mark.parametrize("template", ["gptoss", "llama3_2"])
def test_a_new_day_and_a_new_order_of_tools_are_named(model, script, write, set_day, template):
    messages = [write.say("system", 30), write.say("user", 40)]
    with serving(model, template) as live:
        ask(live, messages)
        set_day(2)
        messages += write.tool_round()
        changed = ask(live, messages).changed
        assert changed["part"] == "template"
        assert "date" in changed["advice"] and "--stable-prompts" in changed["advice"]
        changed = ask(live, messages, TOOLS[::-1]).changed
        assert changed["part"] == "tools"
        assert "order" in changed["advice"] and "--stable-prompts" in changed["advice"]
        changed = ask(live, messages, TOOLS[1:]).changed
        assert (changed["part"], changed.get("advice")) == ("tools", None)


def test_stable_prompts_hit_on_a_new_day_after_a_restart(model, script, write, set_day, tmp_path):
    messages = [write.say("system", 30), write.say("user", 200)]
    settings = {"stable_prompts": True, "disk_cache": 1 << 28, "cache_dir": tmp_path}
    with serving(model, "gptoss", **settings) as live:
        first = ask(live, messages)
    set_day(2)
    with serving(model, "gptoss", **settings) as live:
        second = ask(live, messages + write.tool_round(), TOOLS[::-1])
    script.check()
    assert second.cached >= first.prompt - 2 and "Current date: unknown" in script.seen[-1].text


def test_a_continued_reply_hits_when_it_is_sent_back_whole(live, script, write):
    begun = {"role": "assistant", "reasoning_content": "Hmm", "content": write.text(20)}
    messages = [write.say("user", 40)]
    script.reply = " " + write.text(10)
    first = ask(live, [*messages, begun], continue_final_message=True, add_generation_prompt=False)
    script.check()
    assert script.seen[-1].text.endswith(begun["content"])
    call, result = write.tool_round()
    whole = {**call, **begun, "content": begun["content"] + script.reply}
    second = ask(live, [*messages, whole, result])
    script.check()
    assert second.cached >= first.prompt - 2 and second.changed is None

"""Histories as clients send them. Each test checks the logits against transformers, and the hit."""

import anthropic
import openai
import pytest
from dialects import DIALECTS, Chat, Messages
from scripted import qwen_reply
from serving import TOOLS, live_server, prompt_ids, shared

from warmturn.server.access import Access


def attributed(number, text):
    line = f"x-anthropic-billing-header: cc_version=2.1.{number}; cc_entrypoint=cli;"
    return [{"type": "text", "text": part} for part in (line, text)]


@pytest.mark.parametrize("stream", [False, True])
def test_reported_hits_are_the_work_skipped(api, live, script, write, stream, monkeypatch):
    scheduler, messages, steps = live.service.engine._loop.scheduler, [write.say("user", 60)], []
    complete = scheduler.update

    def count(step, now):
        steps.extend(step)
        return complete(step, now)

    monkeypatch.setattr(scheduler, "update", count)
    script.reply = ""
    for repeated in (False, True):
        steps.clear()
        reply = api.ask(messages, stream=stream)
        # Idle prefill needs no logits.
        (sequence,) = [work.sequence for work in steps if work.span.logits]
        computed = sum(len(work.span.tokens) for work in steps if work.sequence is sequence)
        assert reply.prompt - reply.cached == computed == sum(reply.why["computed"].values())
        assert reply.cached == sum(reply.why["restored"].values())
        assert (computed <= 2) == repeated and len(script.check()) == reply.prompt


@pytest.mark.slow
def test_tenants_share_nothing_on_the_device_or_on_disk(model, script, write, tmp_path):
    histories = {dialect: [write.say("user", 300)] for dialect in DIALECTS}
    access = Access({"key-a": "a", "key-b": "b", "key-c": "c"})

    def ask(api, key):
        api.client = api.client.with_options(api_key=key)
        same = {"extra_headers": {"x-session-id": "s"}, "extra_body": {"cache_salt": api.path}}
        reply = api.ask(histories[type(api)], **same)
        script.check()
        return reply

    for tier, stranger in (("device", "key-b"), ("disk", "key-c")):
        with live_server(model.folder, access, disk_cache=1 << 28, cache_dir=tmp_path) as live:
            for api in (dialect(live) for dialect in DIALECTS):
                if tier == "device":
                    ask(api, "key-a")
                other, own = ask(api, stranger), ask(api, "key-a")
                assert (other.cached, other.why["matched_tokens"]) == (0, 0)
                assert own.why["restored"][tier] >= own.prompt - 2
                with pytest.raises((openai.AuthenticationError, anthropic.AuthenticationError)):
                    ask(api, "wrong")
            for path in ("/v1/messages", "/v1/messages/count_tokens"):
                assert live.http.post(path).json()["error"]["type"] == "authentication_error"
            assert live.http.get("/v1/models").json()["error"]["code"] == "invalid_api_key"


def test_a_request_can_opt_out_of_being_stored(api, script, write):
    messages, salt = [write.say("user", 40)], {"cache_salt": api.path}
    hits = [
        api.ask(messages, extra_body=salt | body, extra_headers=headers).cached
        for body, headers in [
            ({"cache_store": False}, {}),
            ({}, {"x-warmturn-store": "false"}),
            ({"store": False}, {}),
            ({"cache_store": False}, {}),
        ]
    ]
    assert hits[:3] == [0, 0, 0] and hits[3] >= len(script.check()) - 2


@pytest.mark.slow
def test_an_echo_that_differs_costs_at_most_that_reply(api, model, script, write):
    def spelled(text):
        return [model.tokenizer.encode(c, add_special_tokens=False)[0] for c in text]

    messages = [write.say("user", 30)]
    call = ("read_file", {"path": "file", "mode": "read"})
    ending = model.tokenizer.encode(qwen_reply("", "", [call]), add_special_tokens=False)
    script.reply = spelled("file test") + ending
    first = api.ask(messages, TOOLS)
    assert first.reasoning == "file test"
    for arguments, seen in (
        ('{"path": "file", "mode": "read"}', "<parameter=path>\nfile"),
        ('{"mode": "read", "path": "file"}', "read\n</parameter>\n<parameter=path>"),
        ('{"mode": "read", "path": "other"}', "<parameter=path>\nother"),
    ):
        echo, result = write.tool_round()
        echo["reasoning_content"] = first.reasoning
        echo["tool_calls"][0]["function"]["arguments"] = arguments
        reply = api.ask([*messages, echo, result], TOOLS)
        assert script.check() == prompt_ids(model, [*messages, echo, result], TOOLS)
        assert seen in script.seen[-1].text and reply.cached >= first.prompt - 2


def test_the_attribution_line_is_dropped_from_the_system_prompt_only(api, model, script, write):
    system, user = write.say("system", 30), write.say("user")
    for number in range(2):
        reply = api.ask([{**system, "content": attributed(number, system["content"])}, user], TOOLS)
        assert script.check() == prompt_ids(model, [system, user], TOOLS)
    assert reply.cached >= reply.prompt - 2
    api.ask([{**user, "content": attributed(7, "Hi")}])
    assert "x-anthropic-billing-header: cc_version=2.1.7;" in script.seen[-1].text


def test_a_system_message_after_each_tool_result(api, script, write):
    messages, before = [write.say("system"), write.say("user")], []
    for _ in range(3):
        aside = write.say("system")
        messages += [*write.tool_round(), aside]
        reply = api.ask(messages, TOOLS)
        ids = script.check()
        turn = f"</tool_response><|im_end|>\n<|im_start|>system\n{aside['content']}<|im_end|>\n"
        assert script.seen[-1].text.endswith(turn + "<|im_start|>assistant\n<think>\n")
        assert shared(before, ids) == len(before) and reply.cached >= len(before) - 1
        before = ids


def test_both_exceptions_can_be_turned_off(model, script, write):
    user = write.say("user")
    with live_server(model.folder, drop_attribution=False, system_in_place=False) as live:
        Messages(live).ask([{"role": "system", "content": attributed(1, "Hi")}, user])
        assert "x-anthropic-billing-header" in script.seen[-1].text
        with pytest.raises(openai.BadRequestError, match="must be at the beginning"):
            Chat(live).ask([user, write.say("system")])

"""Sessions as agents play them. Each answer is checked against transformers, and so is the hit."""

import pytest
from serving import GREEDY, TOOLS, Writer, greedy, live_server, prompt_ids, save_model, shared
from tiny import WINDOW


def ask(live, model, messages, tools=None, count=2, salt=None, **variables):
    """Return the prompt's tokens, how many were cached, and the reply."""
    reply = live.client.chat.completions.create(
        model="any",
        messages=messages,
        max_tokens=count,
        logprobs=True,
        extra_body={"tools": tools, "chat_template_kwargs": variables, "cache_salt": salt},
        **GREEDY,
    )
    ids = prompt_ids(model, messages, tools, **variables)
    assert reply.usage.prompt_tokens == len(ids)
    found = [token.logprob for token in reply.choices[0].logprobs.content]
    assert found[:2] == pytest.approx(greedy(model, ids, 2)[1], abs=1e-4)
    return ids, reply.usage.prompt_tokens_details.cached_tokens, reply.choices[0].message.content


def test_regenerating_or_replacing_the_last_message_resumes_there(live, model):
    write = Writer(12)
    history = [write.say(role, WINDOW) for role in ("system", "user", "assistant", "user")]
    first, _, _ = ask(live, model, history, count=2 * WINDOW)
    assert ask(live, model, history)[1] >= len(first) - 2
    edited, cached, _ = ask(live, model, [*history[:-1], {"role": "user", "content": "Other"}])
    assert shared(first, edited) - 1 <= cached <= shared(first, edited)


def test_a_follow_up_resumes_where_the_template_drops_reasoning(live, model):
    write = Writer(14)
    messages = [write.say("system"), write.say("user")]
    opening, _, _ = ask(live, model, messages, TOOLS)
    known = len(opening)
    for _ in range(15):
        messages += write.tool_round()
        # Greedy, since a reply that happened to stop would start idle prefill, and a deeper hit.
        usage = live.client.chat.completions.create(
            model="any", messages=messages, tools=TOOLS, max_tokens=2, **GREEDY
        ).usage
        assert usage.prompt_tokens_details.cached_tokens >= known - 1
        known = usage.prompt_tokens
    ids, cached, _ = ask(live, model, [*messages, write.say("assistant"), write.say("user")], TOOLS)
    assert cached == shared(opening, ids) == len(opening) - 2


def test_an_empty_think_block_costs_only_the_last_reply(tmp_path):
    model, write = save_model(tmp_path, "qwen3_5", "qwen3"), Writer(15)
    messages, previous = [write.say("system")], []
    with live_server(model.folder) as live:
        for _ in range(3):
            messages.append(write.say("user"))
            ids, cached, text = ask(live, model, messages, count=4, enable_thinking=False)
            assert cached == shared(previous, ids) == max(len(previous) - 4, 0)
            messages.append({"role": "assistant", "content": "Well " + text})
            previous = ids


def test_a_new_agent_reuses_the_system_prompt_or_the_tools(live, model):
    write = Writer(16)
    system = write.say("system", 40)
    first, _, _ = ask(live, model, [system, write.say("user")], TOOLS)
    for opening in (system, {"role": "system", "content": "Other"}):
        ids, cached, _ = ask(live, model, [opening, {"role": "user", "content": "\nNew"}], TOOLS)
        assert cached >= shared(first, ids) - 2


def test_salts_share_nothing(live, model):
    messages = [Writer(17).say("user", 30)]
    hits = [ask(live, model, messages, salt=salt)[1] for salt in ("a", "b", "a")]
    assert hits[:2] == [0, 0] and hits[2] > 30

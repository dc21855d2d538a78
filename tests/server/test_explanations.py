"""Where a prompt changed, and the history that is computed while the server is idle."""

import time

import pytest
from serving import TOOLS, live_server, prompt_ids

from warmturn.core.request import Cause


def ask(live, messages, tools=TOOLS, **more):
    reply = live.client.chat.completions.create(model="m", messages=messages, tools=tools, **more)
    return reply.choices[0].message, reply.usage


@pytest.fixture
def reports(live):
    seen = []
    live.service.observers.append(seen.append)
    yield seen
    live.service.observers.remove(seen.append)


@pytest.mark.parametrize(("index", "role"), [(0, "system"), (1, "user"), (5, "tool")])
def test_an_edit_is_traced_to_its_message_and_offset(index, role, live, script, write, reports):
    rounds = [message for _ in range(4) for message in write.tool_round()]
    messages = [write.say("system", 40), write.say("user", 40), *rounds]
    ask(live, messages)
    content = messages[index]["content"]
    at = content.index(" ", 25)
    messages[index] = {**messages[index], "content": f"{content[:at]}, edited{content[at:]}"}
    _, usage = ask(live, messages)
    cache = reports[-1].cache
    assert (cache.changed.message, cache.changed.role, cache.changed.offset) == (index, role, at)
    assert cache.computed["changed"] and usage.prompt_tokens_details.cached_tokens
    assert reports[-1].history_id == reports[0].history_id
    script.check()


def test_a_changed_tool_is_named_and_a_new_task_is_no_change(live, script, write, reports):
    tool = {"type": "function", "function": {"name": "run", "description": write.text(20)}}
    messages = [write.say("system", 60), write.say("user", 40)]
    ask(live, messages, [tool, *TOOLS])
    ask(live, [messages[0], write.say("user", 40)], [tool, *TOOLS])
    assert reports[-1].cache.changed is None and reports[-1].history_id != reports[0].history_id
    ask(live, messages, [tool])
    assert reports[-1].cache.changed.part == "tools"


def test_a_session_id_traces_an_edit_to_a_head_that_others_share(live, script, write, reports):
    system, own = write.say("system", 30), write.say("user", 400)
    ask(live, [system, own], extra_headers={"x-session-id": "one"})
    ask(live, [system, write.say("user", 400)], extra_headers={"x-session-id": "two"})
    edited = {**system, "content": system["content"] + " today"}
    ask(live, [edited, own], extra_headers={"x-session-id": "one"})
    assert reports[-1].cache.changed.message == 0
    assert reports[-1].history_id == reports[0].history_id


@pytest.mark.parametrize("idle", [True, False])
def test_a_follow_up_after_a_long_tool_loop_computes_only_its_message(idle, model, script, write):
    rounds = [message for _ in range(15) for message in write.tool_round()]
    messages = [write.say("system"), write.say("user"), *rounds]
    with live_server(model.folder, idle_prefill=idle) as live:
        answer, _ = ask(live, messages)
        messages += [answer.model_dump(exclude_none=True), write.say("user")]
        deadline = time.monotonic() + 60
        while idle and time.monotonic() < deadline:
            status = live.service.engine.status().result()
            if status.ledger.computed[Cause.IDLE] and not status.allocations:
                break
            time.sleep(0.01)
        _, usage = ask(live, messages)
        ahead = live.service.engine.status().result().ledger.computed[Cause.IDLE]
    assert script.check() == prompt_ids(model, messages, TOOLS)
    computed = usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens
    message = len(model.tokenizer.encode(messages[-1]["content"]))
    assert (computed <= message + 8, ahead > 500) == (idle, idle)
    changed = usage.cache_explanation["changed"]
    assert changed is None if idle else changed["part"] == "template"

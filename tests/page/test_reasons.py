"""The sentences that say why a turn was slow."""

import os
import re
import subprocess
import sys

import httpx
from browsing import MARKUP, PHONE, overflows, report_turn, session_row
from playwright.sync_api import expect
from serving import GREEDY, LOOPBACK, TOOLS, Writer

from warmturn.api.results import Change
from warmturn.core.request import Cause


def reasons(page, session):
    """The sentences of a session's last turn."""
    row = session_row(page, session)
    row.locator("summary").click()
    expect(row.locator("table")).to_be_visible()
    return row.locator("tbody tr").last.locator(".reason").all_text_contents()


def test_an_edit_names_the_message_its_cost_and_the_remedy(page, serve):
    url, _ = serve("served")
    writer = Writer()
    first = [writer.say(role, 60) for role in ("system", "user", "assistant", "user")]
    edited = [first[0], {"role": "user", "content": "Edited. " + first[1]["content"]}, *first[2:]]
    for messages in (first, edited):
        body = {"messages": messages, "max_tokens": 2, "prompt_cache_key": "edit", **GREEDY}
        reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=60, **LOOPBACK).json()
    why = reply["usage"]["cache_explanation"]
    assert why["changed"]["message"] == 1

    page.goto(url)
    cost = why["computed"]["changed"] + why["computed"].get("no_snapshot", 0)
    sentence = re.compile(
        rf"Message 2 \(user\) changed at its start, so {cost} tokens had to be computed.*, "
        r"which took about [\d.]+ m?s\. To avoid it, leave earlier messages as they are"
    )
    expect(page.locator(".miss")).to_contain_text(sentence)
    assert sentence.match(reasons(page, "edit")[0])


def test_every_cause_and_every_change_has_its_own_sentence_and_remedy(page, serve):
    url, server = serve("served")
    changes = {
        "Message 1 (system) changed after 1 character,": Change(5, "message", 0, "system", 1),
        "Message 3 (assistant) changed,": Change(5, "message", 2, "assistant"),
        "Message 4 (tool) changed after 1,200 characters,": Change(5, "message", 3, "tool", 1200),
        "The list of tools changed,": Change(5, "tools"),
        "The messages are the same, but the chat template": Change(5, "template"),
        "The raw prompt changed": Change(5, "prompt"),
    }
    for cause in Cause:
        report_turn(server, f"by {cause}", {str(cause): 2000})
    for number, change in enumerate(changes.values()):
        report_turn(server, f"change {number}", {"changed": 2000}, changed=change)
    report_turn(server, "unknown", {"of_tomorrow": 2000})
    page.goto(url)

    assert "Reload" in reasons(page, "unknown")[0]
    sentences = [reasons(page, f"by {cause}")[0] for cause in Cause]
    assert not any("Reload" in sentence for sentence in sentences)
    for number, beginning in enumerate(changes):
        (sentence,) = reasons(page, f"change {number}")
        assert sentence.startswith(beginning)
        sentences.append(sentence)
    cost = ", so 2,000 tokens had to be computed, which took about 500 ms. "
    causes, remedies = zip(*(sentence.split(cost) for sentence in sentences), strict=True)
    assert len(set(causes)) == len(set(remedies)) == len(sentences)
    assert all(remedy.endswith(".") for remedy in remedies)

    flags = set(re.findall(r"--[a-z-]+", page.evaluate("document.scripts[0].text")))
    command = [sys.executable, "-m", "warmturn", "serve", "--help"]
    usage = subprocess.check_output(command, text=True, env=os.environ | {"COLUMNS": "200"})
    assert {flag for flag in flags if flag not in usage} == {"--soft"}  # that one is a colour


def test_a_change_is_charged_the_way_back_to_its_snapshot(page, serve):
    url, server = serve("served")
    computed = {"no_snapshot": 300, "changed": 500, "new": 200}
    report_turn(server, "edit", computed, changed=Change(5, "message", 1, "user", 40))
    report_turn(server, "routine", {"changed": 9}, changed=Change(5, "template"))
    page.goto(url)
    assert reasons(page, "edit") == [
        "Message 2 (user) changed after 40 characters, so 800 tokens had to be computed (300 of "
        "them between the last snapshot and the change), which took about 400 ms. To avoid it, "
        "leave earlier messages as they are, and add a new one.",
        "200 new tokens had to be computed.",
    ]
    assert "To avoid" not in reasons(page, "routine")[0]


def test_a_turn_that_was_slow_without_a_miss_says_why(page, serve):
    url, server = serve("served")
    report_turn(server, "sets the pace", {"new": 1000}, first_token_seconds=1.0, seconds=1.1)
    report_turn(server, "ordinary", first_token_seconds=0.1)
    late = {"first_token_seconds": 9.0, "seconds": 9.1}
    report_turn(server, "queued", {"evicted": 100}, **late)
    report_turn(server, "loaded", restored={"device": 5, "disk": 9000}, **late)
    even = {"completion_tokens": 101, "token_gaps": (0.2,) * 100, "seconds": 20.5}
    report_turn(server, "wordy", **even)
    report_turn(server, "paused", token_gaps=(0.05, 7.0), seconds=7.55)
    nothing = {"first_token_seconds": None, "completion_tokens": 0, "token_gaps": ()}
    report_turn(server, "gave up", {"evicted": 300}, outcome="cancelled", seconds=30, **nothing)
    page.goto(url)

    assert reasons(page, "ordinary") == ["20 new tokens had to be computed."]
    miss, wait = reasons(page, "queued")
    assert "which took about 100 ms" in miss  # the wait is not blamed on the miss
    assert wait.startswith("The first token took 9.0 s") and "--max-running" in wait
    assert "loaded 9,000 tokens from the disk cache" in reasons(page, "loaded")[1]
    assert "101 tokens took 20.0 s, at 200 ms a token. To shorten" in reasons(page, "wordy")[1]
    _, pause = reasons(page, "paused")
    assert "stood still for 7.0 s" in pause and "--step-tokens" in pause
    miss, cancel = reasons(page, "gave up")
    assert "300 tokens had to be computed. To avoid" in miss
    assert "cancelled after 30.0 s, before its first token" in cancel


def test_advice_and_adaptations_are_shown_as_text(page, serve):
    url, server = serve("served")
    advice = f"The tools came in another order: use `--stable-prompts` {MARKUP}"
    adaptations = ("An image was replaced by a placeholder.", MARKUP * 3)
    change = Change(5, "tools", advice=advice)
    report_turn(server, "advised", {"changed": 900}, changed=change, adaptations=adaptations)
    page.set_viewport_size(PHONE)
    page.goto(url)
    expect(page.locator(".miss")).to_contain_text(advice)
    miss, *adapted = reasons(page, "advised")
    assert miss.startswith("The list of tools changed") and miss.endswith(advice)
    assert adapted == [f"Adapted: {note}" for note in adaptations]
    assert page.locator("img, u").count() == 0 and not overflows(page)


def test_real_advice_and_adaptations_reach_the_page_and_the_log(page, serve, caplog):
    caplog.set_level("INFO", "warmturn.requests")
    url, _ = serve("served")
    other = {"type": "function", "function": TOOLS[0]["function"] | {"name": "write_file"}}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    call, result = Writer().tool_round()
    messages = [Writer().say("user"), call, result | {"content": [image]}]
    for tools in ([*TOOLS, other], [other, *TOOLS]):
        body = {"messages": messages, "tools": tools, "max_tokens": 1, "prompt_cache_key": "real"}
        reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=60, **LOOPBACK)
        reply.raise_for_status()
    page.goto(url)
    sentences = reasons(page, "real")
    assert sentences[0].startswith("The list of tools changed")
    assert "--stable-prompts" in sentences[0]
    assert any(text.startswith("Adapted:") and "image" in text.lower() for text in sentences)
    assert re.search(r' \| adapted ".+" \| advice ".*--stable-prompts', caplog.text)

"""What the log and the page's data say of a turn, and under which session."""

import json
import random
from dataclasses import replace

import pytest

from warmturn.api.caller import Caller
from warmturn.api.report import Report
from warmturn.api.results import Change, Explanation
from warmturn.server.hints import read_caller
from warmturn.server.watch.dashboard import Dashboard, page_json
from warmturn.server.watch.request_log import describe

PLAIN = Explanation(90, {"disk": 80}, {"changed": 20}, Change(90, "message", 3, "user", 7))
REPORT = Report(Caller("ann", "s"), 5, 0, 1.5, "stop", 100, 3, PLAIN, 0.25, (0.01, 0.03))


def annotated(advice, adaptations):
    cache = replace(PLAIN, changed=replace(PLAIN.changed, advice=advice))
    return replace(REPORT, cache=cache, adaptations=adaptations)


def test_adaptations_and_advice_follow_the_usual_line():
    report = annotated("Use --stable-prompts", ("An image is a placeholder", "Effort is lower"))
    assert describe(report) == describe(REPORT) + (
        ' | adapted "An image is a placeholder", "Effort is lower" | advice "Use --stable-prompts"'
    )
    assert "adapted" not in describe(replace(report, repeat=True))


def test_adaptations_and_advice_are_inert_and_bounded():
    note = "x\r\n\x1b[2J\u202e" + "y" * 10_000
    report = annotated(note, (note,) * 100)
    line = describe(report)
    assert line.isascii() and line.isprintable() and len(line) < 7000 and "and 88 more" in line
    dashboard = Dashboard()
    dashboard.observe(report)
    assert len(json.dumps(dashboard.view("ann")["sessions"])) < 7000


def test_a_turn_is_timed_by_its_own_tenants_best_pace():
    dashboard = Dashboard()
    dashboard.observe(replace(REPORT, caller=Caller("bo", "s"), first_token_seconds=0.001))
    for seconds in (2.0, 0.5, None, 9.0):
        dashboard.observe(replace(REPORT, first_token_seconds=seconds))
    turns = dashboard.view("ann")["sessions"][0]["turns"]
    assert [turn["best_prefill"] for turn in turns] == [2.0, 0.5, None, 0.5]
    assert turns[0]["change"]["message"] == 3 and turns[0]["changed"].startswith("message 3")


def session_from_header(data):
    return read_caller("", {"x-session-id": data.decode("latin-1")}, {}).session


@pytest.mark.parametrize("seed", range(20))
def test_an_id_is_one_session_in_a_header_and_in_the_body(seed):
    generator = random.Random(seed)
    session = "".join(generator.choices("a-é修🔥שÃ©", k=generator.choice([1, 9, 100, 300])))
    from_body = read_caller("", {}, {"prompt_cache_key": session}).session
    assert session_from_header(session.encode()) == from_body
    assert from_body[:100] == session[:100]


def test_a_header_in_latin_1_keeps_its_letters():
    assert session_from_header("café-à".encode("latin-1")) == "café-à"


@pytest.mark.parametrize("length", [1, 300])
def test_an_id_that_was_cut_inside_an_emoji_is_served(length):
    caller = read_caller("", {}, {"prompt_cache_key": "x" * length + "\ud83d"})
    dashboard = Dashboard()
    dashboard.observe(replace(REPORT, caller=caller))
    (session,) = json.loads(page_json(dashboard.view(""), None).encode())["sessions"]
    assert session["name"].startswith("x")

import asyncio
import logging
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace

import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families
from serving import GREEDY, Writer

from warmturn.api.caller import Caller
from warmturn.api.report import Report
from warmturn.api.results import Change, Explanation
from warmturn.api.service import Service
from warmturn.server.access import Access
from warmturn.server.app import create_app
from warmturn.server.watch import dashboard
from warmturn.server.watch.request_log import describe
from warmturn.server.watch.status_poller import StatusPoller
from warmturn.settings import Settings

CACHE = Explanation(90, {"disk": 80}, {"changed": 20}, Change(90, "message", 3, "user", 7))
REPORT = Report(Caller("ann", "s"), 5, 0, 1.5, "stop", 100, 3, CACHE, 0.25, (0.01, 0.03))


@pytest.fixture
def http(model):
    settings = Settings(
        device="cpu", dtype="float32", device_cache=64 << 20, disk_cache=0, idle_prefill=False
    )
    access = Access({"key-a": "ann", "key-b": "bo"}, "key-m")
    with (
        closing(Service(model.folder, settings)) as service,
        TestClient(create_app(service, "served", access)) as client,
    ):
        yield client


def get(http, path, key):
    return http.get(path, headers={"x-api-key": key})


def chat(http, key, messages, **more):
    body = {"messages": messages, "max_tokens": 4, **GREEDY, **more}
    headers = {"x-api-key": key, "x-session-id": "work"}
    return http.post("/v1/chat/completions", json=body, headers=headers).json()["usage"]


def test_log_metrics_and_page_agree_with_the_replies(http, caplog):
    caplog.set_level(logging.INFO, "warmturn")
    writer = Writer()
    messages = [writer.say(role, 60) for role in ("system", "user", "assistant", "user")]
    edited = [*messages[:3], {"role": "user", "content": "Edited. " + messages[3]["content"]}]
    usages = [chat(http, "key-a", one) for one in (messages, messages, edited)]
    prompts = [usage["prompt_tokens"] for usage in usages]
    cached = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
    assert cached[0] == 0 < cached[2] < cached[1]

    families = text_string_to_metric_families(get(http, "/metrics", "key-m").text)
    series = {
        (sample.name.removeprefix("warmturn_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    computed = sum(value for key, value in series.items() if key[0] == "computed_tokens_total")
    assert series["restored_tokens_total", "device"] == sum(cached) == sum(prompts) - computed
    assert series["computed_tokens_total", "changed"] > 0
    assert series["time_to_first_token_seconds_count",] == series["replies_total", "length"] == 3
    assert series["inter_token_seconds_count",] == 9
    assert series["cache_bytes", "recurrent", "device"] > 0 == series["leases",]
    assert not any("ann" in key for key in series)

    page = get(http, "/page.json", "key-a").json()
    (session,) = page["sessions"]
    assert [sum(turn["restored"].values()) for turn in session["turns"]] == cached
    assert page["misses"][0]["turn"]["changed"].startswith("message 3 (user) at character 0")

    lines = [record.getMessage() for record in caplog.records if record.name.endswith("requests")]
    assert len(lines) == 3 and "key-a" not in caplog.text
    assert f"restored {cached[2]} (device" in lines[2] and "changed in message 3" in lines[2]


def test_the_page_says_nothing_of_another_tenant(http):
    chat(http, "key-b", [Writer().say("user", 60)])
    before = get(http, "/page.json", "key-b").json()
    chat(http, "key-a", [Writer().say("user", 60)])
    assert get(http, "/page.json", "key-b").json() == before
    own = get(http, "/page.json", "key-a").json()
    assert (own["requests"], own["restored"], own["sessions"][0]["id"]) == (1, {}, 1)
    assert own["tiers"] == before["tiers"] and own["tiers"][0]["held"]["full"] > 0
    assert get(http, "/page.json", "key-m").status_code == 401
    assert get(http, "/metrics", "key-a").status_code == 401


def test_the_line_is_readable_and_inert():
    assert describe(REPORT) == (
        'history 5, tenant "ann", session "s" | prompt 100, matched 90, restored 80 (disk 80), '
        "computed 20 (changed 20), changed in message 3 (user) at character 7, token 90 | "
        "reply 3 (stop), first token 0.25 s, 20 ms a token, 1.50 s in all"
    )
    line = describe(replace(REPORT, caller=Caller(session='"\r\n\x1b[2J\x7f\u202e\ud800' * 999)))
    assert line.isascii() and line.isprintable() and len(line) < 600


def test_the_dashboard_is_bounded_and_forgets_what_opted_out():
    seen = dashboard.Dashboard()
    for number in range(1000):
        seen.observe(replace(REPORT, caller=Caller("ann", str(min(number, 500)))))
    seen.observe(replace(REPORT, caller=Caller("ann", "private", cacheable=False)))
    view = seen.view("ann")
    assert (view["requests"], len(view["sessions"])) == (1001, dashboard.MAX_SESSIONS)
    latest = view["sessions"][0]
    assert (latest["name"], latest["count"], len(latest["turns"])) == (
        "500",
        500,
        dashboard.MAX_TURNS,
    )
    assert "private" not in dashboard.page_json(view, None)


def test_a_busy_engine_gives_its_last_status_and_is_asked_once():
    asked = []

    async def poll():
        poller = StatusPoller(lambda tenant: asked.append(Future()) or asked[-1], timeout=0.01)
        assert [await poller.latest(None) for _ in range(3)] == [None] * 3 and len(asked) == 1
        asked[0].set_result("first")
        assert await poller.latest(None) == "first"
        asked[1].set_exception(RuntimeError("stopped"))
        assert await poller.latest(None) == "first"

    asyncio.run(poll())

"""The page when the server stops, hangs or comes back."""

import re
import threading
from datetime import datetime

from browsing import PHONE, overflows, report_turn, session_row, update
from playwright.sync_api import expect


def expect_stale(page, cause):
    warning = page.get_by_role("alert").filter(has_text="stale")
    expect(warning).to_contain_text(cause)
    expect(warning).to_be_in_viewport()
    expect(page.locator("#totals")).to_have_css("filter", "grayscale(1)")
    assert page.title().startswith("Stale")
    return re.search(r"they are from (\d\d:\d\d:\d\d)", warning.text_content())[1]


def expect_live(page):
    expect(page.get_by_role("status")).to_have_text("Live")
    expect(page.locator("#stale")).to_be_hidden()
    expect(page.locator("#totals")).to_have_css("filter", "none")
    assert not page.title().startswith("Stale")


def test_a_stopped_server_leaves_dated_figures_and_a_new_one_replaces_them(page, serve):
    url, server = serve("first")
    report_turn(server, "before", {"evicted": 900})
    page.set_viewport_size(PHONE)
    page.clock.set_fixed_time(datetime.now().replace(hour=9, minute=30, second=5))
    page.goto(url)
    expect_live(page)
    page.locator("summary").click()
    server.should_exit = True
    server.thread.join()

    page.clock.set_fixed_time(datetime.now().replace(hour=11))
    update(page)
    assert expect_stale(page, "has stopped") == "09:30:05"
    expect(page.get_by_role("status")).to_have_text("Not updating since 09:30:05")
    expect(session_row(page, "before").locator("table")).to_be_visible()
    assert not overflows(page)

    _, server = serve("second", port=int(url.rpartition(":")[2]))
    report_turn(server, "after")  # it has the number and the count of turns that "before" had
    expect(page.locator(".session .name")).to_have_text(["after"])
    expect_live(page)
    expect(page.locator("#model")).to_have_text("second")
    expect(page.locator(".miss")).to_have_count(0)


def test_a_server_that_does_not_answer_or_a_proxys_error_is_stale(page, serve):
    url, server = serve("served")
    report_turn(server, "open")
    page.goto(url)
    page.locator("summary").click()
    unanswered = []
    page.route("**/page.json", lambda route: unanswered.append(route))
    since = expect_stale(page, "does not answer")
    page.route("**/page.json", lambda route: route.fulfill(status=502, body="Bad gateway"))
    assert expect_stale(page, "status 502") == since
    page.unroute_all()
    expect_live(page)
    expect(page.locator("table")).to_be_visible()


def test_an_engine_that_hangs_behind_a_live_port_is_stale(page, serve):
    url, server = serve("served")
    report_turn(server, "open")
    page.goto(url)
    expect_live(page)
    released = threading.Event()
    server._service.engine._inbox.put(released.wait)
    try:
        expect_stale(page, "has hung")
    finally:
        released.set()
    expect_live(page)


def test_a_failed_engine_is_stale_while_its_port_still_answers(page, serve, monkeypatch):
    url, server = serve("served")
    report_turn(server, "open")
    page.goto(url)
    expect_live(page)
    monkeypatch.setattr("warmturn.server.run.FAILURE_NOTICE_SECONDS", 600)
    monkeypatch.setattr(type(server._service), "failure", "a tenant's own words")
    update(page)
    expect_stale(page, "engine has failed")
    assert "own words" not in page.content()

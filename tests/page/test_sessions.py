"""Watching many sessions, and going from a miss to its turn."""

import httpx
import pytest
from browsing import MARKUP, PHONE, overflows, report_turn, session_row, update
from playwright.sync_api import expect
from serving import LOOPBACK

from warmturn.server.watch.dashboard import MAX_SESSIONS, MAX_TURNS


@pytest.fixture
def busy(page, serve):
    """A server with the sessions "s0" to "s39", which the page shows from last to first."""
    url, server = serve("served")
    for number in range(MAX_SESSIONS):
        for _ in range(3):
            report_turn(server, f"s{number}")
    page.goto(url)
    expect(page.locator(".session")).to_have_count(MAX_SESSIONS)
    return server


def names(page):
    return page.locator(".session:visible .name").all_text_contents()


def top(locator):
    return locator.bounding_box()["y"]


def expect_picked(page, session, number):
    row = session_row(page, session).locator("tr[aria-current=true]")
    expect(row.get_by_role("cell").first).to_have_text(str(number))
    expect(row).to_be_focused()
    expect(row).to_have_attribute("data-session", session)
    expect(row).to_be_in_viewport(ratio=0.99)
    expect(row).to_contain_text("evicted")
    expect(page.locator("[aria-current=true]")).to_have_count(1)


def test_a_miss_leads_to_its_turn_by_mouse_and_by_keyboard(page, busy):
    report_turn(busy, "s2", {"evicted": 900})
    report_turn(busy, "s2")
    report_turn(busy, "s7", {"evicted": 500})
    update(page)
    page.get_by_role("searchbox").fill("s3")  # which hides both
    page.locator(".miss .reason").first.click()
    expect_picked(page, "s2", 4)

    page.get_by_role("button", name="Connect a client").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    expect(page.get_by_role("button", name="s7, turn 4, 500 tokens")).to_be_focused()
    page.keyboard.press("Enter")
    report_turn(busy, "s7")
    update(page)
    expect_picked(page, "s7", 4)


def test_a_miss_leads_to_a_turn_that_the_server_has_dropped(page, serve):
    url, server = serve("served")
    report_turn(server, "gone", {"evicted": 900})
    for number in range(MAX_SESSIONS):
        report_turn(server, f"s{number}")
    report_turn(server, "long", {"evicted": 500})
    for _ in range(MAX_TURNS + 5):
        report_turn(server, "long")
    page.set_viewport_size(PHONE)
    page.goto(url)
    for session, note in (("gone", "no longer kept"), ("long", "Turns 2 to 6 are no longer kept")):
        page.get_by_role("button", name=f"{session}, turn 1").click()
        update(page)
        expect_picked(page, session, 1)
        expect(session_row(page, session)).to_contain_text(note)
    assert not overflows(page)


@pytest.mark.parametrize("size", [{"width": 1280, "height": 720}, PHONE], ids=["desk", "phone"])
def test_updates_disturb_nothing_that_the_reader_is_using(page, busy, size):
    page.set_viewport_size(size)
    before = names(page)
    above, read, pointed = (session_row(page, name) for name in ("s30", "s20", "s19"))
    above.locator("summary").click()
    read.locator("summary").press("Enter")
    read.locator(".reason").first.select_text()
    read.locator("summary").focus()
    pointed.locator("summary").hover()
    selected = page.evaluate("getSelection().toString()")
    assert "20 new tokens" in selected
    place = top(pointed)

    # Rows above grow, the server drops the turn and sessions that are shown, and a miss comes.
    for _ in range(MAX_TURNS):
        report_turn(busy, "s30")
        report_turn(busy, "s20")
    report_turn(busy, "s0", {"evicted": 900})
    for number in range(30):
        report_turn(busy, f"new{number}")
    update(page)

    assert top(pointed) == pytest.approx(place, abs=1)
    expect(pointed).to_contain_text("no longer kept")
    expect(read.locator("summary")).to_be_focused()
    assert page.evaluate("getSelection().toString()") == selected
    expect(above.locator("tbody tr")).to_have_count(3 + MAX_TURNS)
    after = names(page)
    assert after[:-30] == [name for name in before if name in after]
    assert len(after) < MAX_SESSIONS + 10  # forgotten rows that were out of sight have gone
    assert not overflows(page)


def test_the_view_stays_put_with_no_pointer(page, busy):
    page.set_viewport_size(PHONE)
    row = session_row(page, "s10")
    row.scroll_into_view_if_needed()
    place = top(row)
    for number in range(20, 25):
        report_turn(busy, f"s{number}", {"evicted": 900})  # the list of misses grows above
    update(page)
    assert top(row) == pytest.approx(place, abs=1)


def test_the_misses_wait_while_one_is_pointed_at(page, busy):
    report_turn(busy, "s1", {"evicted": 100})
    update(page)
    page.locator(".miss").hover()
    report_turn(busy, "s2", {"evicted": 900})
    update(page)
    expect(page.locator(".miss .name")).to_have_text(["s1"])
    expect(page.locator("#misses-note")).to_contain_text("More when you leave")
    page.mouse.move(0, 0)
    expect(page.locator(".miss .name")).to_have_text(["s2", "s1"])


def test_the_filter_and_the_sort(page, busy):
    search = page.get_by_role("searchbox", name="Filter sessions by id")
    search.press_sequentially("S1")
    report_turn(busy, "s12")
    report_turn(busy, "other")
    update(page)
    expect(search).to_be_focused()
    assert names(page) == [f"s{number}" for number in (*range(19, 9, -1), 1)]
    expect(page.locator("#session-count")).to_have_text("11 of 40 sessions")
    search.fill(".*")
    expect(page.get_by_text("No session's id contains that text")).to_be_visible()
    search.fill("")
    assert names(page)[-1] == "other"
    page.get_by_role("button", name="Sort by latest turn").press("Enter")
    assert names(page)[:3] == ["other", "s12", "s39"]


def test_ids_are_shown_as_they_were_sent(page, serve):
    url, _ = serve("served")
    ids = ["修复-登录", "voilà", "🔥 two  spaces", "שלום-1", "x" * 128, MARKUP]
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    with httpx.Client(base_url=url, timeout=60, **LOOPBACK) as http:
        for session in ids:
            header = {b"x-session-id": session.encode()}
            http.post("/v1/chat/completions", json=body, headers=header)
            http.post("/v1/chat/completions", json=body | {"prompt_cache_key": session})
    page.set_viewport_size(PHONE)
    page.goto(url)
    expect(page.locator(".turn")).to_have_count(2 * len(ids))
    assert page.locator(".session .name").all_inner_texts() == ids[::-1]
    assert page.locator("img, u").count() == 0 and not overflows(page)
    page.get_by_role("searchbox").fill("VOILA\N{COMBINING GRAVE ACCENT}")
    assert names(page) == ["voilà"]


def test_the_parts_have_names_and_roles(page, busy):
    for name in ("Totals", "Sessions", "Costliest misses", "Tier occupancy"):
        expect(page.get_by_role("region", name=name)).to_be_visible()
    page.get_by_role("button", name="Sort by latest turn").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Space")
    table = page.get_by_role("table", name="Turns of s39")
    expect(table.get_by_role("row")).to_have_count(4)
    expect(table.get_by_role("columnheader").last).to_have_text("Why")
    page.keyboard.press("Tab")  # a table is no obstacle on the way to the next session
    expect(session_row(page, "s38").locator("summary")).to_be_focused()

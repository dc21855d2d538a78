import httpx
import pytest
from browsing import MARKUP
from playwright.sync_api import expect
from serving import GREEDY, Writer

from warmturn.server.access import Access


def converse(url, session, key="none"):
    """A turn, a retry and an edit. Returns each one's share of cached tokens."""
    writer, shares = Writer(), []
    first = [writer.say(role, 60) for role in ("system", "user", "assistant", "user")]
    edited = [*first[:3], {"role": "user", "content": "Edited. " + first[3]["content"]}]
    for messages in (first, first, edited):
        usage = httpx.post(
            f"{url}/v1/chat/completions",
            json={"messages": messages, "max_tokens": 2, **GREEDY},
            headers={"x-session-id": session, "x-api-key": key},
            timeout=60,
            trust_env=False,
        ).json()["usage"]
        shares.append(usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"])
    return shares


def test_turns_appear_live_and_markup_stays_text(page, serve):
    url, _ = serve(MARKUP)
    assert "default-src 'none'" in page.goto(url).headers["content-security-policy"]
    expect(page.locator("#sessions")).to_contain_text("No requests yet")
    shares = converse(url, MARKUP)
    expect(page.locator(".turn")).to_have_count(3)
    for place in ("#model", ".session .name", ".miss .name"):
        expect(page.locator(place)).to_have_text(MARKUP)
    assert page.locator("img, u").count() == 0 and page.title().startswith(MARKUP)
    assert set(page.fetched) == {f"{url}/", f"{url}/page.json"}

    edit = page.locator(".turn").last
    drawn = edit.locator("i").first.bounding_box()["height"] / edit.bounding_box()["height"]
    assert drawn == pytest.approx(shares[2], abs=0.03) and drawn > 0.5
    expect(page.locator(".miss")).to_contain_text("Message 4 (user) changed at its start")
    expect(page.locator(".tier")).to_contain_text("recurrent")

    page.locator("summary").click()
    expect(page.locator(".session tr")).to_have_count(4)
    converse(url, MARKUP)
    expect(page.locator(".session tr")).to_have_count(7)  # it stays open across updates

    colour = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(colour)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(colour) != light
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_a_key_shows_its_own_tenant_alone(page, serve):
    url, _ = serve("private-model", Access({"key-a": "ann", "key-b": "bo"}))
    converse(url, "of-ann", "key-a")
    converse(url, "of-bo", "key-b")

    def enter(key):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")

    page.goto(url)
    enter("wrong-é")
    expect(page.get_by_role("alert")).to_have_text("That key is not valid.")
    assert "private-model" not in page.content()
    for key, own, other in (("key-a", "of-ann", "of-bo"), ("key-b", "of-bo", "of-ann")):
        enter(key)
        expect(page.locator(".session .name")).to_have_text(own)
        expect(page.locator("#totals")).to_contain_text("over 3 requests")
        assert other not in page.content() and not any(key in one for one in page.fetched)
        page.get_by_text("Forget key").click()

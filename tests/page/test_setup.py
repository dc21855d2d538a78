"""What the page offers before any request."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from browsing import MARKUP, PHONE, overflows, report_turn, update
from playwright.sync_api import expect
from serving import save_model

from warmturn.server.access import Access

CLIENTS_DOC = Path(__file__).parents[2] / "docs" / "clients.md"
AWKWARD_NAME = f"it's \"é\" \\ $(touch ran) `touch ran` '; touch ran; ' {MARKUP}"


def snippet(page, title):
    return page.get_by_role("group", name=title).locator("pre").text_content()


def run(command, folder, **variables):
    environment = {"PATH": os.environ["PATH"], **variables}
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=True, timeout=90
    ).stdout


def test_the_copied_request_runs_whatever_the_model_is_called(page, serve, tmp_path):
    url, _ = serve(AWKWARD_NAME)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.set_viewport_size(PHONE)
    page.goto(f"{url}/?from=bookmark#top")
    expect(page.locator("#url")).to_have_text(f"{url}/v1")
    expect(page.locator("#setup-model")).to_have_text(AWKWARD_NAME)
    expect(page.locator("#totals")).to_be_hidden()
    assert page.locator("img, u").count() == 0 and not overflows(page)

    page.get_by_role("button", name="Copy for curl").click()
    expect(page.locator("#copied")).to_have_text("Copied")
    command = page.evaluate("navigator.clipboard.readText()")
    folder = tmp_path / "empty"
    folder.mkdir()
    echoed = run(["sh", "-c", f'curl() {{ printf %s "$5"; }}\n{command}'], folder)
    assert json.loads(echoed)["model"] == AWKWARD_NAME
    assert json.loads(run(["sh", "-c", command], folder))["object"] == "chat.completion"
    program = snippet(page, "OpenAI SDK")
    assert "role='assistant'" in run([sys.executable, "-c", program], folder)
    assert not list(folder.iterdir())

    expect(page.locator("#totals")).to_contain_text("over 2 requests")
    expect(page.locator("#setup")).to_be_visible()  # its reader is still copying from it
    expect(page.locator("#legend")).to_contain_text("device")  # the second request hit


def test_with_keys_the_settings_read_the_key_from_the_environment(page, serve, tmp_path):
    url, _ = serve("served", Access({"s3cret": "ann"}))
    reached = url.replace("127.0.0.1", "llm.test")
    page.goto(reached)
    page.get_by_label("API key").fill("s3cret")
    page.keyboard.press("Enter")
    expect(page.get_by_text("export WARMTURN_KEY=")).to_be_visible()
    assert "s3cret" not in page.content()

    assert page.evaluate("navigator.clipboard") is None
    page.get_by_role("button", name="Copy for curl").click()
    expect(page.locator("#copied")).to_have_text("Copied")
    page.evaluate("document.body.append(document.createElement('textarea'))")
    page.locator("textarea").press("ControlOrMeta+v")
    command = page.locator("textarea").input_value()
    assert command == snippet(page, "curl") and reached in command

    def run_with_key(program, text):
        return run([program, "-c", text.replace(reached, url)], tmp_path, WARMTURN_KEY="s3cret")

    assert json.loads(run_with_key("sh", command))["object"] == "chat.completion"
    assert "role='assistant'" in run_with_key(sys.executable, snippet(page, "OpenAI SDK"))
    claude = 'claude() { echo "$ANTHROPIC_BASE_URL $ANTHROPIC_AUTH_TOKEN"; }\n'
    assert run_with_key("sh", claude + snippet(page, "Claude Code")) == f"{url} s3cret\n"
    codex = tomllib.loads(snippet(page, "Codex"))["model_providers"]["warmturn"]
    assert (codex["base_url"], codex["env_key"]) == (f"{reached}/v1", "WARMTURN_KEY")
    options = json.loads(snippet(page, "OpenCode"))["provider"]["warmturn"]["options"]
    assert options == {"baseURL": f"{reached}/v1", "apiKey": "{env:WARMTURN_KEY}"}


def test_the_settings_are_those_of_the_docs_at_a_proxys_path(page, serve):
    url, _ = serve("served")

    def proxy(route):
        response = route.fetch(url=route.request.url.replace("/team/llm", ""))
        if route.request.url.endswith(".json"):
            route.fulfill(json=response.json() | {"context": 131072})
        else:
            route.fulfill(response=response)

    page.route(f"{url}/team/llm/**", proxy)
    page.goto(f"{url}/team/llm/")
    doc = CLIENTS_DOC.read_text().replace("http://127.0.0.1:8000", f"{url}/team/llm")
    for client in ("Claude Code", "Codex", "OpenCode"):
        first_block = re.search(rf"^## {client}\n.*?```\w+\n(.*?)\n```", doc, re.S | re.M)[1]
        assert snippet(page, client) == first_block


@pytest.mark.parametrize("opened", [False, True])
def test_the_setup_makes_way_for_turns_and_can_be_had_again(page, serve, opened):
    url, server = serve("served")
    if opened:
        page.goto(url)
        expect(page.locator("#setup")).to_be_visible()
    report_turn(server, "first")
    if not opened:
        page.goto(url)
    expect(page.locator(".session")).to_be_in_viewport()
    expect(page.locator("#setup")).to_be_hidden()
    page.get_by_role("button", name="Connect a client").press("Enter")
    update(page)
    expect(page.locator("#url")).to_be_in_viewport()
    page.keyboard.press("Tab")
    expect(page.get_by_role("button", name="Copy for curl")).to_be_focused()


def test_a_model_without_a_chat_template_gets_a_raw_prompt(page, serve, tmp_path):
    url, _ = serve("base", model=save_model(tmp_path, template=None).folder)
    page.goto(url)
    expect(page.get_by_text("no working chat template")).to_be_visible()
    expect(page.locator(".snippet")).to_have_count(2)
    reply = json.loads(run(["sh", "-c", snippet(page, "curl")], tmp_path))
    assert reply["object"] == "text_completion"
    run([sys.executable, "-c", snippet(page, "OpenAI SDK")], tmp_path)
    expect(page.locator("#totals")).to_contain_text("over 2 requests")

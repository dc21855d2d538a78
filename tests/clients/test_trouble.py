"""The real agent programs go on through what could end their session, and still hit afterwards."""

import struct
import zlib
from contextlib import contextmanager

import pytest
from clients.programs import CONTEXT, claude_code, codex
from scripted import qwen_reply, scripted
from serving import live_server, save_model

from warmturn.api.content import IMAGE_OMITTED
from warmturn.errors import ContextOverflowError

SMALL_CONTEXT = 12288
TASK, NOTE, SUMMARY = "Do the chores.", "The kettle is on.", "Chores are half done."


def write_png(path, side=8):
    """Write a black square."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress(bytes(side * (side + 1)))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(pixels) + chunk(b"IEND"))


def note_overflows(service, monkeypatch):
    """Return a list that gets each overflow with which the service refuses a request."""
    overflows, chat = [], service.chat

    def noting_chat(*arguments):
        try:
            return chat(*arguments)
        except ContextOverflowError as overflow:
            overflows.append(overflow)
            raise

    monkeypatch.setattr(service, "chat", noting_chat)
    return overflows


@contextmanager
def serving(model, reply):
    """Yield a server with a small context, the script of its replies, and their reports."""
    reports = []
    with (
        live_server(model.folder, device_cache=256 << 20, max_context=SMALL_CONTEXT) as live,
        scripted(model, reply) as script,
    ):
        live.service.observers.append(reports.append)
        yield live, script, reports


def assert_continues(earlier, later):
    """Check that a turn computed nothing of the turn before it, or of its reply."""
    assert (
        sum(later.cache.restored.values()) >= earlier.prompt_tokens + earlier.completion_tokens - 1
    )


def asks_for_summary(prompt):
    return "summary" in prompt.rpartition("<|im_start|>user")[2] and SUMMARY not in prompt


# Claude Code compacts on the overflow, and keeps its latest results, so those must be short. Codex
# compacts on its own estimate, and here the request for the summary is the one that overflows.
@pytest.mark.parametrize(("client", "lines", "reads"), [(claude_code, 200, 1), (codex, 600, 3)])
def test_an_agent_goes_on_through_an_image_and_an_overflow(
    model, client, lines, reads, tmp_path, work, monkeypatch
):
    write_png(work / "shot.png")
    (work / "note.txt").write_text(NOTE)
    (work / "log.txt").write_text("x file q test\n" * lines)

    def reply(prompt):
        if NOTE in prompt:
            return qwen_reply("That is all.", "All done.")
        if SUMMARY in prompt:
            return qwen_reply("Now the note.", "", [agent.shell("cat note.txt")])
        if asks_for_summary(prompt):
            return qwen_reply("I will sum up.", f"<summary>{SUMMARY}</summary>")
        results = prompt.count("<tool_response>")
        if results == 0:
            return qwen_reply("First the image.", "", [agent.view(work / "shot.png")])
        if results == 1:
            return qwen_reply("I cannot see it.", "", [agent.shell("ls")])
        return qwen_reply("Now the log.", "", [agent.shell("cat log.txt")] * reads)

    with serving(model, reply) as (live, script, reports):
        overflows = note_overflows(live.service, monkeypatch)
        agent = client(live, tmp_path, SMALL_CONTEXT)
        assert "All done." in agent.run([*agent.start, *agent.brief, TASK])

    assert "<tool_response>\n[image omitted" in script.seen[1].text
    assert IMAGE_OMITTED in reports[1].adaptations
    assert_continues(reports[0], reports[1])
    assert_continues(reports[1], reports[2])
    assert overflows and SUMMARY in script.seen[-1].text
    # The compacted history still begins with the tools and the system prompt.
    assert sum(reports[-2].cache.restored.values()) > reports[0].prompt_tokens // 2
    assert_continues(reports[-2], reports[-1])
    assert len(script.check()) == reports[-1].prompt_tokens


def test_codex_is_told_of_an_overflow_that_it_did_not_foresee(model, tmp_path, work):
    """Codex counts four bytes to a token, and this text has one."""
    (work / "log.txt").write_text("q x z j\n" * 900)

    def reply(prompt):
        if SUMMARY in prompt:
            return qwen_reply("That is all.", "All done.")
        if asks_for_summary(prompt):
            return qwen_reply("I will sum up.", SUMMARY)
        return qwen_reply("Now the log.", "", [agent.shell("cat log.txt")])

    with serving(model, reply) as (live, script, reports):
        agent = codex(live, tmp_path, SMALL_CONTEXT)
        with pytest.raises(AssertionError, match="ran out of room"):
            agent.run([*agent.start, *agent.brief, TASK])
        compact_now = "--config=model_auto_compact_token_limit=1"
        assert "All done." in agent.run([*agent.resume, *agent.brief, compact_now, "Go on."])
    assert sum(reports[-1].cache.restored.values()) > len(script.check()) // 2


def test_claude_code_finds_a_tool_on_a_template_that_lacks_its_effort(tmp_path, work):
    model = save_model(tmp_path / "model", template="qwen3_8", max_position_embeddings=CONTEXT)

    def reply(prompt):
        results = prompt.count("<tool_response>")
        if results == 0:
            return qwen_reply("I need a tool.", "", [("ToolSearch", {"query": "select:CronList"})])
        if results == 1:
            return qwen_reply("Now I have it.", "", [("CronList", {})])
        return qwen_reply("That is all.", "All done.")

    with serving(model, reply) as (live, script, reports):
        agent = claude_code(live, tmp_path)
        flags = ["--tools=Read,ToolSearch,CronList", "--system-prompt=Be brief.", "--effort=high"]
        assert "All done." in agent.run(
            [*agent.start, *flags, TASK], {"ENABLE_TOOL_SEARCH": "true"}
        )

    assert any("effort" in sentence for sentence in reports[0].adaptations)
    assert ['"name": "CronList"' in seen.text for seen in script.seen] == [False, True, True]
    assert_continues(reports[0], reports[1])
    assert_continues(reports[1], reports[2])
    assert len(script.check()) == reports[2].prompt_tokens


def test_codex_runs_a_streamed_call_only_if_it_is_finished(model, tmp_path, work):
    (work / "note.txt").write_text(NOTE)

    def reply(prompt):
        call = agent.shell("cat note.txt # " + "file test value " * 100)
        whole = qwen_reply("Now the note.", "", [call])
        return (
            whole.removesuffix("\n</parameter>\n</function>\n</tool_call>")
            if NOTE in prompt
            else whole
        )

    with serving(model, reply) as (live, script, reports):
        agent = codex(live, tmp_path, SMALL_CONTEXT)
        agent.run([*agent.start, *agent.brief, TASK])
    assert [seen.text.count(NOTE) for seen in script.seen] == [0, 1]
    assert_continues(*reports)

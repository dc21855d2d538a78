"""The real agent programs against a tiny model. `make test-clients` installs and runs them.

Each reads a file with a tool, twice, answers, and is then resumed with a follow-up.
"""

import pytest
from clients.programs import claude_code, codex, opencode
from scripted import qwen_reply, scripted
from serving import live_server

TASK, FOLLOW_UP, NOTE = "Read the note twice.", "Anything else?", "The kettle is on."


@pytest.mark.parametrize("client", [claude_code, codex, opencode])
def test_an_agent_computes_its_history_once(model, client, tmp_path, work):
    (work / "note.txt").write_text(NOTE)
    reports = []

    def reply(prompt):
        if FOLLOW_UP in prompt:
            return qwen_reply("No more to do.", "Nothing else.")
        if prompt.count("<tool_response>") < 2:
            return qwen_reply("I should read it.", "", [agent.shell("cat note.txt")])
        return qwen_reply("I have read it.", "All read.")

    with (
        live_server(model.folder, device_cache=512 << 20) as live,
        scripted(model, reply) as script,
    ):
        live.service.observers.append(reports.append)
        agent = client(live, tmp_path)
        assert "All read." in agent.run([*agent.start, TASK])
        assert "Nothing" in agent.run([*agent.resume, FOLLOW_UP])

    print(f"\n{client.__name__}: turn, prompt tokens, tokens added, tokens computed")
    assert len(reports) == 4 and script.seen[-1].text.count(NOTE) == 2, script.seen[-1].text[-3000:]
    assert script.seen[2].text.count("I should read it.") == 2
    assert len({report.caller.session for report in reports} - {""}) == 1
    for turn, (report, seen) in enumerate(zip(reports, script.seen, strict=True)):
        # What the client added: all after the last reply.
        last_reply = max(seen.text.rfind(end) for end in ("</tool_call><|im_end|>", "All read."))
        added = len(model.tokenizer.encode(seen.text[max(last_reply, 0) :]))
        computed = sum(report.cache.computed.values())
        print(turn + 1, report.prompt_tokens, added, computed, dict(report.cache.computed))
        assert computed <= added + 16, report.cache

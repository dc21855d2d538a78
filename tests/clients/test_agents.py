"""The real agent programs against a tiny model. `make test-clients` installs and runs them.

Each reads a file with a tool, twice, answers, and is then resumed with a follow-up.
"""

import json
import os
import socket
import subprocess
from pathlib import Path

import pytest
from scripted import qwen_reply, scripted
from serving import live_server, save_model

PROGRAMS = Path(os.environ.get("CLIENTS", ".venv/clients")).absolute() / "node_modules/.bin"
CONTEXT = 131072
TASK, FOLLOW_UP, NOTE = "Read the note twice.", "Anything else?", "The kettle is on."

CODEX = f"""
model = "warmturn"
model_provider = "warmturn"
model_context_window = {CONTEXT}
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features.plugins = false
features.apps = false

[model_providers.warmturn]
name = "warmturn"
base_url = "URL/v1"
env_key = "WARMTURN_KEY"
"""


def claude_code(url, home):
    env = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "none",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_ERROR_REPORTING": "1",
        "DISABLE_TELEMETRY": "1",
    }
    call = ("Bash", {"command": "cat note.txt"})
    return env, ["claude", "-p"], ["claude", "--continue", "-p"], call


def codex(url, home):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(CODEX.replace("URL", url))
    start = ["codex", "exec", "--skip-git-repo-check"]
    call = ("exec_command", {"cmd": "cat note.txt"})
    return {"WARMTURN_KEY": "none"}, start, [*start, "resume", "--last"], call


def opencode(url, home):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": "none"},
        "models": {"served": {"limit": {"context": CONTEXT, "output": 8192}}},
    }
    config = {"model": "warmturn/served", "provider": {"warmturn": provider}}
    config |= {"autoupdate": False, "share": "disabled"}
    (home / "work/opencode.json").write_text(json.dumps(config))
    off = ("MODELS_FETCH", "AUTOUPDATE", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
    env = {f"OPENCODE_DISABLE_{name}": "1" for name in off}
    call = ("bash", {"command": "cat note.txt", "description": "Read the note"})
    return env, ["opencode", "run", "--title", "Note"], ["opencode", "run", "--continue"], call


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    names = [name for _, name in socket.if_nameindex()]
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert "lo" in names and not routes, (
        "run these with `make test-clients`, which cuts the network"
    )
    return save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=CONTEXT)


@pytest.mark.parametrize("client", [claude_code, codex, opencode])
def test_an_agent_computes_its_history_once(model, client, tmp_path):
    work = tmp_path / "work"
    work.mkdir()
    (work / "note.txt").write_text(NOTE)
    reports = []

    def reply(prompt):
        if FOLLOW_UP in prompt:
            return qwen_reply("No more to do.", "Nothing else.")
        if prompt.count("<tool_response>") < 2:
            return qwen_reply("I should read it.", "", [call])
        return qwen_reply("I have read it.", "All read.")

    with (
        live_server(model.folder, device_cache=512 << 20) as live,
        scripted(model, reply) as script,
    ):
        live.service.observers.append(reports.append)
        env, start, resume, call = client(str(live.http.base_url).rstrip("/"), tmp_path)
        env |= {"HOME": str(tmp_path), "PATH": f"{PROGRAMS}:{os.environ['PATH']}"}
        for command, answer in (([*start, TASK], "All read."), ([*resume, FOLLOW_UP], "Nothing")):
            done = subprocess.run(
                command, env=env, cwd=work, input="", capture_output=True, text=True, timeout=300
            )
            assert done.returncode == 0 and answer in done.stdout, done.stdout + done.stderr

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

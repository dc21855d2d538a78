"""Sets up and runs the real agent programs, which `make test-clients` installs."""

import json
import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

PROGRAMS = Path(os.environ.get("CLIENTS", ".venv/clients")).absolute() / "node_modules/.bin"
CONTEXT = 131072

CODEX = """
model = "warmturn"
model_provider = "warmturn"
model_context_window = {context}
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features.plugins = false
features.apps = false

[model_providers.warmturn]
name = "warmturn"
base_url = "{url}/v1"
env_key = "WARMTURN_KEY"
"""


@dataclass
class Agent:
    """One program with its settings, which works in the folder `work` in its `home`."""

    home: Path
    env: dict
    start: list
    resume: list
    shell: object  # makes the call that runs a command
    view: object = None  # makes the call that looks at an image
    brief: list = field(default_factory=list)  # flags that shorten the program's prompt

    def run(self, command, env=None):
        """Return what a command prints, given that it succeeds."""
        path = f"{PROGRAMS}:{os.environ['PATH']}"
        env = self.env | {"HOME": str(self.home), "PATH": path} | (env or {})
        work = self.home / "work"
        done = subprocess.run(
            command, env=env, cwd=work, input="", capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
        return done.stdout


def base_url(live):
    return str(live.http.base_url).rstrip("/")


def claude_code(live, home, context=CONTEXT):
    env = {
        "ANTHROPIC_BASE_URL": base_url(live),
        "ANTHROPIC_AUTH_TOKEN": "none",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_ERROR_REPORTING": "1",
        "DISABLE_TELEMETRY": "1",
    }
    return Agent(
        home,
        env,
        start=["claude", "-p"],
        resume=["claude", "--continue", "-p"],
        shell=lambda command: ("Bash", {"command": command}),
        view=lambda path: ("Read", {"file_path": str(path)}),
        brief=["--tools=Bash,Read", "--system-prompt=Be brief."],
    )


def codex(live, home, context=CONTEXT):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(CODEX.format(url=base_url(live), context=context))
    start = ["codex", "exec", "--skip-git-repo-check"]
    (home / "brief.md").write_text("Be brief.")
    brief = [
        f"model_instructions_file={home}/brief.md",
        "features.multi_agent=false",
        "features.goals=false",
        "skills.include_instructions=false",
    ]
    return Agent(
        home,
        {"WARMTURN_KEY": "none"},
        start=start,
        resume=[*start, "resume", "--last"],
        shell=lambda command: ("exec_command", {"cmd": command}),
        view=lambda path: ("view_image", {"path": str(path)}),
        brief=[f"--config={setting}" for setting in brief],
    )


def opencode(live, home, context=CONTEXT):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{base_url(live)}/v1", "apiKey": "none"},
        "models": {"served": {"limit": {"context": context, "output": 8192}}},
    }
    config = {"model": "warmturn/served", "provider": {"warmturn": provider}}
    config |= {"autoupdate": False, "share": "disabled"}
    (home / "work/opencode.json").write_text(json.dumps(config))
    off = ("MODELS_FETCH", "AUTOUPDATE", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
    env = {f"OPENCODE_DISABLE_{name}": "1" for name in off}
    return Agent(
        home,
        env,
        start=["opencode", "run", "--title", "Note"],
        resume=["opencode", "run", "--continue"],
        shell=lambda command: ("bash", {"command": command, "description": "Read the note"}),
    )

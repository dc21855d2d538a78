import inspect
import json
import signal
import socket
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import fields
from unittest.mock import MagicMock

import httpx
import pytest
from serving import GREEDY, greedy, live_server, save_model
from typer.testing import CliRunner

import warmturn
from warmturn.cli import app
from warmturn.cli.serve import serve
from warmturn.settings import Settings

COMMAND = [sys.executable, "-m", "warmturn"]


def test_help_lists_every_setting_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "warmturn", "serve", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "MODEL" in done.stdout and "typer" in done.stderr and "torch" not in done.stderr
    assert {field.name for field in fields(Settings)} <= inspect.signature(serve).parameters.keys()


def test_mistakes_get_one_line():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = ["--port", str(busy.getsockname()[1])]
        for flags, cause in (
            ([], "cannot listen"),
            (["--disk-cache", "lots"], "not a size"),
            (["--host-cache", "1GiB", "--kv-offloading-size", "1"], "give one"),
            (["--api-key", "ann="], "TENANT=KEY"),
        ):
            command = [*COMMAND, "serve", "unread", *port, *flags]
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 1
            assert cause in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.parametrize("keys", [[], ["--api-key=secret"]])
@pytest.mark.parametrize("bound", ["127.0.0.1", "0.0.0.0"])
def test_only_an_open_address_without_a_key_gets_a_warning(monkeypatch, caplog, keys, bound):
    listener = MagicMock(**{"getsockname.return_value": (bound, 8000)})
    monkeypatch.setattr(sys.modules[serve.__module__], "listen", lambda *_: nullcontext(listener))
    monkeypatch.setattr("warmturn.api.service.Service", MagicMock(side_effect=SystemExit(7)))
    assert CliRunner().invoke(app, ["serve", "unread", *keys]).exit_code == 7
    assert ("without an API key" in caplog.text) == (bound == "0.0.0.0" and not keys)


def test_a_drain_lets_a_reply_finish(tmp_path):
    with live_server(save_model(tmp_path).folder) as live:
        live.server.drain_seconds = 60
        body = {"prompt": [20, 21], "max_tokens": 120, "stream": True, **GREEDY}
        with live.http.stream("POST", "/v1/completions", json=body) as response:
            lines = filter(None, response.iter_lines())
            next(lines)
            live.server.should_exit = True
            *_, last, done = lines
    assert '"length"' in last and "[DONE]" in done


@pytest.mark.slow
def test_sigterm_drains_until_a_second_one_and_keeps_the_cache(tmp_path):
    model, prompt = save_model(tmp_path / "model"), list(range(20, 320))
    settings = {"device": "cpu", "dtype": "float32", "device_cache": "64MiB"}
    settings["cache_dir"] = tmp_path / "cache"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    flags.append(f"--record-trace={tmp_path / 'trace.jsonl'}")
    flags += ["--metrics-key=secret", "--drain-seconds=600"]
    command = [*COMMAND, "serve", model.folder, "--port=0", "--served-model-name=tiny", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if "Serving tiny at" in line).split()[-1]
            assert url.startswith("http://127.0.0.1:")
            body = {"prompt": prompt, "max_tokens": 3000, "stream": True, **GREEDY}
            http = httpx.Client(headers={"x-api-key": "secret"}, timeout=60, trust_env=False)
            with http, http.stream("POST", f"{url}/completions", json=body) as response:
                lines = filter(None, response.iter_lines())
                next(lines)
                server.send_signal(signal.SIGTERM)
                while (health := http.get(url.replace("/v1", "/health")).status_code) == 200:
                    time.sleep(0.01)
                assert health == http.post(f"{url}/completions", json=body).status_code == 503
                server.send_signal(signal.SIGTERM)
                assert "shut down" in list(lines)[-1]
            assert server.wait(60) == 0
            log = server.stderr.read()
            assert "prompt 300, matched 0" in log
            assert "Traceback" not in log and "secret" not in log
            assert "leaked" not in log  # Triton, where it is installed, counts its objects at exit
        finally:
            server.kill()
    entry = json.loads((tmp_path / "trace.jsonl").read_text().splitlines()[1])
    assert (entry["prompt"], entry["stop"]) == (len(prompt), "cancelled")
    with warmturn.LLM(model.folder, **settings) as llm:
        result = llm.complete(prompt, max_tokens=1, logprobs=0, **GREEDY)
    assert result.usage.cached_tokens == len(prompt) - 1
    wanted = greedy(model, prompt, 1)[1][0]
    assert result.choices[0].logprobs[0].logprob == pytest.approx(wanted, abs=1e-4)

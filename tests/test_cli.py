import inspect
import json
import signal
import socket
import subprocess
import sys
from dataclasses import fields

import httpx
import pytest
from serving import GREEDY, greedy, save_model

import warmturn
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
        ):
            command = [*COMMAND, "serve", "unread", *port, *flags]
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 1
            assert cause in done.stderr and done.stderr.count("\n") == 1


def test_sigterm_ends_requests_and_keeps_the_cache(tmp_path):
    model, prompt = save_model(tmp_path / "model"), list(range(20, 320))
    settings = {"device": "cpu", "dtype": "float32", "device_cache": "64MiB"}
    settings["cache_dir"] = tmp_path / "cache"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    flags.append(f"--record-trace={tmp_path / 'trace.jsonl'}")
    command = [*COMMAND, "serve", model.folder, "--port=0", "--served-model-name=tiny", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if "Serving tiny at" in line).split()[-1]
            assert url.startswith("http://127.0.0.1:")
            body = {"prompt": prompt, "max_tokens": 3000, "stream": True, **GREEDY}
            with httpx.stream(
                "POST", f"{url}/completions", json=body, timeout=60, trust_env=False
            ) as response:
                lines = filter(None, response.iter_lines())
                next(lines)
                server.send_signal(signal.SIGTERM)
                assert "shut down" in list(lines)[-1]
            assert server.wait(60) == 0
            assert "Traceback" not in server.stderr.read()
        finally:
            server.kill()
    entry = json.loads((tmp_path / "trace.jsonl").read_text().splitlines()[1])
    assert (entry["prompt"], entry["stop"]) == (len(prompt), "cancelled")
    with warmturn.LLM(model.folder, **settings) as llm:
        result = llm.complete(prompt, max_tokens=1, logprobs=0, **GREEDY)
    assert result.usage.cached_tokens == len(prompt) - 1
    wanted = greedy(model, prompt, 1)[1][0]
    assert result.choices[0].logprobs[0].logprob == pytest.approx(wanted, abs=1e-4)

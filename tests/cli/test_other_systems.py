"""The server on a system that, like macOS, has neither OpenMP nor Linux's own calls."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import compilers
import httpx
import pytest
from serving import GREEDY, LOOPBACK, greedy, save_model

NOT_LINUX = Path(compilers.__file__).parent / "not_linux"
COMMAND = [sys.executable, "-m", "warmturn"]

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture
def environment(tmp_path):
    search_path = [str(NOT_LINUX), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(search_path),
        "CC": compilers.without_openmp(tmp_path, "-O1"),  # which compiles sooner
        "OMP_NUM_THREADS": "2",
    }


@pytest.mark.parametrize(
    "use",
    [
        "import os; os.O_DIRECT",
        "from os import posix_fadvise",
        "import mmap; mmap.MADV_HUGEPAGE",
        "from pathlib import Path; Path('/proc/self/status').read_text()",
        "import ctypes; ctypes.CDLL(None).prctl",
    ],
)
def test_the_rig_takes_away_what_only_linux_has(environment, use):
    script = f"__package__ = 'warmturn'\n{use}"
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert result.returncode == 1


@contextmanager
def serving(folder, environment):
    flags = ["--port=0", "--device=cpu", "--dtype=float32", "--kernels=native"]
    flags += ["--host-cache=16MiB", "--disk-cache=64MiB", f"--cache-dir={folder / 'cache'}"]
    command = [*COMMAND, "serve", folder / "model", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            log = ""
            while "Serving" not in (line := server.stderr.readline()):
                assert line, log
                log += line
            with httpx.Client(base_url=line.split()[-1], timeout=60, **LOOPBACK) as http:
                yield http
            server.terminate()
            assert server.wait(60) == 0
            assert "Traceback" not in log + server.stderr.read()
        finally:
            server.kill()


@pytest.mark.slow
def test_it_answers_follows_a_schema_and_hits_after_a_restart(tmp_path, environment):
    model = save_model(tmp_path / "model")
    prompt = list(range(20, 320))
    _, wanted = greedy(model, prompt, 3)

    def complete(http):
        """Check the answer, and return how many tokens were cached."""
        body = {"prompt": prompt, "max_tokens": 3, "logprobs": 0, **GREEDY}
        reply = http.post("/completions", json=body).json()
        assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(wanted, abs=1e-4)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    with serving(tmp_path, environment) as http:
        assert complete(http) == 0
        schema = {"name": "word", "schema": {"const": "yes"}}
        body = {
            "messages": [{"role": "user", "content": "test"}],
            "response_format": {"type": "json_schema", "json_schema": schema},
            "chat_template_kwargs": {"enable_thinking": False},
        }
        for _ in range(2):  # without Linux, the second reply cannot copy the first one's worker
            reply = http.post("/chat/completions", json=body).json()
            assert json.loads(reply["choices"][0]["message"]["content"]) == "yes"
        assert http.get(http.base_url.join("/metrics")).status_code == 200
    with serving(tmp_path, environment) as http:
        assert complete(http) == len(prompt) - 1

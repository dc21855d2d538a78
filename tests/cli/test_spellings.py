"""The flags as users of vLLM and llama.cpp type them."""

import os
import re
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from warmturn.cli import app, spellings
from warmturn.cli.flags import flag_of
from warmturn.settings import Settings

COMMANDS = ["", "serve", "worker", "fleet", "simulate", "bench", "cache"]
COMMANDS += [f"cache {name}" for name in ("list", "verify", "prune", "clear")]


@pytest.mark.parametrize("command", COMMANDS)
def test_h_is_help(command):
    result = CliRunner().invoke(app, [*command.split(), "-h"])
    assert result.exit_code == 0 and "Usage:" in result.output


def test_a_llama_cpp_command_line(given):
    line = "-m m.gguf -c 8192 -np 4 -ub 256 -t 3 -a coder --jinja -md d.gguf -cram 512 -cmoe"
    got = given("serve", *line.split(), "--chat-template-file", "t.jinja", "--port", 8080)
    assert (got.model, got.name, got.port) == ("m.gguf", "coder", 8080)
    assert got.settings == Settings(
        max_context=8192,
        max_running=4,
        step_tokens=256,
        threads=3,
        draft_model="d.gguf",
        host_cache=512 * 2**20,
        cpu_experts=True,
        chat_template=Path("t.jinja"),
    )


def test_a_vllm_command_line(given):
    line = (
        "--model=org/m --max_model_len 32k --max-num-seqs=8 --max-num-batched-tokens 2K -tp 1 "
        "--dtype half --enable-prefix-caching --kv-cache-memory-bytes 4G --cpu-offload-gb 1.5 "
        "--served_model_name my_name --shutdown-timeout 5 --spec-method ngram --stable-prompts"
    )
    got = given("serve", *line.split())
    assert (got.model, got.name, got.drain_seconds) == ("org/m", "my_name", 5)
    assert got.settings == Settings(
        max_context=32000,
        max_running=8,
        step_tokens=2048,
        dtype="float16",
        device_cache=4 * 2**30,
        weight_offload_size=3 * 2**29,
        speculate="ngram",
        stable_prompts=True,
    )


@pytest.mark.parametrize("line", ["-c 0", "--max-model-len -1", "--max-model-len auto", "-np -1"])
def test_asking_for_the_default_overrides_a_variable(given, line):
    name = "WARMTURN_MAX_RUNNING" if "-np" in line else "WARMTURN_MAX_CONTEXT"
    assert given("serve", "m", *line.split(), **{name: "7"}).settings == Settings()


def test_minus_one_thread_is_every_cpu(given):
    assert given("serve", "-hf", "a/b", "-t", -1).settings.threads == len(os.sched_getaffinity(0))


def test_a_value_is_never_taken_for_a_flag(given):
    got = given("serve", "--api-key", "-ngl_x", "-a", "-h", "--", "-model")
    assert (got.model, got.name) == ("-model", "-h")
    assert got.access.tenant({"x-api-key": "-ngl_x"})


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("serve m -ngl 99", "--weight-offload-size"),
        ("serve m -ngl -1 --temp 0.6", "with each request"),  # all are explained at once
        ("serve m -pp 2", "--tensor-parallel-size N"),  # and not `-t p`
        ("serve m -ctk q8_0", "--kv-cache-dtype"),
        ("serve m --gpu_memory_utilization=0.9", "--device-cache"),
        ("serve m --tool-call-parser hermes", "leave it out"),
        ("serve m --no-enable-prefix-caching", "always on"),
        ("serve m --jinja=false", "--jinja is not supported"),
        ("serve m --max-model-length 9", "Did you mean --max-context?"),
        ("serve m --workers 2", "warmturn fleet"),
        ("fleet m --chat-template t", "warmturn serve"),
        ("serve m -c", "-c needs a value"),
        ("serve m -c --port 1", "-c needs a value"),
        ("serve m -c lots", "-c: 'lots' is not a number of tokens"),
        ("serve m -np 0", "-np must be at least 1"),
        ("serve m --cpu-experts=no", "takes no value"),
        ("serve m -a one,two", "one name"),
        ("serve m -m other", "one MODEL"),
    ],
)
def test_a_flag_that_cannot_work_says_what_to_do(refusal, line, advice):
    assert advice in refusal(*line.split())


@pytest.mark.parametrize("line", ["--api-key a hunter2", "--api-kye=hunter2", "-hft hunter2"])
def test_a_misplaced_secret_is_not_echoed(refusal, line):
    assert "hunter2" not in refusal("serve", "m", *line.split())


def test_aliases_and_advice_name_real_flags():
    own = set(map(flag_of, get_command(app).commands["serve"].params))
    advised = set(re.findall(r"--[a-z-]+", " ".join(spellings.ADVICE.values())))
    assert advised | {alias.flag for alias in spellings.ALIASES.values()} <= own
    assert not own & {*spellings.ALIASES, *spellings.ADVICE, *spellings.TRUE_OF_ENGINE}

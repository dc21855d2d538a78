"""Replies say when the state behind them is narrow."""

import json

import dialects
import pytest
import serving
from typer.testing import CliRunner

from warmturn import LLM
from warmturn.cli import app

MESSAGES = [{"role": "user", "content": "read the file"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return serving.save_model(tmp_path_factory.mktemp("model"), "qwen3_5").folder


def test_every_dialect_names_both(folder):
    field = '"approximations":["kv_cache_fp8","snapshot_int8"]'
    with serving.live_server(folder, kv_cache_dtype="fp8", snapshot_dtype="int8") as live:
        bodies = {"/v1/completions": {"prompt": "read", "max_tokens": 2}}
        for dialect in dialects.DIALECTS:
            limit = "max_output_tokens" if dialect is dialects.Responses else "max_tokens"
            bodies[dialect.path] = dialect(live).body(MESSAGES) | {limit: 16}
        for path, body in bodies.items():
            streamed = {"stream": True}
            if path.endswith("completions"):
                streamed["stream_options"] = {"include_usage": True}
            for options in ({}, streamed):
                reply = live.http.post(path, json=body | options)
                assert field in reply.text.replace(" ", ""), (path, json.dumps(options))


@pytest.mark.parametrize(("given", "names"), [("auto", ()), ("fp8_e4m3", ("kv_cache_fp8",))])
def test_llm_names_them(folder, given, names):
    with LLM(folder, kv_cache_dtype=given, device_cache="16MiB", disk_cache=0) as llm:
        assert llm.chat(MESSAGES, max_tokens=2).usage.approximations == names


def test_the_cache_list_and_a_recorded_trace_remember_them(folder, tmp_path):
    trace = tmp_path / "trace.jsonl"
    narrowing = {"kv_cache_dtype": "int8", "snapshot_dtype": "int8"}
    with LLM(
        folder, device_cache="16MiB", cache_dir=tmp_path, record_trace=trace, **narrowing
    ) as llm:
        llm.chat(MESSAGES, max_tokens=2)

    def printed(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--json"])
        assert result.exit_code == 0, result.output
        return result.stdout

    assert "kv_cache_int8, snapshot_int8" in printed("cache", "list", "--cache-dir", tmp_path)

    def simulated(*flags):
        return json.loads(printed("simulate", trace, "--model", folder, *flags))

    recorded = simulated()
    assert recorded == simulated("--kv-cache-dtype", "int8", "--snapshot-dtype", "int8")
    assert recorded != simulated("--kv-cache-dtype", "auto")
    assert recorded != simulated("--snapshot-dtype", "auto")

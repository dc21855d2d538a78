"""Flags from variables and from a TOML file."""

import json
import random
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from warmturn.cli import app
from warmturn.integrations.dynamo.fleet import _worker_command
from warmturn.settings import Settings

# For each flag, three values and the settings that they give.
VALUES = {
    "max_context": {"4K": 4096, "100": 100, "auto": None},
    "threads": {"1": 1, "2": 2, "3": 3},
    "dtype": {"half": "float16", "bfloat16": "bfloat16", "auto": "auto"},
    "device_cache": {"1GiB": 2**30, "5MB": 5 * 10**6, "777": 777},
    "disk_cache": {"0": 0, "1kB": 1000, "2KiB": 2048},
    "queue_timeout": {"0.5": 0.5, "7": 7, "1e3": 1000},
    "revision": {"3.10": "3.10", "a b": "a b", "--x": "--x"},
}


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        path = tmp_path / "warmturn.toml"
        path.write_bytes(text.encode(encoding))
        return path

    return write


def scatter(seed, config):
    """Give each flag in any of the three ways. Return the words, the variables and the result."""
    rng = random.Random(seed)
    words, variables, lines, expected = [], {}, [], {}
    for name, values in VALUES.items():
        flag = name.replace("_", "-")
        in_file, in_variable, in_flag = rng.sample(list(values), 3)
        if rng.random() < 0.5:
            lines.append(f"{rng.choice([name, flag])} = {json.dumps(in_file)}")
            expected[name] = values[in_file]
        if rng.random() < 0.5:
            variables[f"WARMTURN_{name.upper()}"] = in_variable
            expected[name] = values[in_variable]
        if rng.random() < 0.5:
            words.append(f"--{flag}={in_flag}")
            expected[name] = values[in_flag]
    variables["WARMTURN_CONFIG"] = str(config("\n".join(lines)))
    return words, variables, Settings(**expected)


@pytest.mark.parametrize("seed", range(6))
def test_a_flag_beats_a_variable_which_beats_the_file(given, config, seed):
    words, variables, expected = scatter(seed, config)
    assert given("serve", "m", *words, **variables).settings == expected


@pytest.mark.parametrize("seed", range(6))
def test_a_fleet_gives_its_workers_its_settings(given, config, seed):
    words, variables, expected = scatter(seed, config)
    with Path(variables["WARMTURN_CONFIG"]).open("a") as file:
        file.write('\nmodel = "m"\nworkers = 3\nport = 9000\nalias = "name"\n')
    fleet = given("fleet", *words, **variables)
    assert (fleet.plan.port, len(fleet.plan.roles)) == (9000, 3)
    inherited = {name: fleet.environ.get(name) for name in variables}
    worker = given(*_worker_command(fleet.plan, "both")[3:], **inherited)
    assert (worker.model, worker.membership[0], worker.settings) == ("m", "name", expected)


def test_a_fleet_keeps_the_store_s_password_out_of_the_process_list(given, config):
    url = "redis://:hunter2@127.0.0.1:1"
    plan = given("fleet", "m", "--config", config(f'remote-cache = "{url}"\ncpu-experts=true')).plan
    assert plan.remote_cache == url and "--cpu-experts" in plan.worker_flags
    assert "hunter2" not in " ".join(_worker_command(plan, "both"))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_file_with_every_kind_of_value(given, config, encoding, newline):
    lines = ['model = "m"', "port = 1", "served-model-name = 3.10", "max_model_len = 512"]
    lines += ['api-key = ["ann=a", "bob=b"]', "idle-prefill = false", "no-markers-as-text = true"]
    lines += ["[serve]", "port = 2", "[fleet]", "workers = 3"]
    got = given("serve", "--config", config(newline.join(lines), encoding))
    assert (got.model, got.port, got.name) == ("m", 2, "3.10")
    assert got.access.tenant({"x-api-key": "b"}) == "bob"
    assert got.settings == Settings(max_context=512, idle_prefill=False, markers_as_text=False)


def test_variables(given):
    variables = {"WARMTURN_MODEL": "m", "WARMTURN_PORT": "9", "WARMTURN_IDLE_PREFILL": "0"}
    got = given("serve", WARMTURN_API_KEY="ann=a bob=b", **variables)
    assert (got.model, got.port, got.settings.idle_prefill) == ("m", 9, False)
    assert got.access.tenant({"x-api-key": "b"}) == "bob" and not got.output
    assert given("worker", "m", DYN_NAMESPACE="ours").membership[2] == "ours"


def test_a_kubernetes_service_link_is_not_a_port(given, config):
    links = {"WARMTURN_PORT": "tcp://127.0.0.1:80", "WARMTURN_SERVICE_HOST": "127.0.0.2"}
    got = given("serve", "m", "--config", config("port = 9"), **links)
    assert (got.host, got.port, got.output) == ("127.0.0.1", 9, "")


def test_a_misspelt_variable_gets_a_warning(given):
    output = given("serve", "m", WARMTURN_API_KEYS="hunter2", WARMTURN_MAX_MODEL_LEN="9").output
    assert "mean WARMTURN_API_KEY?" in output and "mean WARMTURN_MAX_CONTEXT?" in output
    assert "hunter2" not in output
    assert "WARMTURN_IDLE_PREFILL?" in given("serve", "m", WARMTURN_NO_IDLE_PREFILL="1").output


def test_a_flag_overrides_the_other_way_to_set_the_same_thing(given, config):
    path = config('host-cache = "1MiB"\nspeculate = "ngram"')
    got = given("serve", "m", "--config", path, "--kv-offloading-size", 1, "-md", "d")
    assert got.settings == Settings(host_cache=2**30, draft_model="d")


def test_bench_does_not_send_a_server_s_key(monkeypatch):
    keys = []
    monkeypatch.setattr(
        "warmturn.bench.client.Target", lambda url, key, *_: sys.exit(keys.append(key))
    )
    for name in ("WARMTURN_API_KEY", "WARMTURN_BENCH_KEY", "WARMTURN_BENCH_API_KEY"):
        CliRunner().invoke(app, ["bench", "http://127.0.0.1:1", "--generate=1"], env={name: name})
    assert keys == [None, "WARMTURN_BENCH_KEY", "WARMTURN_BENCH_API_KEY"]


@pytest.mark.parametrize("table", ["", "[serve]\n"])
def test_cache_finds_a_server_s_folder(given, config, tmp_path, table):
    path = config(f'{table}model = "m"\ncache-dir = "{tmp_path}"\n[cache.list]\njson = true')
    got = given("cache", "list", WARMTURN_CONFIG=str(path), WARMTURN_MODEL="m")
    assert json.loads(got.output)["cache_dir"] == str(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("device-cash = 1", "device-cash is not a flag of `serve`: did you mean device-cache?"),
        ('api-kye = "hunter2"', "api-kye is not a flag of `serve`: did you mean api-key?"),
        ("workers = 2", "move it to a table [fleet]"),
        ("gpu-memory-utilization = 0.9", "--device-cache"),
        ('port = "high"', "port: "),
        ("[serve]\nport = 70000", "serve.port: "),
        ("port = true", "port must be one number"),
        ('remote-cache = ["hunter2"]', "remote-cache must be one number, or one text"),
        ('api-key = "hunter2 x"', "api-key number 1: "),
        ('idle-prefill = "no"', "idle-prefill must be true or false"),
        ("max_running = 0", "max_running must be at least 1"),
        ('disk-cache = "lots"', "disk-cache: 'lots' is not a size"),
        ('cache-dir = ""', "cache-dir is empty"),
        ("max-context = 9\nctx-size = 9", "a second time"),
        ("[server]\nport = 1", "such as [serve]"),
        ("[cache]\nmax-size = 1", "such as [cache.list]"),
        ('config = "other.toml"', "another file"),
        ("api-key: hunter2", "is not valid TOML"),
        ("api-key = hunter2", "line 1"),
        pytest.param("a = " + "[" * 10**4, "is not valid TOML", id="deep"),
        pytest.param("#" * 2**21, "limit of 1 MiB", id="large"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(refusal, config, text, message):
    path = config(text)
    said = refusal("serve", "m", "--config", path)
    assert said.startswith(str(path)) and message in said and "hunter2" not in said


def test_a_file_that_cannot_be_read(refusal, config, tmp_path):
    assert "save it as UTF-8" in refusal("serve", "--config", config("port = 1", "utf-16"))
    assert "Check --config" in refusal("serve", "--config", tmp_path / "missing")


@pytest.mark.parametrize("name", ["WARMTURN_PORT", "WARMTURN_DTYPE", "WARMTURN_DEVICE_CACHE"])
def test_a_mistake_names_the_variable(refusal, name):
    assert refusal("serve", "m", **{name: "wrong"}).startswith(name)


def test_help_does_not_show_the_file_s_keys(given, config):
    output = given("serve", "--config", config('api-key = "hunter2"'), "--help").output
    assert "--api-key" in output and "hunter2" not in output

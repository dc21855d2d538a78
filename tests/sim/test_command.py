"""`warmturn simulate`, from its flags to its output."""

import json
from pathlib import Path

import pytest
import tiny
from transformers import Phi3Config
from typer.testing import CliRunner

from warmturn.cli import app
from warmturn.cli.options import parse_duration
from warmturn.core.routing import ROUTINGS
from warmturn.errors import ConfigError

MIB = 2**20


@pytest.fixture(scope="module")
def simulate(tmp_path_factory):
    """Return a function that runs the command and returns its output."""
    # The name looks like HTML and like terminal markup, and the output must be safe from both.
    folder = tmp_path_factory.mktemp("models") / "<b>[red]"
    tiny.config("lara_mini").save_pretrained(folder)

    def run(flags, *paths):
        arguments = ["simulate", "--model", str(folder), *flags.split(), *map(str, paths)]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    return run


@pytest.mark.slow
def test_a_saved_trace_sweeps_to_json_text_and_a_page(simulate, tmp_path):
    trace = tmp_path / "<script>.jsonl"
    page = tmp_path / "report.html"
    flags = "--serial --spread 1m --device-cache 48MiB --kv-offloading-size 0.5"
    generated = json.loads(simulate(f"{flags} --json --generate 3 --write-trace", trace))
    assert 0.5 < generated["hit_rate"] <= generated["ceiling"] < 1
    assert generated["host_cache"] == 512 * MIB
    assert json.loads(simulate(f"{flags} --json", trace)) == generated
    text = simulate(flags, trace)
    assert f"{generated['hit_rate']:.2%}" in text and "<b>[red]" in text

    flags = "--serial --device-cache 48MiB,1GiB --policy lru,default --json --report"
    runs = json.loads(simulate(flags, page, trace))["runs"]
    assert [run["policy"] for run in runs] == ["lru", "lru", "default", "default"]
    html = page.read_text()
    assert html.count("<polyline") == 4 and all(f"{run['hit_rate']:.2%}" in html for run in runs)
    assert "&lt;script&gt;" in html and not any(s in html for s in ("<script", "<b>", "http"))


@pytest.mark.slow
def test_a_search_brackets_the_budget_that_a_hit_rate_needs(simulate):
    flags = "--generate 4 --serial --device-cache 28MiB --policy lru --json"
    base = json.loads(simulate(flags))
    target = (base["hit_rate"] + base["ceiling"]) / 2
    found = json.loads(simulate(f"{flags} --target-hit-rate {target}"))
    assert len(found["enough"]) == 2
    for run, tier in zip(found["enough"], ("disk_cache", "host_cache"), strict=True):
        too_small = max(other[tier] for other in found["runs"] if other["hit_rate"] < target)
        assert run["hit_rate"] >= target and too_small < run[tier] <= 1.25 * too_small
    assert "the ceiling is" in simulate("--generate 1 --serial --target-hit-rate 100%")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target-hit-rate 90%", "either traces"),
        ("--host-cache 1GiB", "--host-cache is for a replay"),
        ("--serial", "--serial is for a replay"),
        ("--generate 1 --policy vllm --unpack-rate 1GB", "warmturn's own"),
        ("--generate 1 trace.jsonl", "either traces"),
        ("missing.jsonl", "cannot read missing.jsonl"),
        ("--generate 1 --host-cache 1GiB --kv-offloading-size 1", "give one"),
        ("--generate 1 --policy best", "policy must be"),
        ("--generate 1 --spread soon", "not a duration"),
        ("--generate 1 --target-hit-rate 95", "not a hit rate"),
        ("--generate 1 --disk-rate 0", "above 0"),
        ("--generate 1 --max-running 0", "at least 1"),
        ("--generate 1 --device-cache 1KiB", "cannot hold one request"),
    ],
)
def test_a_bad_flag_is_refused_with_the_reason(simulate, flags, message):
    with pytest.raises(ConfigError, match=message):
        simulate(flags)


def test_a_gpu_cache_that_the_gpu_lacks_room_for_is_pointed_out(simulate):
    flags = "--generate 1 --serial --pack none --gpu L4 --json --device-cache"
    assert json.loads(simulate(f"{flags} 1GiB"))["notes"] == []
    [note] = json.loads(simulate(f"{flags} 1GiB,30GiB"))["notes"]
    assert "30 GiB does not fit on 1 x L4" in note


def test_with_a_gpu_the_ram_of_a_cpus_recording_is_a_tier(simulate):
    recording = Path(__file__).parent / "recorded_v1.jsonl"
    flags = "--json --device-cache 64MiB --host-cache 1GiB"
    assert "host" not in json.loads(simulate(flags, recording))["restored_tokens"]
    assert "host" in json.loads(simulate(f"{flags} --gpu L4", recording))["restored_tokens"]


def test_a_cancelled_request_is_not_shown_as_refused(simulate):
    text = simulate("--device-cache 64MiB", Path(__file__).parent / "recorded_v1.jsonl")
    [row] = [line for line in text.splitlines() if line.startswith(" default")]
    assert row.split()[-1] == "0" and "cancelled" in text


def test_a_model_that_warmturn_cannot_serve_is_pointed_out(simulate, tmp_path):
    Phi3Config(num_hidden_layers=2).save_pretrained(tmp_path)
    flags = "--generate 1 --serial --policy lru --pack none --json --model"
    [note] = json.loads(simulate(flags, tmp_path))["notes"]
    assert "cannot serve this model" in note


def test_durations():
    assert [*map(parse_duration, ("4h", "1h30m", "2 min", "0.5"))] == [14400, 5400, 120, 0.5]


def test_workers_are_compared_under_each_routing(simulate):
    flags = "--generate 2 --serial --device-cache 48MiB --workers 2"
    single, double = (json.loads(simulate(f"{flags} --json --copies {n}")) for n in (1, 2))
    assert [run["routing"] for run in double["runs"]] == list(ROUTINGS)
    assert (double["requests"], double["ceiling"]) == (2 * single["requests"], single["ceiling"])
    assert "Busiest" in simulate(f"{flags} --routing sticky")
    for bad, cause in (("--routing x", "routing must be"), ("--policy oracle", "one worker")):
        with pytest.raises(ConfigError, match=cause):
            simulate(f"{flags} {bad}")

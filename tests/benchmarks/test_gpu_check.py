"""`make check-gpu` and the GPU benchmark, as far as they run without a GPU."""

import json
from pathlib import Path

import psutil
import pytest
import torch

from benchmarks.gpu import __main__ as benchmark
from benchmarks.gpu import check, report


@pytest.mark.slow
def test_the_benchmark_measures_every_row_and_each_turn_hits_its_tier(tmp_path, capsys):
    path = tmp_path / "figures.json"
    engines = ["default", "transformers"]
    flags = ["--device", "cpu", "--models", "tiny", "--folder", str(tmp_path), "--json", str(path)]
    benchmark.main([*flags, "--engines", *engines])
    figures = json.loads(path.read_text())["tiny"]
    for engine in engines:
        counts = [len(figures[engine][group]) for group in ("prefill", "decode", "whole_ms")]
        assert counts == [3, 4, 2]
    assert set(figures["default"]["first_token_ms"]) == {"cold", "disk", "device"}
    assert not figures["default"]["misses"]
    assert max(figures["default"]["logprob_gap"].values()) < 0.05
    assert "of the link" in capsys.readouterr().out


def test_a_share_of_the_ceiling_is_higher_for_a_higher_rate_and_for_a_shorter_time():
    own = report.Figures(decode={"1 x 8": 70}, whole_ms={"1 x 8": 40})
    best = report.Figures(decode={"1 x 8": 100}, whole_ms={"1 x 8": 10})
    text = report.table("model", {"default": own}, best)
    assert "| 70 (70%) | 100 |" in text
    assert "| 40 (25%) | 10 |" in text


def test_without_a_gpu_the_check_fails_and_says_why(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="finds no GPU"):
        check.main([])
    assert "torch " in capsys.readouterr().out


def test_the_check_has_the_oracle_and_tier_tests_and_begins_with_the_tiers():
    files = [Path(name).name for name in check.gpu_test_files()]
    assert {"test_forward.py", "test_tiers.py", "test_reuse.py", "test_gathering.py"} <= set(files)
    assert files.index("test_tiers.py") < files.index("test_forward.py")


def test_a_part_that_fails_is_reported_without_the_users_folders(capsys):
    program = "import os, sys; print(os.path.expanduser('~/notes')); sys.exit(3)"
    assert check.run_part("Tests", ["-c", program], 600) == "FAILED with status 3"
    assert "```\n~/notes\n```" in capsys.readouterr().out


def test_a_part_that_hangs_is_ended_and_does_not_pass():
    before = set(psutil.Process().children())
    assert "NOT FINISHED" in check.run_part("Rates", ["-c", "import time; time.sleep(600)"], 0)
    assert set(psutil.Process().children()) <= before

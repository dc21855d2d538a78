"""The benchmark of the cache's levers, on made-up sessions."""

import sys

import pytest

from benchmarks import levers
from warmturn.sim.traces.generate import generate


def table(monkeypatch, capsys, tmp_path, measure, *gib):
    path = tmp_path / "sessions.jsonl"
    path.write_bytes(b"\n".join(generate(2)))
    arguments = [measure, str(path), "--half", "held-out", "--gib", *gib]
    monkeypatch.setattr(sys, "argv", ["levers", *arguments])
    levers.main()
    lines = capsys.readouterr().out.splitlines()[2:]
    return [line.strip("| ").split(" | ") for line in lines]


@pytest.mark.slow
def test_each_lever_gets_a_row_and_packing_writes_less(monkeypatch, capsys, tmp_path):
    hits = table(monkeypatch, capsys, tmp_path, "hits", "64")
    assert [row[1] for row in hits] == list(levers.LEVERS)
    _, raw, packed = table(monkeypatch, capsys, tmp_path, "writes", "64", "64", "512")
    assert 0 < float(packed[-1]) < 0.8 * float(raw[-1])

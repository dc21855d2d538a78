"""`warmturn cache` on a folder whose history is partly packed and partly raw."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from warmturn.cli import app
from warmturn.store import format, inventory

FIXTURE = Path(__file__).parents[1] / "fixtures" / "cache" / "v2"


@pytest.fixture
def packed_file(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "v1")
    [path] = tmp_path.rglob("*.v2.state")
    return path


def cache_command(folder, *words):
    return CliRunner().invoke(app, ["cache", *words, "--cache-dir", str(folder)])


def test_list_shows_the_raw_size_beside_the_stored_one(tmp_path, packed_file):
    listing = json.loads(cache_command(tmp_path, "list", "--json").stdout)
    [row] = listing["models"]
    assert row["bytes"] == sum(path.stat().st_size for path in packed_file.parent.iterdir())
    assert row["raw_bytes"] - row["bytes"] == 160 - 130
    assert (row["files"], row["damaged"], row["tokens"], listing["unknown"]) == (3, 0, 10, [])
    assert f"packed from {listing['raw_bytes']} B" in cache_command(tmp_path, "list").stdout


def test_verify_finds_nonsense_behind_a_right_checksum(tmp_path, packed_file):
    assert cache_command(tmp_path, "verify").exit_code == 0
    [record] = [f.record for f in inventory.objects(packed_file.parent) if f.packed_bytes]
    nonsense = np.arange(100, dtype=np.uint8)
    packed_file.write_bytes(format.encode_header(record, nonsense) + nonsense.tobytes())
    result = cache_command(tmp_path, "verify", "--remove")
    assert result.exit_code == 1 and packed_file.name in result.stdout
    assert not packed_file.exists()


@pytest.mark.parametrize("words", [["clear"], ["prune", "--max-size", "0"]])
def test_both_formats_are_kept_and_removed_alike(tmp_path, packed_file, words):
    assert "Removed 0 files" in cache_command(tmp_path, "prune").stdout
    assert "Removed 3 files" in cache_command(tmp_path, *words).stdout
    assert not list(tmp_path.rglob("*.state"))

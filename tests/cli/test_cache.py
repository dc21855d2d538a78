import json
import os
import random
import shutil
import time

import numpy as np
import pytest
from serving import GREEDY, greedy, save_model
from typer.testing import CliRunner

import warmturn
from warmturn.cli import app
from warmturn.core.spec import StateClass
from warmturn.errors import ConfigError
from warmturn.store import inventory
from warmturn.store.keyed.store import Item, KeyedStore

OLD, NEW = (random.Random(seed).choices(range(20, 600), k=300) for seed in (1, 2))


def open_llm(model, folder):
    return warmturn.LLM(
        model.folder, device="cpu", dtype="float32", device_cache="64MiB", cache_dir=folder
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its cache holds a history of three days ago, and a new one that grew in two steps."""
    model = save_model(tmp_path_factory.mktemp("model"))
    model.cache = tmp_path_factory.mktemp("cache")
    for prompt, days in ((OLD, 3), (NEW[:150], 4), (NEW, 0)):
        known = set(model.cache.rglob("*.state"))
        with open_llm(model, model.cache) as llm:
            llm.complete(prompt, max_tokens=1, **GREEDY)
        for path in set(model.cache.rglob("*.state")) - known:
            os.utime(path, (time.time() - days * 86400,) * 2)
    return model


@pytest.fixture
def folder(model, tmp_path):
    return shutil.copytree(model.cache, tmp_path / "cache")


def run(folder, *words, status=0):
    command = ["cache", *words, "--cache-dir", str(folder)]
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code == status
    return result.stdout


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.state"))


def hit(model, llm, prompt):
    result = llm.complete(prompt, max_tokens=1, logprobs=0, **GREEDY)
    wanted = greedy(model, prompt, 1)[1][0]
    assert result.choices[0].logprobs[0].logprob == pytest.approx(wanted, abs=1e-4)
    return result.usage.cached_tokens


def test_list_accounts_for_every_byte(folder):
    (row,) = json.loads(run(folder, "list", "--json"))["models"]
    assert row["bytes"] == sum(row["bytes_by_class"].values()) == size(folder)
    assert (row["tokens"], row["tenants"]) == (600, 1)
    assert row["id"][:8] in run(folder, "list", "--model", row["id"][:8])
    with pytest.raises(ConfigError, match="not the id"):
        run(folder, "clear", "--model", "")


def test_verify_finds_a_flipped_bit_and_a_cut_file(folder):
    assert "0 damaged" in run(folder, "verify")
    flipped, cut, *rest = folder.rglob("*.state")
    data = flipped.read_bytes()
    flipped.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.truncate(cut, 50)
    said = run(folder, "verify", status=1)
    assert flipped.name in said and cut.name in said and flipped.exists()
    run(folder, "verify", "--remove", status=1)
    assert set(folder.rglob("*.state")) == set(rest)


def test_age_spares_the_old_start_of_a_recent_history(model, folder):
    assert "Would remove" in run(folder, "prune", "--older-than=1s", "--dry-run")
    run(folder, "prune")
    assert size(folder) == size(model.cache)
    run(folder, "prune", "--older-than=2d")
    with open_llm(model, folder) as llm:
        assert [hit(model, llm, prompt) for prompt in (OLD, NEW[:150], NEW)] == [0, 149, 299]


def test_size_cuts_a_history_from_its_end(model, folder):
    run(folder, "prune", "--older-than=2d")
    limit = size(folder) * 2 // 3
    run(folder, "prune", f"--max-size={limit}")
    assert size(folder) <= limit
    with open_llm(model, folder) as llm:
        assert 149 <= hit(model, llm, NEW) < 299


def test_no_limit_leaves_a_file_without_what_it_needs(model):
    stored = list(inventory.objects(*inventory.models(model.cache)))
    for limit in range(0, size(model.cache), size(model.cache) // 50):
        left = set(stored) - set(inventory.to_prune(stored, limit, 0))
        assert sum(file.size for file in left) <= limit
        records = [file.record for file in left]
        parents = {record.parent for record in records} - {record.root for record in records}
        assert parents == {record.key for record in records if record.kind == "full"}


def test_clear_beside_a_server_takes_only_its_own_files(model, folder):
    (objects,) = inventory.models(folder)
    others = [folder / "notes.txt", objects / "game.state"]
    others.append(objects / f"{'0' * 64}.{os.getpid()}.partial")
    with open_llm(model, folder) as llm:
        for path in others:
            path.write_text("keep")
        run(folder, "clear")
        assert {path for path in folder.rglob("*") if path.is_file()} == set(others)
        assert [hit(model, llm, NEW) for _ in range(2)] == [0, 299]
    assert "0 damaged" in run(folder, "verify") and size(folder) > 1000


def test_every_rank_of_a_plug_in_is_listed_and_cleared(tmp_path):
    for rank in range(3):
        store = KeyedStore("model", (), {"namespace": "n", "cache_dir": tmp_path}, rank)
        store.write([Item(b"name", StateClass.FULL, 1000)], [np.zeros(1000, np.uint8)])
    (row,) = json.loads(run(tmp_path, "list", "--json"))["models"]
    assert (row["files"], row["bytes"]) == (3, size(tmp_path))
    assert "Checked 3 files" in run(tmp_path, "verify", "--model", row["id"])
    run(tmp_path, "clear")
    assert not any(path.is_file() for path in tmp_path.rglob("*"))

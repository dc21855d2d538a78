import json
import os
import random
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from serving import GREEDY, greedy, save_model
from typer.testing import CliRunner

import warmturn
from warmturn.cli import app
from warmturn.core.spec import StateClass
from warmturn.errors import ConfigError
from warmturn.models.checkpoint.hub import name_of
from warmturn.store import inventory, names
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
    assert str(model.folder) in run(folder, "list")


def test_every_rank_of_a_plug_in_is_listed_and_cleared(tmp_path):
    for rank in range(3):
        store = KeyedStore("model", (), {"namespace": "n", "cache_dir": tmp_path}, rank)
        store.write([Item(b"name", StateClass.FULL, 1000)], [np.zeros(1000, np.uint8)])
    (row,) = json.loads(run(tmp_path, "list", "--json"))["models"]
    assert (row["files"], row["bytes"]) == (3, size(tmp_path))
    assert row["name"] == "model"
    assert "Checked 3 files" in run(tmp_path, "verify", "--model", row["id"])
    run(tmp_path, "clear")
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


def test_list_names_the_model_and_a_name_selects_it(model, folder):
    (row,) = json.loads(run(folder, "list", "--json"))["models"]
    assert row["name"] == str(model.folder) and row["variant"].startswith("float32")
    assert f"{row['id'][:8]}  {model.folder} (float32" in run(folder, "list")
    run(folder, "clear", "--model", str(model.folder))
    assert not [*folder.rglob("*.state"), *folder.rglob("*.json")]


@pytest.mark.parametrize("content", [None, b"", b'{"name": 7}', b'{"name": "\xff"}'])
def test_a_folder_without_names_lists_and_hits_and_is_then_named(model, folder, content):
    (path,) = (folder / names.ROOT).iterdir()
    if content is None:
        shutil.rmtree(path.parent)
    else:
        path.write_bytes(content)
    (row,) = json.loads(run(folder, "list", "--json"))["models"]
    assert (row["name"], row["tokens"]) == (None, 600)
    with open_llm(model, folder) as llm:
        assert hit(model, llm, NEW) == 299
    assert str(model.folder) in run(folder, "list")


def test_a_name_of_version_1_opens():
    folder = Path(__file__).parents[1] / "fixtures" / "names"
    expected = names.ModelName("HuggingFaceTB/SmolLM2-135M-Instruct", "bfloat16, native")
    assert names.load(folder, "0123456789abcdef" * 4) == expected


@pytest.mark.parametrize("file", ["", "/Q4/model-Q4_K_M.gguf"])
def test_a_download_has_its_name_on_the_hub(file):
    assert name_of(Path(f"/hub/models--org--a-b/snapshots/{'0a' * 20}{file}")) == f"org/a-b{file}"


def test_list_shows_what_else_is_in_the_folder(folder):
    (folder / "tokenizers" / "id").mkdir(parents=True)
    (folder / "tokenizers" / "id" / "tokenizer.json").write_bytes(bytes(2048))
    (folder / "my\x1b[2Jnotes").touch()
    said = run(folder, "list")
    assert "tokenizers/  2 KiB" in said and r"my\x1b[2Jnotes" in said
    assert json.loads(run(folder, "list", "--json"))["unknown"] == ["my\x1b[2Jnotes"]

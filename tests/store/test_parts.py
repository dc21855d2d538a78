"""The ranks' parts of stored objects. In the fixture, each byte of rank r's state is r + 1."""

import json
import shutil
from pathlib import Path

import pytest
from memory_store import MemoryStore
from typer.testing import CliRunner

from warmturn.cli import app
from warmturn.core.spec import StateClass
from warmturn.store import inventory
from warmturn.store.disk import DiskTier
from warmturn.store.format import DamagedError
from warmturn.store.packing.codecs import Packed, from_stored
from warmturn.store.parts import WHOLE, Part
from warmturn.store.remote.objects import Objects

FIXTURE = Path(__file__).parents[1] / "fixtures" / "parts"
MODEL = "f" * 32
PARTS = Part(0, 2).all
OBJECTS = list(inventory.objects(FIXTURE / "v1" / MODEL))
RECORDS = [stored.record for stored in OBJECTS]


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(FIXTURE / "v1", tmp_path / "v1")
    return tmp_path


def files(folder):
    return sorted(folder.rglob("*.state"))


def size(folder):
    return sum(path.stat().st_size for path in files(folder))


def path_of(folder, kind, rank):
    [stored] = [stored for stored in OBJECTS if stored.record.kind is kind]
    return folder / "v1" / MODEL / stored.parts[rank].path.name


def bytes_in(state, record):
    raw = state.codec.unpack(state, record.nbytes) if isinstance(state, Packed) else state
    return set(raw.tolist())


def run(folder, *words, status=0):
    command = ["cache", *words, "--cache-dir", str(folder)]
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code == status
    return result.stdout


def test_files_of_version_1(folder):
    first, second = (DiskTier(folder, MODEL, 2**20, part=part) for part in PARTS)
    assert {record.kind for record in first.scan()} == set(StateClass)
    second.adopt()
    assert first.foreign_bytes == second.foreign_bytes == first.damaged == 0
    assert first._total_bytes + second._total_bytes == size(folder)
    for record in RECORDS:
        assert [bytes_in(tier.read(record), record) for tier in (first, second)] == [{1}, {2}]


def test_remote_values_of_version_1():
    store = MemoryStore()
    for key, value in json.loads((FIXTURE / "remote.json").read_text()).items():
        store.put(key, bytes.fromhex(value))
    first, second = (Objects(store, part=part) for part in PARTS)
    for record in RECORDS:
        states = [from_stored(record, objects.read_stored(record)) for objects in (first, second)]
        assert [bytes_in(state, record) for state in states] == [{1}, {2}]
    for stranger in (WHOLE, Part(0, 4)):
        assert not any(Objects(store, part=stranger).has_all_pieces(RECORDS))

    assert first.has_all_pieces(RECORDS, every_part=True) == [True] * 3
    store.delete(second.first_pieces(RECORDS[0]))
    assert first.has_all_pieces(RECORDS) == [True] * 3
    assert first.has_all_pieces(RECORDS, every_part=True) == [False, True, True]


def test_a_part_in_a_siblings_place_is_damaged(folder):
    shutil.copy(*(path_of(folder, StateClass.RECURRENT, rank) for rank in (0, 1)))
    [record] = [record for record in RECORDS if record.kind is StateClass.RECURRENT]
    with pytest.raises(DamagedError):
        DiskTier(folder, MODEL, 2**20, part=PARTS[1]).read(record)
    first = DiskTier(folder, MODEL, 2**20, part=PARTS[0])
    assert len(first.scan()) == 2 and first.damaged == 1 and len(files(folder)) == 4


def test_another_model_evicts_all_parts_together(folder):
    other = DiskTier(folder, "e" * 32, size(folder))
    other.scan()
    assert other.foreign_bytes == size(folder)
    other.write(RECORDS[0], other.buffer(RECORDS[0]))
    left = list(inventory.objects(folder / "v1" / MODEL))
    assert len(left) < 3 and all(stored.record for stored in left)


def test_the_cache_command_counts_all_parts_as_one_model(folder):
    [row] = json.loads(run(folder, "list", "--json"))["models"]
    assert (row["files"], row["tokens"], row["bytes"]) == (6, 10, size(folder))
    assert "Removed 0 files" in run(folder, "prune")

    path_of(folder, StateClass.WINDOW, 0).unlink()
    assert "the part of rank 0 is missing" in run(folder, "verify", "--remove", status=1)
    assert len(files(folder)) == 4
    assert "Removed 4 files" in run(folder, "clear") and not files(folder)

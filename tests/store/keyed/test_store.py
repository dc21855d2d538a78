"""The keyed store without an engine. tests/integrations/engines tests it inside the real ones."""

import errno
import multiprocessing
import os
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from parameters import slow

from warmturn.core.spec import StateClass
from warmturn.errors import ConfigError
from warmturn.store import format, inventory
from warmturn.store.keyed.store import Item, KeyedStore

ITEMS = [Item(bytes([n]), list(StateClass)[n % 3], 1000) for n in range(12)]


def fill(store, items):
    """Write each item, with a value that repeats the first byte of its name."""
    assert all(store.write(items, [np.full(1000, item.name[0], np.uint8) for item in items]))


def open_store(folder, quota="1MiB", namespace="n"):
    return KeyedStore(
        "model", (), {"namespace": namespace, "cache_dir": folder, "disk_cache": quota}
    )


def reads_back(store, item):
    value = np.empty(1000, np.uint8)
    return store.has([item]) == [True] and store.read(item, value) and (value == item.name[0]).all()


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def in_processes(*jobs):
    """Run each function in its own process, all at the same time, and return the exit codes."""
    processes = [multiprocessing.get_context("fork").Process(target=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def die_writing(folder, item, quota):
    """Kill a writer when its file is complete, but not yet in place."""

    def work():
        Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        fill(open_store(folder, quota), [item])

    assert in_processes(work) in ([-signal.SIGKILL], [0])


def test_the_quota_holds_and_the_least_recently_used_go(tmp_path):
    store = KeyedStore("model", (), {"namespace": "n", "cache_dir": tmp_path, "disk_cache": 8000})
    for item in ITEMS:
        fill(store, [item])
        assert store.has(ITEMS[:1]) == [True]
        assert sum(path.stat().st_size for path in tmp_path.rglob("*.state")) <= 8000
    assert store.has(ITEMS) == [True, *[False] * 6, *[True] * 5]
    [folder] = inventory.models(tmp_path)
    assert not inventory.to_prune(list(inventory.objects(folder)), 8000, before=0)


def test_ranks_keep_their_own_quotas_and_read_what_their_writer_stores(tmp_path):
    options = {"namespace": "n", "cache_dir": tmp_path, "disk_cache": 8000}
    first, second = (KeyedStore("model", (), options, rank, writer=0) for rank in (0, 1))
    fill(first, ITEMS[:5])
    fill(second, ITEMS[5:10])
    value = np.empty(1000, np.uint8)
    assert second.read(ITEMS[4], value) and (value == 4).all()
    first, second = (KeyedStore("model", (), options, rank, writer=0) for rank in (0, 1))
    fill(first, ITEMS[10:11])
    fill(second, ITEMS[11:])
    assert all(second.has(ITEMS)) and sum(first.has(ITEMS)) == 6


def test_unknown_weights_no_tier_or_a_bad_port_is_refused(tmp_path, monkeypatch):
    monkeypatch.delenv("WARMTURN_REMOTE_CACHE", raising=False)
    with pytest.raises(ConfigError, match="give the storage a namespace"):
        KeyedStore(str(tmp_path), (), {"cache_dir": tmp_path})
    with pytest.raises(ConfigError, match="needs a disk cache or a remote cache"):
        KeyedStore("model", (), {"namespace": "n", "disk_cache": 0})
    with pytest.raises(ConfigError, match="metrics on port many"):
        KeyedStore("model", (), {"namespace": "n", "cache_dir": tmp_path, "metrics_port": "many"})


@pytest.mark.parametrize("seed", [0, *slow(1, 2, 3)])
def test_with_room_to_spare_whatever_was_saved_hits(tmp_path, seed):
    """Three writers share a folder, through restarts, kills, deletions and another model's use."""
    rng = random.Random(seed)
    folder = tmp_path / "cache"
    quota = 100_000
    items = [Item(bytes([n]), StateClass.FULL, 1000) for n in range(40)]
    stores = [open_store(folder, quota) for _ in range(3)]
    saved = set()
    events = {"write": 30, "restart": 4, "kill": 1, "other model": 3, "delete": 1}
    for event in rng.choices(list(events), events.values(), k=100):
        writer = rng.randrange(3)
        item = rng.choice(items)
        if event == "write":
            fill(stores[writer], [item])
            saved.add(item)
        elif event == "restart":
            stores[writer] = open_store(folder, quota)
        elif event == "kill":
            die_writing(folder, item, quota)
        elif event == "other model":
            fill(open_store(folder, quota, namespace="other"), [rng.choice(ITEMS)])
        else:
            shutil.rmtree(folder, ignore_errors=True)
            saved.clear()
        reader = rng.choice(stores)
        assert reader.has(items) == [item in saved for item in items]
        assert item not in saved or reads_back(reader, item)
    assert all(reads_back(open_store(folder, quota), item) for item in saved)
    assert not list(folder.rglob("*.partial"))


@pytest.mark.parametrize("quota", [30_000, 400_000])
def test_processes_that_write_at_once_share_one_quota(tmp_path, quota):
    items = [Item(bytes([n]), StateClass.FULL, 1000) for n in range(200)]
    stores = [open_store(tmp_path, quota) for _ in range(3)]

    def writer(number):
        share = items[number * 60 : number * 60 + 80]  # this overlaps the next writer's
        return lambda: fill(stores[number], share)

    assert in_processes(*map(writer, range(3))) == [0, 0, 0]
    hits = sum(reads_back(stores[0], item) for item in items)
    assert folder_bytes(tmp_path) <= quota
    assert hits == 200 or folder_bytes(tmp_path) > 0.8 * quota


def test_other_models_unfinished_files_and_a_lowered_quota_all_count(tmp_path):
    fill(open_store(tmp_path, namespace="other"), ITEMS)
    [other] = inventory.models(tmp_path)
    (other / f"{'0' * 64}.{os.getpid()}.partial").write_bytes(bytes(3000))
    store = open_store(tmp_path, 8000)
    assert folder_bytes(tmp_path) <= 8000
    fill(store, ITEMS[:4])
    assert folder_bytes(tmp_path) <= 8000 and all(store.has(ITEMS[:4]))


def test_a_restart_keeps_the_order_of_use(tmp_path):
    store = open_store(tmp_path, 8000)
    fill(store, ITEMS[:6])
    store.has(ITEMS[:6])
    restarted = open_store(tmp_path, 8000)
    fill(restarted, ITEMS[6:8])
    # A history is evicted from its end.
    assert restarted.has(ITEMS[:6]) == [*[True] * 4, False, False]


def test_a_writer_in_another_container_is_not_taken_for_dead(tmp_path, monkeypatch):
    store = open_store(tmp_path)
    monkeypatch.setattr("psutil.pid_exists", lambda pid: False)

    class Watched(np.ndarray):
        @property
        def data(self):
            """Start another engine at the moment when the value is being written."""
            open_store(tmp_path)
            return np.asarray(self).data

    assert store.write(ITEMS[:1], [np.zeros(1000, np.uint8).view(Watched)]) == [True]
    assert reads_back(store, ITEMS[0])


def test_a_torn_value_is_written_again_and_a_shortage_deletes_nothing(tmp_path, monkeypatch):
    store = open_store(tmp_path)
    fill(store, ITEMS[:1])
    os.truncate(*tmp_path.rglob("*.state"), 500)
    fill(store, ITEMS[:1])

    def short_of_files(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr(format, "read_state", short_of_files)
        assert not reads_back(store, ITEMS[0])
    assert reads_back(store, ITEMS[0])


def test_a_deletion_is_a_fault_and_another_writers_eviction_is_not(tmp_path):
    first, second = open_store(tmp_path, 8000), open_store(tmp_path, 8000)
    fill(first, ITEMS[:6])
    fill(second, ITEMS[6:9])
    assert first.has(ITEMS[:6]).count(False) == 3 and not first.ledger.faults
    shutil.rmtree(tmp_path)
    for _ in range(2):
        assert not any(first.has(ITEMS[:6]))
        assert first.ledger.faults == {("disk", "damaged"): 3}

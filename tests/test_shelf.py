"""The plug-ins' storage, without an engine. tests/engines has it inside the real ones."""

import numpy as np
import pytest

from warmturn.errors import ConfigError
from warmturn.integrations.shelf import Item, Shelf
from warmturn.spec import StateClass
from warmturn.store import inventory

ITEMS = [Item(bytes([n]), list(StateClass)[n % 3], 1000) for n in range(12)]


def fill(shelf, items):
    assert all(shelf.write(items, [np.full(1000, item.name[0], np.uint8) for item in items]))


def test_the_quota_holds_and_the_least_recently_used_go(tmp_path):
    shelf = Shelf("model", (), {"namespace": "n", "cache_dir": tmp_path, "disk_cache": 8000})
    for item in ITEMS:
        fill(shelf, [item])
        assert shelf.has(ITEMS[:1]) == [True]
        assert sum(path.stat().st_size for path in tmp_path.rglob("*.state")) <= 8000
    assert shelf.has(ITEMS) == [True, *[False] * 6, *[True] * 5]
    [folder] = inventory.models(tmp_path)
    assert not inventory.to_prune(list(inventory.objects(folder)), 8000, before=0)


@pytest.mark.parametrize("change", ["nothing", "weights", "config", "layout"])
def test_another_model_under_the_same_name_misses(change, tmp_path):
    files = {"weights": tmp_path / "model.safetensors", "config": tmp_path / "config.json"}
    for path in files.values():
        path.write_bytes(b"a" * 100_000)
    options = {"cache_dir": tmp_path / "cache"}
    fill(Shelf(str(tmp_path), False, options), ITEMS[:1])
    if change in files:
        files[change].write_bytes(b"a" * 99_999 + b"b")
    again = Shelf(str(tmp_path), change == "layout", options)
    assert again.read(ITEMS[0], np.empty(1000, np.uint8)) == (change == "nothing")


def test_ranks_keep_their_own_quotas_and_read_what_their_writer_stores(tmp_path):
    options = {"namespace": "n", "cache_dir": tmp_path, "disk_cache": 8000}
    first, second = (Shelf("model", (), options, rank, writer=0) for rank in (0, 1))
    fill(first, ITEMS[:5])
    fill(second, ITEMS[5:10])
    assert second.read(ITEMS[4], value := np.empty(1000, np.uint8)) and (value == 4).all()
    first, second = (Shelf("model", (), options, rank, writer=0) for rank in (0, 1))
    fill(first, ITEMS[10:11])
    fill(second, ITEMS[11:])
    assert all(second.has(ITEMS)) and sum(first.has(ITEMS)) == 6


def test_unknown_weights_no_tier_or_a_bad_port_is_refused(tmp_path, monkeypatch):
    monkeypatch.delenv("WARMTURN_REMOTE_CACHE", raising=False)
    with pytest.raises(ConfigError, match="give the storage a namespace"):
        Shelf(str(tmp_path), (), {"cache_dir": tmp_path})
    with pytest.raises(ConfigError, match="needs a disk cache or a remote cache"):
        Shelf("model", (), {"namespace": "n", "disk_cache": 0})
    with pytest.raises(ConfigError, match="metrics on port many"):
        Shelf("model", (), {"namespace": "n", "cache_dir": tmp_path, "metrics_port": "many"})

"""The keyed store never serves one checkpoint with another's state."""

import hashlib
import json
import mmap
import os
import re
import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import pytest

from warmturn.core.spec import StateClass
from warmturn.errors import ConfigError
from warmturn.store.keyed.checkpoint import CheckpointHasher, LoadOptions, Source
from warmturn.store.keyed.store import Item, KeyedStore

ITEM = Item(b"name", StateClass.FULL, 16)
OLD_VALUES = Path(__file__).parents[2] / "fixtures" / "keyed" / "v1"
FILE_BYTES = 2 << 20
UNSAMPLED = 20_000  # the offset of a byte that lies between two of version 1's samples


def save(folder, *names):
    """Write a checkpoint: a config, and a file of zeros for each name."""
    for name in ("config.json", *names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"{}" if name == "config.json" else bytes(FILE_BYTES))
    return folder


def edit(file):
    """Change one byte in place, leaving the file's size and modification time as they were."""
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(min(UNSAMPLED, before.st_size - 1))
        stream.write(b"\1")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def hits(tmp_path):
    """Return a function that opens a store, reports whether it has `ITEM`, and then writes it."""

    def start(model, layout=(), namespace=None, **more):
        options = {"cache_dir": tmp_path / "cache", "namespace": namespace}
        store = KeyedStore(str(model), layout, options, **more)
        found = store.read(ITEM, np.empty(16, np.uint8))
        assert store.write([ITEM], [np.zeros(16, np.uint8)]) == [True]
        return found

    return start


@pytest.fixture
def saving_digests(monkeypatch):
    """Have digests saved even for new files, and on any file system."""
    monkeypatch.setattr("warmturn.store.digests._SETTLED_NS", 0)
    monkeypatch.setattr("warmturn.store.digests._MEMORY_FILE_SYSTEMS", ())


@pytest.mark.parametrize(
    "name",
    [
        *("model.safetensors", "pytorch_model.bin", "consolidated.00.pth", "model.gguf"),
        *("model.tensors", "tensors/part-1.safetensors", "experts.unheard-of"),
        *("config.json", "params.json", "hf_quant_config.json", "modeling.py"),
    ],
)
def test_one_changed_byte_in_any_file_is_a_miss(tmp_path, hits, name):
    model = save(tmp_path / "model", "first.safetensors", name)
    assert [hits(model), hits(model)] == [False, True]
    edit(model / name)
    assert not hits(model)


@pytest.mark.parametrize("place", ["index", "link", "split file"])
def test_weights_count_wherever_they_lie(tmp_path, hits, place):
    model = save(tmp_path / "model")
    outside = save(tmp_path / "outside", "a.safetensors")
    changed = outside / "a.safetensors"
    if place == "index":
        index = {"weight_map": {"weight": "../outside/a.safetensors"}}
        (model / "model.safetensors.index.json").write_text(json.dumps(index))
    elif place == "link":
        (model / "tensors").symlink_to(outside)
        (outside / "circle").symlink_to(model)
    else:
        save(model, "m-00001-of-00002.gguf", "m-00002-of-00002.gguf")
        changed = model / "m-00002-of-00002.gguf"
        model = model / "m-00001-of-00002.gguf"
    assert [hits(model, namespace="n") for _ in range(2)] == [False, True]
    edit(changed)
    assert not hits(model, namespace="n")


def test_swapped_files_and_another_layout_miss(tmp_path, hits):
    model = save(tmp_path / "model", "rank-0.safetensors", "rank-1.safetensors")
    edit(model / "rank-0.safetensors")
    assert not hits(model) and not hits(model, layout="other")
    edit(model / "rank-1.safetensors")
    save(model, "rank-0.safetensors")
    assert not hits(model)


def test_moving_a_model_or_adding_files_that_change_no_state_still_hits(tmp_path, hits):
    model = save(tmp_path / "model", "model.safetensors")
    assert not hits(model)
    for path in model.iterdir():
        path.rename(tmp_path / path.name)  # so the cache folder now lies inside it
    for name in ("README.md", "server.log", "chat_template.jinja", ".gitattributes"):
        (tmp_path / name).write_text("new")
    assert hits(tmp_path)


def test_a_hub_id_is_the_revision_that_was_loaded(tmp_path, hits, monkeypatch):
    monkeypatch.setattr("warmturn.store.keyed.checkpoint.HF_HUB_CACHE", tmp_path / "hub")
    repo = tmp_path / "hub" / "models--org--name"
    save(repo / "snapshots" / "one", "model.safetensors")
    edit(save(repo / "snapshots" / "two", "model.safetensors") / "model.safetensors")
    with pytest.raises(ConfigError, match="give the storage a namespace"):
        hits("org/name")
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text("one")
    assert not hits("org/name") and hits("org/name", load_options=LoadOptions("one"))
    (repo / "refs" / "main").write_text("two")
    assert not hits("org/name") and hits("org/name", load_options=LoadOptions("two"))

    weights = save(tmp_path / "downloads" / repo.name / "snapshots" / "two", "model.safetensors")
    (weights / "model.safetensors").write_bytes(b"other weights")
    assert not hits("org/name", load_options=LoadOptions("two", str(tmp_path / "downloads")))


def test_a_second_start_hashes_nothing_and_still_sees_an_edit(
    tmp_path, hits, saving_digests, monkeypatch
):
    model = save(tmp_path / "model", "model.safetensors")
    assert not hits(model)
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        assert hits(model)
    edit(model / "model.safetensors")
    assert not hits(model)


@pytest.mark.parametrize("place", [None, "/dev/shm"])
def test_an_edit_through_an_open_memory_map_is_seen(tmp_path, hits, monkeypatch, place):
    if place and not os.access(place, os.W_OK):
        pytest.skip(f"there is no {place}")
    monkeypatch.setattr("warmturn.store.digests._SETTLED_NS", 0)
    with TemporaryDirectory(dir=place or tmp_path) as folder:
        model = save(Path(folder), "model.safetensors")
        with (model / "model.safetensors").open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
            data[UNSAMPLED] = 1
            assert [hits(model), hits(model)] == [False, True]
            time.sleep(0.02)  # a tick of the file system's clock
            data[UNSAMPLED] = 2
            assert not hits(model)


def test_the_digest_of_a_checkpoint_is_stable(tmp_path):
    """If the digest changed, all that users have stored would miss."""
    model = str(save(tmp_path / "model", "part/model.safetensors"))
    options = LoadOptions(
        settings={"b": {2: (1.5, None)}, "a": {"y", "x"}}, extra_sources=[Source(model)]
    )
    assert CheckpointHasher(tmp_path).digest(model, options, "n")[:16] == "2adadc3524e6dcdf"


@pytest.fixture(params=["disk", "remote"])
def old_options(request, tmp_path, monkeypatch):
    """Return the options of a tier that holds version 1's fixture, with no room for more."""
    options = {"cache_dir": tmp_path, "namespace": "n", "disk_cache": 600}
    if request.param == "disk":
        shutil.copytree(OLD_VALUES, tmp_path / "v1")
        return options
    values = {f"warmturn/1/{f.stem}/0": f.read_bytes() for f in OLD_VALUES.rglob("*.state")}
    client = SimpleNamespace(
        present=lambda keys: [key in values for key in keys],
        get=lambda keys: [values.get(key) for key in keys],
        put=values.__setitem__,
    )
    monkeypatch.setattr("warmturn.store.keyed.store.connect", lambda url: client)
    return options | {"disk_cache": 0, "remote_cache": "redis://"}


def count_old_values(options, **more):
    """Return how many of the fixture's three values a newly opened store finds."""
    store = KeyedStore("a model", "a layout", options, **more)
    value = np.empty(16, np.uint8)
    items = [Item(b"name", kind, 16) for kind in StateClass]
    found = store.has(items)
    for number, item in enumerate(items):
        assert store.read(item, value) == found[number]
        assert not found[number] or (value == number).all()
    return sum(found)


def test_old_values_are_migrated_only_once_the_user_names_the_checkpoint(old_options, caplog):
    assert count_old_values(old_options) == 0
    [checkpoint] = re.findall(r'add "migrate": "(.*?)"', caplog.text)
    with pytest.raises(ConfigError, match=f'give "migrate": "{checkpoint}"'):
        count_old_values(old_options | {"migrate": True})
    caplog.clear()
    assert count_old_values(old_options | {"migrate": checkpoint}) == 3
    assert count_old_values(old_options) == 3
    assert not caplog.text


def test_the_migrate_option_does_not_apply_to_another_checkpoint(old_options, caplog):
    count_old_values(old_options)
    [checkpoint] = re.findall(r'add "migrate": "(.*?)"', caplog.text)
    changed = LoadOptions(settings={"quantization": "fp8"})
    assert count_old_values(old_options | {"migrate": checkpoint}, load_options=changed) == 0
    assert f"{checkpoint} is not the checkpoint now loaded" in caplog.text

"""Packed weights are kept between starts, and nothing that goes wrong with them changes a logit."""

import errno
import gc
import json
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from typer.testing import CliRunner

from warmturn.cli import app
from warmturn.errors import ModelError
from warmturn.models.checkpoint.tensors import FileTensor
from warmturn.runner.loading import load
from warmturn.settings import Settings
from warmturn.store import packed
from warmturn.store.packed import PackedFolder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.save("mixtral", folder, num_hidden_layers=1)
    return folder


@pytest.fixture
def start(folder, tmp_path, monkeypatch):
    """Loads a model as a server does, but as if it were large."""
    monkeypatch.setattr("warmturn.runner.fit._LEAST_PACKED_BYTES", 0)
    monkeypatch.setattr("warmturn.models.checkpoint.packed._LEAST_BYTES", 0)

    def start(path=folder, **settings):
        defaults = {"quantization": "int4", "kernels": "native", "cache_dir": tmp_path / "cache"}
        return load(path, Settings(device="cpu", **defaults | settings))

    return start


@pytest.fixture
def is_right(folder, drive, tokens):
    plain = load(folder, Settings(device="cpu", quantization="int4", disk_cache=0))
    expected = drive(plain).logits(tokens)
    return lambda model: drive(model).logits(tokens).equal(expected)


def stored(tmp_path):
    return sorted((tmp_path / "cache").glob("packed-v1/*/*"))


def stored_bytes(tmp_path):
    return sum(path.stat().st_size - 16 for path in stored(tmp_path))


def cache_command(tmp_path, *words):
    return CliRunner().invoke(app, ["cache", *words, "--cache-dir", str(tmp_path / "cache")])


def test_a_second_start_reads_no_matrix_and_gives_the_same_bits(
    start, is_right, tmp_path, monkeypatch
):
    first = start()
    assert first.packed_cache.reused_bytes == 0 and is_right(first)
    assert all(stat.S_IMODE(path.stat().st_mode) == 0o400 for path in stored(tmp_path))
    read = set()
    read_rows = FileTensor.read_rows
    monkeypatch.setattr(
        FileTensor, "read_rows", lambda self, *rest: read.add(self.name) or read_rows(self, *rest)
    )
    second = start()
    assert second.packed_cache.reused_bytes == stored_bytes(tmp_path) and is_right(second)
    assert [name.rpartition("moe.")[2] for name in read] == ["gate.weight"]  # a small tensor
    assert second.mapped_bytes == stored_bytes(tmp_path)


def test_damaged_files_are_packed_again(start, is_right, tmp_path):
    start()
    paths = stored(tmp_path)
    good = [path.read_bytes() for path in paths]
    flipped = bytearray(good[0])
    flipped[len(flipped) // 2] ^= 1
    # A file under another's name is damaged too, though its checksum is that of its bytes.
    twin = next(data for data in good if data != good[4])
    for path, data in zip(paths, [flipped, good[1][:-20], b"", good[3] + b"x", twin], strict=False):
        path.unlink()
        path.write_bytes(data)
    assert cache_command(tmp_path, "verify").stdout.count("fail their checksum") == 5
    assert is_right(start())
    assert [path.read_bytes() for path in paths] == good
    assert cache_command(tmp_path, "verify").exit_code == 0


def test_a_full_disk_leaves_no_unfinished_file(start, is_right, tmp_path, monkeypatch, caplog):
    opened = []

    def open_until_full(path, flags):
        opened.append(os.open(path, flags, 0o400))
        if len(opened) > 2:
            os.close(opened.pop())
            raise OSError(errno.ENOSPC, "No space left on device")
        return opened[-1]

    monkeypatch.setattr(packed, "_open_read_only", open_until_full)
    assert is_right(start())
    assert [path.suffix for path in stored(tmp_path)] == [".packed"] * 2
    assert caplog.text.count("No space left") == 1


def test_an_unusable_folder_is_only_a_warning(start, is_right, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file")
    assert is_right(start())
    assert "without the packed cache" in caplog.text


def test_the_command_lists_and_clears_it_beside_a_running_model(start, is_right, tmp_path):
    model = start()
    (row,) = json.loads(cache_command(tmp_path, "list", "--json").stdout)["packed"]
    assert row["id"] == model.fingerprint[:32]
    assert row["bytes"] == sum(path.stat().st_size for path in stored(tmp_path))
    assert model.fingerprint[:8] in cache_command(tmp_path, "list").stdout
    cache_command(tmp_path, "clear", "--model", model.fingerprint[:6])
    assert not stored(tmp_path) and is_right(model)


@pytest.mark.parametrize(
    "settings",
    [
        {"packed_cache": 0},
        {"packed_cache": 1000},
        {"disk_cache": 0},
        {"quantization": None},
        {"kernels": "torch"},
    ],
)
def test_nothing_is_kept_if_it_is_off_or_would_gain_nothing(start, tmp_path, settings):
    assert start(**settings).packed_cache is None and not stored(tmp_path)


def test_a_lower_quota_holds_even_for_a_model_that_exceeds_it(start, tmp_path):
    start()
    gc.collect()
    assert stored(tmp_path)
    start(packed_cache=1000)
    assert not stored(tmp_path)


def test_a_checkpoint_that_changes_while_it_is_packed_leaves_nothing_wrong(
    start, is_right, folder, tmp_path, monkeypatch
):
    copy = shutil.copytree(folder, tmp_path / "copy")
    read_rows = FileTensor.read_rows

    def overwritten_first(self, *rest):
        if "w2" in self.name:
            with self.path.open("r+b") as stream:
                stream.seek(self.offset)
                stream.write(bytes(self.nbytes))
        return read_rows(self, *rest)

    with monkeypatch.context() as patch, pytest.raises(ModelError, match="changed while"):
        patch.setattr(FileTensor, "read_rows", overwritten_first)
        start(copy)
    model = start()
    assert model.packed_cache.reused_bytes and is_right(model)


def open_folder(tmp_path, name, quota=3500, code="0" * 8):
    return PackedFolder(tmp_path, name * 32, code, quota)


def fill(tmp_path, name, used_at, **options):
    folder = open_folder(tmp_path, name, **options)
    folder.write(folder.path("key"), memoryview(bytes(1000)))
    os.utime(folder.path("key").parent, (used_at, used_at))
    return folder


def names(tmp_path):
    return "".join(path.name[0] for path in packed.models(tmp_path) if packed.files(path))


def test_the_least_recently_used_model_goes_but_never_one_in_use(tmp_path):
    served = [fill(tmp_path, "a", used_at=1)]
    fill(tmp_path, "b", used_at=2)
    fill(tmp_path, "c", used_at=3)
    open_folder(tmp_path, "b")
    served.append(fill(tmp_path, "d", used_at=4))
    assert names(tmp_path) == "abd"
    served.append(fill(tmp_path, "e", used_at=5))
    with pytest.raises(OSError, match="being served"):
        fill(tmp_path, "f", used_at=6)
    assert names(tmp_path) == "ade"
    served.clear()
    gc.collect()
    open_folder(tmp_path, "e", quota=1500)
    assert names(tmp_path) == "e"


def test_what_another_release_packed_is_not_used_and_is_removed(tmp_path):
    fill(tmp_path, "a", used_at=1)
    assert not open_folder(tmp_path, "a", code="1" * 8).path("key").exists()
    assert names(tmp_path) == ""


def test_an_unfinished_file_is_removed_once_its_writer_is_gone(tmp_path):
    writer = open_folder(tmp_path, "a")
    partial = writer.path("key").with_suffix(".0123abcd.partial")
    partial.write_bytes(b"half")
    open_folder(tmp_path, "a")
    assert partial.exists()
    del writer
    open_folder(tmp_path, "a")
    assert not partial.exists()


def test_servers_that_start_at_once_leave_whole_files(tmp_path):
    contents = [torch.full((5000,), number, dtype=torch.uint8).numpy().data for number in range(20)]

    def serve(_):
        folder = open_folder(tmp_path, "a", quota=1 << 20)
        for number, data in enumerate(contents):
            folder.write(folder.path(str(number)), data)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))
    (folder,) = packed.models(tmp_path)
    assert [file.damage for file in packed.verified(folder)] == [None] * len(packed.files(folder))
    assert len(packed.files(folder)) == len(contents)

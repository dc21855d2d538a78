"""Building the native kernels, and keeping the result."""

import ctypes
import errno
import multiprocessing
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from warmturn.errors import ConfigError
from warmturn.ops.backend import CpuBackend
from warmturn.ops.native import compiler, library
from warmturn.ops.select import choose_backend


@pytest.fixture
def fresh(monkeypatch, tmp_path):
    """Set up an empty cache and one small source file, and return their two folders."""
    sources, cache = tmp_path / "sources", tmp_path / "cache"
    sources.mkdir()
    (sources / "answer.c").write_text("int answer(void) { return 1; }")
    monkeypatch.setattr(library, "_SOURCES", sources)
    monkeypatch.setattr(library, "user_cache_path", lambda name: cache)
    monkeypatch.setattr(compiler, "_shares_torchs_openmp", lambda compiler: False)  # saves time
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    return sources, cache


def test_the_library_is_built_once_for_each_source(fresh):
    sources, cache = fresh
    assert isinstance(library.load(), ctypes.CDLL)
    (built,) = cache.iterdir()
    inode = built.stat().st_ino
    assert library.load().answer() == 1
    assert built.stat().st_ino == inode
    (sources / "answer.c").write_text("int answer(void) { return 2; }")
    assert library.load().answer() == 2


def test_a_cache_that_others_can_write_is_not_used(fresh):
    _, cache = fresh
    cache.mkdir()
    cache.chmod(0o777)
    assert library.load().answer() == 1
    assert not list(cache.iterdir())


@pytest.mark.parametrize("command", ["", "false"])
def test_torch_serves_without_a_compiler(fresh, monkeypatch, caplog, command):
    monkeypatch.setenv("CC", command)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    cpu = torch.device("cpu")
    assert type(choose_backend(cpu, torch.float32)) is CpuBackend
    assert len(caplog.records) == 1
    with pytest.raises(ConfigError, match="C compiler"):
        choose_backend(cpu, torch.float32, kernels="native")


def start_processes(count=1):
    """Load the library in new processes, and return their exit codes.

    A code is the library's answer, or minus the signal if a damaged library crashed the process.
    """
    context = multiprocessing.get_context("fork")
    processes = [
        context.Process(target=lambda: sys.exit(library.load().answer())) for _ in range(count)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def zero_the_middle(content):
    return content[:2048] + bytes(len(content) - 4096) + content[-2048:]


DAMAGE = {
    "halved": lambda content: content[: len(content) // 2],
    "zeroed": zero_the_middle,
    "emptied": lambda content: b"",
    "text": lambda content: b"not a library",
}


@pytest.fixture
def kept(fresh):
    """Return the cached file that a first start leaves, for a library that answers 42."""
    sources, cache = fresh
    (sources / "answer.c").write_text("int answer(void) { return 42; }")
    assert start_processes() == [42]
    (file,) = cache.iterdir()
    return file


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.slow
def test_a_damaged_library_is_built_again_once(kept, damage):
    kept.write_bytes(DAMAGE[damage](kept.read_bytes()))
    assert start_processes() == [42]
    (rebuilt,) = kept.parent.iterdir()
    written = rebuilt.stat().st_mtime_ns
    assert start_processes() == [42]
    assert rebuilt.stat().st_mtime_ns == written


def test_another_library_under_its_name_is_not_loaded(fresh, kept):
    sources, cache = fresh
    source = (sources / "answer.c").read_text()
    (sources / "answer.c").write_text("int answer(void) { return 7; }")
    assert start_processes() == [7]
    (foreign,) = set(cache.iterdir()) - {kept}
    foreign.replace(kept)
    (sources / "answer.c").write_text(source)
    assert start_processes() == [42]


def test_a_folder_under_its_name_does_not_stop_a_start(kept):
    kept.unlink()
    kept.mkdir()
    assert start_processes() == [42]


def test_processes_that_rebuild_at_once_all_start(kept):
    kept.write_bytes(DAMAGE["halved"](kept.read_bytes()))
    assert start_processes(3) == [42] * 3
    assert {file.suffix for file in kept.parent.iterdir()} == {".so"}


def test_a_read_only_cache_is_used_only_while_it_is_sound(kept, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    # Permissions would not stop root, so the calls that change the folder are made to fail.
    make_folder = tempfile.mkdtemp
    monkeypatch.setattr(Path, "unlink", refuse)
    monkeypatch.setattr(
        tempfile, "mkdtemp", lambda *args: refuse() if kept.parent in args else make_folder(*args)
    )
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "build_library", refuse)
        assert start_processes() == [42]
    damaged = zero_the_middle(kept.read_bytes())
    kept.write_bytes(damaged)
    assert start_processes() == [42]
    assert [file.read_bytes() for file in kept.parent.iterdir()] == [damaged]

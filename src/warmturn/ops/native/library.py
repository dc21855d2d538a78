"""Compiles the C files in this folder for this CPU, caches the library on disk, and loads it."""

import ctypes
import hashlib
import logging
import os
import platform
import stat
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from platformdirs import user_cache_path

from warmturn.ops.native import compiler

log = logging.getLogger(__name__)

_SOURCES = Path(__file__).parent
_HASH_DIGITS = 32
# The symbol of `at::get_num_threads()`, the C++ function behind `torch.get_num_threads`.
_TORCH_THREAD_COUNT = "_ZN2at15get_num_threadsEv"

# The DTYPE constants of common.h.
DTYPES = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.int8: 3,
    torch.float8_e4m3fn: 4,
}


@cache
def load(target: tuple[str, ...] | None = None) -> ctypes.CDLL | None:
    """Return the compiled kernels, or None if they cannot be built. Calls to them release the GIL.

    `target` holds the compiler's flags for an instruction set. The default is this CPU's.
    """
    # Make sure that torch's libgomp is loaded first: the kernels may link to it, for its threads.
    torch.get_num_threads()
    try:
        library = _load_or_build(compiler.find_command(target))
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        log.warning("the native kernels are not available: %s", error)
        return None
    if hasattr(library, "wt_size_pool_by"):  # a build without OpenMP
        library.wt_size_pool_by(ctypes.CDLL(torch._C.__file__)[_TORCH_THREAD_COUNT])
    return library


def _private_cache() -> Path | None:
    """Return the folder for compiled libraries, or None if it cannot be made or is not private.

    Code is loaded from this folder, so no other user may be able to write to it.
    """
    folder = user_cache_path("warmturn-kernels")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    is_ours = hasattr(os, "getuid") and status.st_uid == os.getuid()
    others_can_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return folder if is_ours and not others_can_write else None


def _load_or_build(command: Sequence[str]) -> ctypes.CDLL:
    key = _build_key(command)
    folder = _private_cache()
    if folder and (library := _load_cached(folder, key)):
        return library
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch) / "kernels.so"
        compiler.build_library(command, sorted(_SOURCES.glob("*.c")), built)
        if folder:
            # The cache may be read-only, full or mounted noexec. The temporary file then serves.
            with suppress(OSError):
                return ctypes.CDLL(str(_save_to_cache(built.read_bytes(), folder, key)))
        return ctypes.CDLL(str(built))


def _build_key(command: Sequence[str]) -> str:
    """Return a hash of everything that decides the compiler's output."""
    macros = compiler.predefined_macros(command)
    key = hashlib.sha256(repr((command, platform.machine(), sorted(macros.splitlines()))).encode())
    for source in sorted(_SOURCES.glob("*.[ch]")):
        key.update(hashlib.sha256(source.read_bytes()).digest())
    return key.hexdigest()[:_HASH_DIGITS]


def _file_name(key: str, content: bytes) -> str:
    """Return a cached library's name. It holds the checksum, so one rename publishes both."""
    return f"{key}-{hashlib.sha256(content).hexdigest()[:_HASH_DIGITS]}.so"


def _load_cached(folder: Path, key: str) -> ctypes.CDLL | None:
    """Return the cached library for `key`, if there is an intact one. Damaged ones are removed.

    The checksum is needed because the dynamic loader checks little, and damaged code would crash
    the process.
    """
    for library in folder.glob(f"{key}-*.so"):
        with suppress(OSError):
            if library.name == _file_name(key, library.read_bytes()):
                return ctypes.CDLL(str(library))
            log.warning("the compiled kernels in %s are damaged, and are not used", library)
            library.unlink()
    return None


def _save_to_cache(content: bytes, folder: Path, key: str) -> Path:
    """Write a library atomically, so that processes which race each put a whole file in place."""
    library = folder / _file_name(key, content)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        partial = Path(scratch) / "partial"
        partial.write_bytes(content)
        partial.replace(library)
    return library

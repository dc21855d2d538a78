"""Compiles the C files in this folder for this CPU, caches the library on disk, and loads it."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from platformdirs import user_cache_path

log = logging.getLogger(__name__)

_SOURCES = Path(__file__).parent
_FLAGS = (
    "-std=gnu11",
    "-O3",
    "-fopenmp",
    "-fPIC",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-ffp-contract=fast",
)
_THIS_CPU = ("-march=native",)
_COMPILE_SECONDS = 300
_HASH_DIGITS = 32

# The DTYPE constants of common.h.
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


@cache
def load(target: tuple[str, ...] = _THIS_CPU) -> ctypes.CDLL | None:
    """Return the compiled kernels, or None if they cannot be built. Calls to them release the GIL.

    `target` holds the compiler's flags for an instruction set.
    """
    # Make sure that torch's libgomp is loaded first: the kernels link to it and share its threads.
    torch.get_num_threads()
    try:
        return _load_or_build([*_compiler(), *_FLAGS, *target])
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        log.warning("the native kernels are not available: %s", error)
        return None


def _compiler() -> list[str]:
    """Return the command that runs a C compiler: `$CC`, or else the first one on the path."""
    if command := shlex.split(os.environ.get("CC", "")):
        return command
    for name in ("cc", "gcc", "clang"):
        if path := shutil.which(name):
            return [path]
    raise OSError("no C compiler was found")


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
        sources = map(str, sorted(_SOURCES.glob("*.c")))
        _run([*command, "-shared", *sources, "-o", str(built), "-lm"])
        if folder:
            # The cache may be read-only, full or mounted noexec. The temporary file then serves.
            with suppress(OSError):
                return ctypes.CDLL(str(_save_to_cache(built.read_bytes(), folder, key)))
        return ctypes.CDLL(str(built))


def _build_key(command: Sequence[str]) -> str:
    """Return a hash of everything that decides the compiler's output."""
    # The predefined macros name the compiler's version and every instruction set that it may use.
    macros = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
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


def _run(command: Sequence[str]) -> str:
    """Run the compiler and return its output. If it fails, raise OSError with its first error."""
    result = subprocess.run(
        command, capture_output=True, text=True, errors="replace", timeout=_COMPILE_SECONDS
    )
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        raise OSError(f"{command[0]} failed: {errors[0] if errors else result.returncode}")
    return result.stdout

"""Compiles the C files beside this one for this CPU, once, and loads the result."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from platformdirs import user_cache_path

log = logging.getLogger(__name__)

_SOURCES = Path(__file__).parent
_FLAGS: tuple[str, ...] = ("-std=gnu11", "-O3", "-fopenmp", "-fPIC")
_FLAGS += ("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast")
_THIS_CPU = ("-march=native",)
_COMPILE_SECONDS = 300

# As in common.h.
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


@cache
def load(target: tuple[str, ...] = _THIS_CPU) -> ctypes.CDLL | None:
    """The kernels, or None where they cannot be built. Calls into them release the GIL.

    `target` holds the compiler's flags for an instruction set.
    """
    # torch's libgomp is already loaded, so the kernels link to it and share its threads.
    torch.get_num_threads()
    try:
        command = [*_compiler(), *_FLAGS, *target]
        if folder := _private_cache():
            return _load_from(folder, command)
        with tempfile.TemporaryDirectory() as scratch:
            return _load_from(Path(scratch), command)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        log.warning("the native kernels are not available: %s", error)
        return None


def _compiler() -> list[str]:
    if named := shlex.split(os.environ.get("CC", "")):
        return named
    if found := next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None):
        return [found]
    raise OSError("no C compiler was found")


def _private_cache() -> Path | None:
    """Code is loaded from this folder, so nobody else may be able to write to it."""
    folder = user_cache_path("warmturn-kernels")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        stat = folder.stat()
    except OSError:
        return None
    mine = hasattr(os, "getuid") and stat.st_uid == os.getuid() and not stat.st_mode & 0o022
    return folder if mine and os.access(folder, os.W_OK) else None


def _load_from(folder: Path, command: Sequence[str]) -> ctypes.CDLL:
    # The predefined macros name the compiler's version and every instruction set that it may use.
    macros = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
    key = hashlib.sha256(repr((command, platform.machine(), sorted(macros.splitlines()))).encode())
    for source in sorted(_SOURCES.glob("*.[ch]")):
        key.update(hashlib.sha256(source.read_bytes()).digest())
    library = folder / f"{key.hexdigest()[:32]}.so"
    try:
        return ctypes.CDLL(str(library))
    except OSError:  # absent, or damaged
        pass
    # Processes that race here each build the same file, and put it in place whole.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch) / library.name
        _run(
            [*command, "-shared", *map(str, sorted(_SOURCES.glob("*.c"))), "-o", str(built), "-lm"]
        )
        with built.open("rb") as stream:
            os.fsync(stream.fileno())
        built.replace(library)
    return ctypes.CDLL(str(library))


def _run(command: Sequence[str]) -> str:
    done = subprocess.run(
        command, capture_output=True, text=True, errors="replace", timeout=_COMPILE_SECONDS
    )
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise OSError(f"{command[0]} failed: {errors[0] if errors else done.returncode}")
    return done.stdout

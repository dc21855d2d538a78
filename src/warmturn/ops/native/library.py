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
from contextlib import suppress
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
        return _load_or_build([*_compiler(), *_FLAGS, *target])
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
    return folder if mine else None


def _load_or_build(command: Sequence[str]) -> ctypes.CDLL:
    key, folder = _build_key(command), _private_cache()
    if folder and (library := _load_kept(folder, key)):
        return library
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch) / "kernels.so"
        sources = map(str, sorted(_SOURCES.glob("*.c")))
        _run([*command, "-shared", *sources, "-o", str(built), "-lm"])
        if folder:
            with suppress(OSError):  # the folder is read-only, full, or may not hold programs
                return ctypes.CDLL(str(_keep(built.read_bytes(), folder, key)))
        return ctypes.CDLL(str(built))


def _build_key(command: Sequence[str]) -> str:
    """Covers all that decides what the compiler writes."""
    # The predefined macros name the compiler's version and every instruction set that it may use.
    macros = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
    key = hashlib.sha256(repr((command, platform.machine(), sorted(macros.splitlines()))).encode())
    for source in sorted(_SOURCES.glob("*.[ch]")):
        key.update(hashlib.sha256(source.read_bytes()).digest())
    return key.hexdigest()[:32]


def _file_name(key: str, content: bytes) -> str:
    """The name carries the file's checksum, so that one rename puts both in place."""
    return f"{key}-{hashlib.sha256(content).hexdigest()[:32]}.so"


def _load_kept(folder: Path, key: str) -> ctypes.CDLL | None:
    """The dynamic loader checks little, and damaged code ends the process. So check it first."""
    for library in folder.glob(f"{key}-*.so"):
        with suppress(OSError):
            if library.name == _file_name(key, library.read_bytes()):
                return ctypes.CDLL(str(library))
            log.warning("the compiled kernels in %s are damaged, and are not used", library)
            library.unlink()
    return None


def _keep(content: bytes, folder: Path, key: str) -> Path:
    """Processes that race here each put a whole file in place."""
    library = folder / _file_name(key, content)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        partial = Path(scratch) / "partial"
        partial.write_bytes(content)
        partial.replace(library)
    return library


def _run(command: Sequence[str]) -> str:
    done = subprocess.run(
        command, capture_output=True, text=True, errors="replace", timeout=_COMPILE_SECONDS
    )
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise OSError(f"{command[0]} failed: {errors[0] if errors else done.returncode}")
    return done.stdout

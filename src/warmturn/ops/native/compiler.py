"""Finds the C compiler, chooses its flags for this system, and runs it."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

_FLAGS = (
    "-std=gnu11",
    "-O3",
    "-fPIC",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-ffp-contract=fast",
)
_OPENMP = ("-fopenmp",)
# The `omp simd` pragmas need no runtime, and threads.c then starts threads of its own.
_OWN_THREADS = ("-fopenmp-simd", "-pthread")
_ARM_DOT_PRODUCTS = "-march=armv8.2-a+dotprod"
_COMPILE_SECONDS = 300

_GNU_OPENMP_PROBE = """
#if defined(__clang__)
#error clang links to its own OpenMP runtime
#endif
#include <omp.h>
int main(void) { return omp_get_max_threads(); }
"""


def find_command(target: Sequence[str] | None = None) -> list[str]:
    """Return the compiler with all its flags. Raise OSError if there is none.

    `target` holds the flags for an instruction set. The default is this CPU's.
    """
    compiler = _find_compiler()
    threads = _OPENMP if _shares_torchs_openmp(compiler) else _OWN_THREADS
    if target is None:
        target = [_flag_for_this_cpu(compiler)]
    return [*compiler, *_FLAGS, *threads, *target]


def predefined_macros(command: Sequence[str]) -> str:
    """Return the macros that name the compiler's version and each instruction set it may use."""
    return _run([*command, "-dM", "-E", "-x", "c", os.devnull])


def build_library(command: Sequence[str], sources: Sequence[Path], library: Path) -> None:
    """Compile the sources side by side, and link them. The objects are left beside `library`."""

    def compile_one(source: Path) -> str:
        output = str(library.with_name(f"{source.stem}.o"))
        _run([*command, "-c", str(source), "-o", output])
        return output

    with ThreadPoolExecutor(os.cpu_count()) as executor:
        objects = list(executor.map(compile_one, sources))
    _run([*command, "-shared", *objects, "-o", str(library), "-lm"])


def _find_compiler() -> list[str]:
    """Return the command that runs a C compiler: `$CC`, or else the first one on the path."""
    if command := shlex.split(os.environ.get("CC", "")):
        return command
    for name in ("cc", "gcc", "clang"):
        if path := shutil.which(name):
            return [path]
    raise OSError("no C compiler was found")


def _shares_torchs_openmp(compiler: Sequence[str]) -> bool:
    """Return whether the compiler has OpenMP, and links to the runtime that torch has loaded.

    That is GNU's on Linux. A second runtime in one process competes for the cores, or aborts.
    """
    if sys.platform != "linux":
        return False
    with tempfile.TemporaryDirectory() as scratch:
        probe = Path(scratch) / "probe.c"
        probe.write_text(_GNU_OPENMP_PROBE)
        try:
            _run([*compiler, *_OPENMP, str(probe), "-o", str(probe.with_suffix(""))])
        except OSError:
            return False
    return True


def _flag_for_this_cpu(compiler: Sequence[str]) -> str:
    if platform.machine() not in ("aarch64", "arm64"):
        return "-march=native"
    has_dot_products = torch.cpu.get_capabilities().get("dot")
    # A compiler that is older than the CPU refuses this flag, or takes the CPU for a plain one.
    with suppress(OSError):
        macros = predefined_macros([*compiler, "-mcpu=native"])
        if "__ARM_FEATURE_DOTPROD" in macros or not has_dot_products:
            return "-mcpu=native"
    return _ARM_DOT_PRODUCTS if has_dot_products else "-march=armv8-a"


def _run(command: Sequence[str]) -> str:
    """Run the compiler and return its output. If it fails, raise OSError with its first error."""
    result = subprocess.run(
        command, capture_output=True, text=True, errors="replace", timeout=_COMPILE_SECONDS
    )
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        raise OSError(f"{command[0]} failed: {errors[0] if errors else result.returncode}")
    return result.stdout

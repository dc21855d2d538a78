"""Calls into the C runtime. Each does nothing on a system that lacks the function."""

import ctypes
import sys

_OMP_PAUSE_SOFT = 1


def release_freed_memory() -> None:
    """Return freed memory to the system. glibc otherwise keeps it for the allocating thread."""
    _call("malloc_trim", 0)


def release_workers() -> None:
    """End the OpenMP workers of the calling thread. Its next parallel operation starts new ones.

    Each thread that uses torch gets its own workers. While there are more of them than cores, GNU
    OpenMP sleeps between operations instead of spinning, which slows the thread that runs the
    model by up to a third. So any other thread should call this after its tensor work.
    """
    _call("omp_pause_resource_all", _OMP_PAUSE_SOFT)


def _call(name: str, argument: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(argument)

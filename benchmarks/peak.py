"""Watches the memory of a command's descendants."""

import subprocess
import time
from contextlib import suppress

import psutil


def run_watched(command: list[str]) -> tuple[str, int]:
    """Run a command. Return its output and the most memory that any process it started held."""
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        parent = psutil.Process(process.pid)
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                peak = max([peak, *map(peak_memory, parent.children(recursive=True))])
            time.sleep(0.25)
        output = process.communicate()[0]
    if process.returncode:
        raise SystemExit(f"{command[1]} failed:\n{output}")
    return output, peak


def peak_memory(process: psutil.Process) -> int:
    """Linux's own high-water mark where there is one, so that no short peak is missed."""
    if psutil.LINUX:
        with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
            for line in status:
                if line.startswith("VmHWM:"):
                    return int(line.split()[1]) * 1024
    return process.memory_info().rss

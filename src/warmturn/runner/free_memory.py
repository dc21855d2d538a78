"""Measures the memory that this process can still take."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from warmturn.ops.libc import release_freed_memory


class _CgroupFiles(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    # The rows of memory.stat that count cached files, here and in the groups below.
    cached: tuple[str, ...]


# By the type of the file system. memory.high counts as a limit, since a process is throttled there.
_CGROUP_FILES = {
    "cgroup": _CgroupFiles(
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    "cgroup2": _CgroupFiles(
        ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")
    ),
}
_THIS_PROCESS = Path("/proc/self")


def free_host_memory() -> int:
    """The least of what the machine has available, and what this process's limits leave."""
    release_freed_memory()
    amounts = [psutil.virtual_memory().available, *cgroup_rooms(_THIS_PROCESS), *_address_rooms()]
    return max(0, min(amounts))


def host_room_for_weights(are_mapped: bool) -> int:
    """The most that weights could take. It errs on the high side, since more is refused."""
    release_freed_memory()
    machine = psutil.virtual_memory()
    # Mapped weights take no memory from other programs: the system reads them again if it must.
    # macOS compresses and swaps out other programs on demand.
    ram = machine.total if are_mapped or sys.platform == "darwin" else machine.available
    room = min([ram, *cgroup_rooms(_THIS_PROCESS)]) + psutil.swap_memory().free
    return max(0, min([room, *_address_rooms()]))


def _address_rooms() -> Iterator[int]:
    """Yield the bytes left under `ulimit -v`, if it is set."""
    if sys.platform == "linux":
        process = psutil.Process()
        limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            yield limit - process.memory_info().vms


def free_mps_memory() -> int:
    """Apple's GPUs use the machine's memory, of which Metal lets a process have only a part."""
    torch.mps.empty_cache()
    allowed = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    return max(0, min(allowed, free_host_memory()))


def gpu_memory(device: torch.device) -> tuple[int, int]:
    """The free and total bytes of a GPU that has memory of its own."""
    # torch keeps what loading has freed, such as the weights from before quantisation.
    torch.accelerator.empty_cache()
    return torch.accelerator.get_memory_info(device)


def cgroup_rooms(process: Path) -> Iterator[int]:
    """Yield the bytes left under each memory limit on a process, given its folder in /proc."""
    for folder, files in _cgroups(process):
        stat = _read_stat(folder / "memory.stat")
        # Reading the checkpoint has filled the page cache, which the kernel gives up on demand.
        cached = sum(stat.get(row, 0) for row in files.cached)
        used = max(0, (_read_number(folder / files.usage) or 0) - cached)
        limits = [_read_number(folder / name) for name in files.limits]
        # cgroup v1 also reports the limit of the groups above those that a container can see.
        limits.append(stat.get("hierarchical_memory_limit"))
        for limit in limits:
            if limit is not None:
                yield limit - used


def _cgroups(process: Path) -> Iterator[tuple[Path, _CgroupFiles]]:
    """The folders of the process's group and of those above it, whose limits bind it too."""
    groups = {}
    for line in _read_lines(process / "cgroup"):
        _, controllers, name = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = Path(name)
        elif "memory" in controllers.split(","):
            groups["cgroup"] = Path(name)
    for line in _read_lines(process / "mountinfo"):
        mount, _, source = line.partition(" - ")
        kind = source.partition(" ")[0]
        if kind not in groups:
            continue
        # A container's mount may begin at its own group, and not at the root of them all.
        root, top = (Path(_unescape(field)) for field in mount.split()[3:5])
        below = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else Path()
        for group in (below, *below.parents):
            yield top / group, _CGROUP_FILES[kind]


def _unescape(field: str) -> str:
    """mountinfo writes spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)


def _read_lines(path: Path) -> list[str]:
    with suppress(OSError):
        return path.read_text(errors="surrogateescape").splitlines()
    return []


def _read_number(path: Path) -> int | None:
    """None if the file is absent, or says "max"."""
    lines = _read_lines(path)
    return int(lines[0]) if lines and lines[0].isdigit() else None


def _read_stat(path: Path) -> dict[str, int]:
    rows = (line.partition(" ") for line in _read_lines(path))
    return {name: int(value) for name, _, value in rows if value.isdigit()}

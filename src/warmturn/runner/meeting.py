"""How the ranks find each other, and where they listen.

They exchange addresses through a file in a private folder, since torch's `TCPStore` would listen on
every interface. gloo and NCCL would each choose an interface themselves, so they are told one.
"""

import os
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path
from threading import Thread

import psutil
import torch
import torch.distributed as dist

from warmturn.errors import ConfigError
from warmturn.ops.ranks import Group, Ranks, join, over_gloo, over_nccl
from warmturn.runner.devices import rank_devices
from warmturn.settings import Settings

MEETING_SECONDS = 180.0
# The engine notices a rank that hangs, and can say which. A collective's own limit could not.
_COLLECTIVE_TIMEOUT = timedelta(days=1)
_LEAVING_SECONDS = 2.0


def require_ranks(settings: Settings) -> None:
    """Raise ConfigError unless the settings' ranks can run on this machine."""
    if settings.world_size == 1:
        return
    on_gpu = rank_devices(settings)[0].type == "cuda"
    library = "NCCL" if on_gpu else "gloo"
    is_built_in = dist.is_available() and (
        dist.is_nccl_available() if on_gpu else dist.is_gloo_available()
    )
    if not is_built_in:
        raise ConfigError(
            f"tensor_parallel_size and layer_split need {library}, which this build of torch "
            "lacks: install another, or leave them out"
        )
    _interface_of(settings.rank_address)


def meet(folder: Path, rank: int, device: torch.device, settings: Settings) -> Ranks:
    """Connect to the other ranks, which must all be given the same empty folder."""
    path = str(folder / "addresses")
    store = dist.FileStore(path, settings.world_size)  # type: ignore[attr-defined]
    store.set_timeout(timedelta(seconds=MEETING_SECONDS))
    sizes = (settings.tensor_parallel_size, settings.layer_split)
    if device.type == "cpu":
        return join(store, rank, *sizes, over_gloo(settings.rank_address, _COLLECTIVE_TIMEOUT))
    with _variables(_nccl_variables(settings.rank_address)):
        ranks = join(store, rank, *sizes, over_nccl(_COLLECTIVE_TIMEOUT))
        # NCCL connects at a group's first collective, which must not be inside a graph's capture.
        for group in ranks.groups:
            group.all_agree(True)
    return ranks


def leave(ranks: Ranks) -> None:
    """Close a rank's connections, and so end any collective that waits for another rank.

    Each group has a thread, since one's end may wait for another's, or for ever on a broken GPU.
    """

    def leave_group(group: Group) -> None:
        with suppress(RuntimeError):
            group.leave()

    threads = [
        Thread(target=leave_group, args=[group], name="warmturn-leave", daemon=True)
        for group in ranks.groups
    ]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + _LEAVING_SECONDS
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))


def _nccl_variables(address: str) -> dict[str, str]:
    return {
        "NCCL_SOCKET_IFNAME": f"={_interface_of(address)}",  # the sign asks for an exact match
        "NCCL_SOCKET_FAMILY": "AF_INET" if ip_address(address).version == 4 else "AF_INET6",
        # On an error torch would kill the process before any request had been told why. Or it would
        # end the collectives without the engine knowing that their results are garbage.
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
        # Its watchdog would also kill it for a fault in any kernel, such as a bad address.
        "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    }


def _interface_of(address: str) -> str:
    """Return the name of the network interface that has this address."""
    wanted = ip_address(address)
    for interface, entries in psutil.net_if_addrs().items():
        for entry in entries:
            is_ip = entry.family in (socket.AF_INET, socket.AF_INET6)
            if is_ip and ip_address(entry.address) == wanted:
                return str(interface)
    raise ConfigError(
        f"rank_address is {address}, which none of this machine's interfaces has: give one that "
        "does, or leave it out for 127.0.0.1"
    )


@contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the block only, since the process may be the user's own."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value

"""Which device each rank has, and how a thread makes it the current one."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from warmturn.errors import ConfigError
from warmturn.models.loading import resolve_device
from warmturn.settings import Settings


def rank_devices(settings: Settings) -> list[torch.device]:
    """Return each rank's device: the CPU, or one GPU each from the one that the settings name."""
    first = resolve_device(settings.device)
    size = settings.world_size
    if size == 1 or first.type == "cpu":
        return [first] * size
    asked = f"tensor_parallel_size and layer_split ask for {size} ranks"
    if first.type != "cuda":
        raise ConfigError(f"{asked}, which run only on CUDA, ROCm or the CPU: leave them out")
    available = torch.accelerator.device_count() - first.index
    if available < size:
        raise ConfigError(
            f"{asked} with a GPU each, but from {first} on this machine shows only {available}: "
            "lower them, or check device and CUDA_VISIBLE_DEVICES"
        )
    return [torch.device("cuda", first.index + rank) for rank in range(size)]


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Make a GPU this thread's current one, on which Triton and other libraries launch kernels.

    A new thread begins on GPU 0, whichever the model is on.
    """
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device):
        # That alone does not make the GPU's context current if it is GPU 0, and Triton needs one.
        torch.cuda.set_device(device)
        yield


def wait_for(device: torch.device) -> None:
    """Wait until a GPU has done all the work that it has been given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def cpu_threads() -> int:
    return torch.get_num_threads()


def set_cpu_threads(count: int) -> None:
    """Set torch's threads for the calling thread, and for those that have not used torch yet."""
    torch.set_num_threads(count)

"""Clocks for work that a device does after the call has returned."""

import gc
import statistics
import time
from collections.abc import Callable

import torch

SAMPLES = 3  # every time is the median of this many
# A decode is timed after WARM_STEPS, for MOST_STEPS or _DECODE_SECONDS, whichever ends first.
WARM_STEPS = 3
MOST_STEPS = 32
_DECODE_SECONDS = 1.5


def seconds_for(work: Callable[[], object]) -> float:
    _wait_for_gpu()
    started = time.perf_counter()
    work()
    _wait_for_gpu()
    return time.perf_counter() - started


def median_seconds(work: Callable[[], object], samples: int = SAMPLES) -> float:
    return statistics.median(seconds_for(work) for _ in range(samples))


def free_gpu_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


class StepClock:
    """Owns the times at which decode steps ended. It is also a streamer for `generate`."""

    def __init__(self) -> None:
        self._times: list[float] = []

    def put(self, tokens: object = None) -> None:
        self._times.append(time.perf_counter())

    def end(self) -> None:
        pass

    @property
    def has_enough(self) -> bool:
        timed = self._times[WARM_STEPS:]
        if len(timed) <= SAMPLES:
            return False
        return len(timed) > MOST_STEPS or timed[-1] - timed[0] > _DECODE_SECONDS

    @property
    def steps_per_second(self) -> float:
        timed = self._times[WARM_STEPS:]
        return (len(timed) - 1) / (timed[-1] - timed[0])

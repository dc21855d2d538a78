"""Measures how fast this machine unpacks state, so that the cache can choose where to pack.

This is also the codec's trial on this machine, since a GPU's codec has no checksum.
"""

import os
import time

import numpy as np
import torch

from warmturn.store.packing.codecs import Codec
from warmturn.store.packing.runs import Run

_CHANNELS = 256
# A GPU needs a large sample, or the time is all in launching its kernels.
_CPU_SAMPLE_BYTES = 1 << 20
_GPU_SAMPLE_BYTES = 64 << 20
_DISTINCT_LINES = 1024  # more than zstd can see repeating
_ROUNDS = 5


def unpack_rate(codec: Codec, threads: int, dtype: torch.dtype = torch.bfloat16) -> float:
    """Return the raw bytes a second that `threads` threads unpack together, from KV of `dtype`.

    It is infinite if the codec leaves that type raw. On a CPU, one thread is timed, and each
    further core is taken to add as much. Rounds are short, so the best had a core to itself.

    Raise RuntimeError if the codec does not give the same bytes back.
    """
    on_cpu = codec.device.type == "cpu"
    sample = _sample(dtype).to(codec.device)
    repeats = max(1, (_CPU_SAMPLE_BYTES if on_cpu else _GPU_SAMPLE_BYTES) // len(sample))
    raw = sample if repeats == 1 else sample.repeat(repeats)
    packed = codec.pack(raw, [Run(0, dtype, repeats * _DISTINCT_LINES, _CHANNELS)])
    if packed is None:
        return float("inf")
    if not torch.equal(codec.unpack(packed, len(raw)), raw):
        raise RuntimeError("unpacking gave other bytes than were packed")
    times = []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        codec.unpack(packed, len(raw))[-1].item()  # reading a byte waits for the device
        times.append(time.perf_counter() - started)
    return len(raw) / min(times) * (min(threads, _cores()) if on_cpu else 1)


def _sample(dtype: torch.dtype) -> torch.Tensor:
    """Return the bytes of numbers that are like KV: normal, with a scale for each channel."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal((_DISTINCT_LINES, _CHANNELS), np.float32)
    values *= rng.lognormal(0, 0.5, _CHANNELS).astype(np.float32)
    if not dtype.is_floating_point:
        values = (values * 24).clip(-127, 127)
    return torch.from_numpy(values).to(dtype).view(torch.uint8).view(-1)


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1

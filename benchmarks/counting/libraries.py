"""Lets the meta device take the libraries' paths, as an H100 does."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar
from unittest.mock import patch

import torch
from torch import Tensor

from warmturn.ops.cuda import attention_flashinfer, chip
from warmturn.ops.cuda.recurrent import GpuRecurrent

_H100 = chip.Chip(processors=132, shared_memory=227 * 1024, capability=(9, 0))
# From the source of FlashInfer 0.7.8. Planning uploads the lengths, three arrays of offsets and the
# schedule. Running launches attention, and a merge if it has split the keys, which is assumed.
_PLAN_COPIES = 5
_RUN_KERNELS = 2


class _PagedAttention:
    """Stands for FlashInfer's wrapper, which cannot be built without a GPU."""

    launches: ClassVar[Counter[str]] = Counter()  # the step's, which a wrapper outlives

    def __init__(self, *buffers: object, **options: object) -> None:
        pass

    def plan(self, **lengths: object) -> None:
        self.launches["FlashInfer plan"] += _PLAN_COPIES

    def run(self, q: Tensor, kv: object, out: Tensor, return_lse: bool, **options: object) -> Any:
        self.launches["FlashInfer attention"] += _RUN_KERNELS
        return (out, out.new_empty(out.shape[:2], dtype=torch.float32)) if return_lse else out


@contextmanager
def with_libraries(launches: Counter[str]) -> Iterator[None]:
    """flash-linear-attention is Python and Triton, so its own code runs and is counted."""
    with (
        patch.object(chip, "least_chip", _H100),
        patch.object(attention_flashinfer, "_import_wrapper", lambda: _PagedAttention),
        patch.object(_PagedAttention, "launches", launches),
        patch.object(GpuRecurrent, "_may_use_fla", lambda backend, device: True),
    ):
        yield

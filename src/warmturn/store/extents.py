"""An object's bytes in host memory, which need not be in one piece."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor


class Extents:
    """The object is its `parts`, flat uint8 tensors, one after another."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self.parts = parts
        self._starts = [0, *accumulate(len(part) for part in parts)]

    def joined(self) -> Tensor:
        """The object as one tensor, which is a copy unless it has only one part."""
        if len(self.parts) == 1:
            return self.parts[0]
        whole = torch.empty(self._starts[-1], dtype=torch.uint8)
        # Copies go through NumPy, since torch would start threads that slow the step.
        for part, start in zip(self.parts, self._starts, strict=False):
            np.copyto(whole[start : start + len(part)].numpy(), part.numpy())
        return whole

    def fill(self, whole: Tensor) -> None:
        for part, start in zip(self.parts, self._starts, strict=False):
            np.copyto(part.numpy(), whole[start : start + len(part)].numpy())

    def pair(self, planes: Tensor, offset: int, stride: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Pair pieces of `planes`, which is [plane, byte], with their places in the object.

        Plane i belongs at byte `offset + i * stride`. Planes that fall in the same part come as
        one pair, since each pair costs a wait for the device.
        """
        total, width = planes.shape
        index = 0
        while index < total:
            start = offset + index * stride
            rest = self._rest_of_part(start)
            if len(rest) >= width:
                count = min(total - index, 1 + (len(rest) - width) // stride)
                yield planes[index : index + count], rest.as_strided((count, width), (stride, 1))
                index += count
            else:
                yield from self._pair_across_parts(planes[index], start)
                index += 1

    def _pair_across_parts(self, plane: Tensor, start: int) -> Iterator[tuple[Tensor, Tensor]]:
        done = 0
        while done < len(plane):
            place = self._rest_of_part(start + done)[: len(plane) - done]
            yield plane[done : done + len(place)], place
            done += len(place)

    def _rest_of_part(self, offset: int) -> Tensor:
        """From the object's byte `offset` to the end of the part that holds it."""
        index = bisect_right(self._starts, offset) - 1
        return self.parts[index][offset - self._starts[index] :]

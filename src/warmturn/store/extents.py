"""A stored object's bytes, which need not be contiguous."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")


class Extents:
    """An object whose bytes are its `parts`, flat uint8 tensors, one after another.

    The parts are views of memory that a tier owns.
    """

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self.parts = parts
        # Each part's offset in the object, followed by the object's size.
        self._starts = [0, *accumulate(len(part) for part in parts)]

    @property
    def nbytes(self) -> int:
        return self._starts[-1]

    def joined(self, device: torch.device = CPU) -> Tensor:
        """Return the object as one tensor, which is a copy unless it already is one on `device`."""
        if len(self.parts) == 1 and self.parts[0].device.type == device.type:
            return self.parts[0]
        whole = empty_bytes(self.nbytes, device)
        for part, start in zip(self.parts, self._starts, strict=False):
            copy_bytes(whole[start : start + len(part)], part)
        return whole

    def fill(self, whole: Tensor) -> None:
        """Copy a contiguous object into the parts."""
        for part, start in zip(self.parts, self._starts, strict=False):
            copy_bytes(part, whole[start : start + len(part)])

    def pair(self, planes: Tensor, offset: int, stride: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield pieces of `planes`, each with the view of the object that it is copied to or from.

        `planes` has the shape [plane, byte], and plane i belongs at byte `offset + i * stride` of
        the object. Planes that lie in the same part are yielded as one pair, to save calls.
        """
        plane_count, width = planes.shape
        index = 0
        while index < plane_count:
            start = offset + index * stride
            rest = self._rest_of_part(start)
            if len(rest) >= width:
                planes_that_fit = 1 + (len(rest) - width) // stride
                count = min(plane_count - index, planes_that_fit)
                yield planes[index : index + count], rest.as_strided((count, width), (stride, 1))
                index += count
            else:
                yield from self.pair_flat(planes[index], start)
                index += 1

    def pair_flat(self, plane: Tensor, start: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the pairs for one plane that belongs at byte `start`, one for each part."""
        done = 0
        while done < len(plane):
            view = self._rest_of_part(start + done)[: len(plane) - done]
            yield plane[done : done + len(view)], view
            done += len(view)

    def _rest_of_part(self, offset: int) -> Tensor:
        """Return a view from the object's byte `offset` to the end of the part that holds it."""
        index = bisect_right(self._starts, offset) - 1
        return self.parts[index][offset - self._starts[index] :]


def joined_on(device: torch.device, data: Tensor | Extents) -> Tensor:
    """Return an object as one tensor on `device`, without a copy if it already is that."""
    extents = data if isinstance(data, Extents) else Extents([data])
    return extents.joined(device)


def empty_bytes(nbytes: int, device: torch.device = CPU) -> Tensor:
    """Allocate a flat uint8 tensor."""
    if device.type == "cpu" and nbytes:
        # NumPy asks Linux for huge pages, which take far less time to fill for the first time.
        return torch.from_numpy(np.empty(nbytes, np.uint8))
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def copy_bytes(target: Tensor, source: Tensor) -> None:
    """Copy between any two devices, on the calling thread's current stream."""
    if target.is_cpu and source.is_cpu:
        # torch would start a second team of threads, which slows the step.
        np.copyto(target.numpy(), source.numpy())
    else:
        target.copy_(source)

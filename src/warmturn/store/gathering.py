"""Copies between a GPU's pages and a stored object, in a few large transfers.

An object lies in the pool as many small pieces, and a transfer of each would leave the link idle.
So a kernel gathers them into a staging tensor on the device, or scatters them from one.
"""

from collections.abc import Iterator
from math import gcd
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from warmturn.core.layout import ceil_div

# The size of a staging tensor, unless one plane of an object is larger. A transfer of this size
# takes about a millisecond, beside which its launch costs little.
STAGING_BYTES = 32 * 2**20
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


class Chunk(NamedTuple):
    """Some planes of an object, which are consecutive bytes of it.

    A plane is made of units: tokens for KV, and pages for a recurrent snapshot.
    """

    offset: int  # in the object
    nbytes: int  # a snapshot may end within its last plane
    planes: Tensor  # the pool's, as [plane, unit, word]
    units: int  # in each plane of the object
    covered: slice  # the object's units that have a place in the pool
    places: Tensor  # the pool's unit for each of those

    def new_staging(self) -> Tensor:
        """Return flat bytes on the device, with room for all of its planes."""
        count, _, words = self.planes.shape
        return self.planes.new_empty(count * self.units * words).view(torch.uint8)

    def gather(self, staging: Tensor) -> None:
        """Fill `staging` from the pool. The chunk must cover all of the object's units."""
        assert len(self.places) == self.units
        torch.index_select(self.planes, 1, self.places, out=self._shaped(staging))

    def scatter(self, staging: Tensor) -> None:
        """Write the covered units of `staging` to the pool."""
        self.planes.index_copy_(1, self.places, self._shaped(staging)[:, self.covered])

    def _shaped(self, staging: Tensor) -> Tensor:
        return staging.view(self.planes.dtype).view(len(self.planes), self.units, -1)


def chunks_of(
    planes: Tensor, places: ArrayLike, *, units: int, first: int, offset: int, end: int
) -> Iterator[Chunk]:
    """Cut the object's bytes from `offset` to `end` into chunks.

    `planes` is the pool as [plane, unit, byte]. `places` is for the units from `first` on.
    """
    plane_bytes = units * planes.shape[2]
    step = max(1, STAGING_BYTES // plane_bytes)
    on_device = uploaded(places, planes.device)
    covered = slice(first, first + len(on_device))
    used_planes = as_words(planes[: ceil_div(end - offset, plane_bytes)])
    for some_planes in used_planes.split(step):
        nbytes = min(len(some_planes) * plane_bytes, end - offset)
        yield Chunk(offset, nbytes, some_planes, units, covered, on_device)
        offset += nbytes


def as_words(data: Tensor) -> Tensor:
    """View bytes as the widest integers that fit, since torch's kernels move one at a time."""
    return data.view(_WORDS[gcd(data.shape[-1], 8)])


def uploaded(indices: ArrayLike, device: torch.device) -> Tensor:
    """Return `indices` on the device. The host does not wait for the device's earlier work."""
    tensor = torch.from_numpy(np.array(indices, np.int64))
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)

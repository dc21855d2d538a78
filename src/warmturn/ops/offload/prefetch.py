"""Copies each offloaded layer to the device while the layers before it run."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from warmturn.ops.offload.link import Link

# The model reads one buffer while the next offloaded layer is copied into the other.
BUFFERS = 2


@dataclass(eq=False)
class _Buffer:
    memory: Tensor
    layer: int | None = None  # whose copy was the last to be issued
    copied: object = None  # the event after that copy


class Prefetcher:
    """Owns the device's buffers, and the record of which layer is in each.

    Layers are numbered from 0 among the offloaded ones. Each always goes to the same buffer, so
    views of its weights are made once. Only the speed depends on their being used in order, so a
    forward pass may stop anywhere.
    """

    def __init__(self, link: Link, layers: Sequence[Tensor]) -> None:
        """`layers` holds each layer's pinned bytes."""
        self._link = link
        self._layers = layers
        self._buffers = [
            _Buffer(link.buffer(max(map(len, layers[first::BUFFERS]))))
            for first in range(min(BUFFERS, len(layers)))
        ]
        self._current: int | None = None

    def place_of(self, layer: int) -> Tensor:
        """Return the device's bytes to which the layer is copied."""
        return self._buffer_of(layer).memory[: len(self._layers[layer])]

    def use(self, layer: int) -> None:
        """Let the kernels that are issued from now on read this layer, and no other one."""
        if layer == self._current:
            return
        self._current = None  # in case one of the calls below raises
        buffer = self._buffer_of(layer)
        self._fetch(layer)
        # This is issued before the wait below, so that one copy follows another with no gap.
        following = (layer + 1) % len(self._layers)
        if self._buffer_of(following) is not buffer:
            self._fetch(following)
        self._link.compute.wait_event(buffer.copied)
        self._current = layer

    def _buffer_of(self, layer: int) -> _Buffer:
        return self._buffers[layer % BUFFERS]

    def _fetch(self, layer: int) -> None:
        """Issue the layer's copy, unless it is in its buffer or on its way there."""
        buffer = self._buffer_of(layer)
        if buffer.layer == layer:
            return
        buffer.layer = None
        # Kernels that have been issued, and have not run yet, may read what is there now.
        self._link.copies.wait_event(self._link.compute.record_event())
        self._link.copy(self.place_of(layer), self._layers[layer])
        buffer.copied = self._link.copies.record_event()
        buffer.layer = layer

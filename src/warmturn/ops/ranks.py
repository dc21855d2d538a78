"""The ranks that run one model together, and the collectives between them."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Takes a store, a rank and a size, and returns a process group of torch.distributed.
Connect = Callable[[Any, int, int], Any]


@dataclass(frozen=True, eq=False)
class Group:
    """Some ranks, of which this process is one. All must call the same collectives in one order.

    It never uses torch's default process group, which belongs to the user's own program.
    """

    rank: int = 0
    size: int = 1
    process_group: Any = None  # a group of one needs none

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return the sum of x over the ranks. x may be overwritten."""
        if self.size == 1:
            return x
        x = x.contiguous()
        self.process_group.allreduce([x]).wait()
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Return the ranks' tensors, which must have one shape, along a new first dimension."""
        if self.size == 1:
            return x[None]
        gathered = x.new_empty(self.size, *x.shape)
        self.process_group.allgather([list(gathered)], [x.contiguous()]).wait()
        return gathered

    def broadcast(self, x: Tensor, source: int) -> Tensor:
        """Fill the contiguous tensor x with the source rank's, and return it."""
        self.start_broadcast(x, source)()
        return x

    def start_broadcast(self, x: Tensor, source: int) -> Callable[[], object]:
        """Begin a `broadcast`. Call the result before x is used again, on the source too."""
        if self.size == 1:
            return lambda: None
        options = dist.BroadcastOptions()
        options.rootRank = source
        wait: Callable[[], object] = self.process_group.broadcast([x], options).wait
        return wait


@dataclass(frozen=True, eq=False)
class Ranks:
    """One rank's groups. The default is a model that runs alone."""

    world: Group = Group()
    # The ranks that share out each layer's weights. They have consecutive numbers in the world.
    tensor: Group = Group()
    # The ranks that hold the same weights, and share out the layers' state.
    layers: Group = Group()


ALONE = Ranks()


def join(store: Any, rank: int, tensor_size: int, layer_split: int, connect: Connect) -> Ranks:
    """Meet the other ranks through `store`, and return this one's groups."""
    size = tensor_size * layer_split
    layers_rank, tensor_rank = divmod(rank, tensor_size)

    def group(name: str, own_rank: int, own_size: int) -> Group:
        if own_size == 1:
            return Group()
        return Group(own_rank, own_size, connect(dist.PrefixStore(name, store), own_rank, own_size))

    world = group("world", rank, size)
    if layer_split == 1:
        return Ranks(world, tensor=world)
    if tensor_size == 1:
        return Ranks(world, layers=world)
    tensor = group(f"tensor {layers_rank}", tensor_rank, tensor_size)
    layers = group(f"layers {tensor_rank}", layers_rank, layer_split)
    return Ranks(world, tensor, layers)


def over_gloo(address: str, timeout: timedelta) -> Connect:
    """Return a `Connect` for CPU tensors, whose groups listen only at `address`."""

    def connect(store: Any, rank: int, size: int) -> Any:
        gloo: Any = torch.distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=address)]
        options._timeout = timeout
        return gloo(store, rank, size, options)

    return connect

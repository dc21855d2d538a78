"""The ranks that run one model together, and the collectives between them."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from warmturn.errors import RankError

# Takes a store, a rank and a size, and returns a process group of torch.distributed.
Connect = Callable[[Any, int, int], Any]

_POLL_SECONDS = 0.005


@dataclass(eq=False)
class Group:
    """Some ranks, of which this process is one. All must call the same collectives in one order.

    It never uses torch's default process group, which belongs to the user's own program. On GPUs,
    a collective is only queued on the current stream, and the host does not wait for it.
    """

    rank: int = 0
    size: int = 1
    process_group: Any = None  # a group of one needs none
    store: Any = None  # the one through which its ranks met
    started: int = 0  # collectives. Ranks whose counts differ are out of step.
    _exchanges: int = 0

    @property
    def uses_nccl(self) -> bool:
        return self.process_group is not None and self.process_group.name() == "nccl"

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can hold its collectives."""
        return self.size == 1 or self.uses_nccl

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return the sum of x over the ranks. x may be overwritten."""
        if self.size == 1:
            return x
        x = x.contiguous()
        _wait(self._start().allreduce([x], _in_line(dist.AllreduceOptions())))
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Return the ranks' tensors, which must have one shape, along a new first dimension."""
        if self.size == 1:
            return x[None]
        gathered = x.new_empty(self.size, *x.shape)
        options = _in_line(torch._C._distributed_c10d.AllgatherOptions())
        # The form that takes a list of tensors would gather into a temporary, and copy out of it.
        _wait(self._start()._allgather_base(gathered.view(-1), x.contiguous().view(-1), options))
        return gathered

    def all_agree(self, ok: bool) -> bool:
        """Return whether `ok` is true on every rank. The host waits for the answer."""
        if self.size == 1:
            return ok
        votes = torch.tensor([int(ok)], device="cuda" if self.uses_nccl else "cpu")
        return int(self.all_reduce(votes)) == self.size

    def broadcast(self, x: Tensor, source: int) -> Tensor:
        """Fill the contiguous tensor x with the source rank's, and return it."""
        if self.size > 1:
            _wait(self._start().broadcast([x], _in_line(_from(source))))
        return x

    def start_broadcast(self, x: Tensor, source: int) -> Callable[[], object]:
        """Begin a `broadcast`. Call the result before x is used again, on the source too."""
        if self.size == 1:
            return lambda: None
        wait: Callable[[], object] = self._start().broadcast([x], _from(source)).wait
        return wait

    def exchange(self, value: object, seconds: float | None = None) -> list[Any] | None:
        """Return every rank's value, through JSON, or None if one is not there within `seconds`.

        This is no collective, so it is safe while other ranks are stuck in one. It is slow.
        """
        self._exchanges += 1
        keys = [f"exchange {self._exchanges} of rank {rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], json.dumps(value))
        began = time.monotonic()
        # The store's own wait could not be interrupted when a rank is lost.
        while not self.store.check(keys):
            self._require_connection()
            if seconds is not None and time.monotonic() - began > seconds:
                return None
            time.sleep(_POLL_SECONDS)
        return [json.loads(self.store.get(key)) for key in keys]

    def leave(self) -> None:
        """Close the connections. Any thread may call this, and it may not return for a while.

        NCCL's collectives would wait for ever for a rank that has died. This ends them, and leaves
        garbage in their tensors.
        """
        process_group = self.process_group
        self.process_group = None
        if process_group is not None:
            process_group.abort()

    def _start(self) -> Any:
        """Count a collective, and return the process group to start it on."""
        process_group = self._require_connection()
        # A graph's capture only records it, so no other rank waits for it.
        if not (self.uses_nccl and torch.cuda.is_current_stream_capturing()):
            self.started += 1
        return process_group

    def _require_connection(self) -> Any:
        process_group = self.process_group
        if process_group is None:
            raise RankError("the ranks have been disconnected")
        return process_group


def _from(source: int) -> Any:
    options = dist.BroadcastOptions()
    options.rootRank = source
    return options


def _in_line(options: Any) -> Any:
    """Have NCCL use the current stream, which saves a hop to its own stream and back."""
    options.asyncOp = False
    return options


def _wait(work: Any) -> None:
    if work is not None:  # there is nothing to wait for on the current stream
        work.wait()


@dataclass(frozen=True, eq=False)
class Ranks:
    """One rank's groups. The default is a model that runs alone."""

    world: Group = field(default_factory=Group)
    # The ranks that share out each layer's weights. They have consecutive numbers in the world.
    tensor: Group = field(default_factory=Group)
    # The ranks that hold the same weights, and share out the layers' state.
    layers: Group = field(default_factory=Group)
    # The ranks of `layers` again. A process group runs its collectives in turn, so a long broadcast
    # of KV would hold up the short ones that it is meant to overlap.
    histories: Group = field(default_factory=Group)

    @property
    def groups(self) -> list[Group]:
        """Each group of several ranks once, in an order that is the same on every rank."""
        distinct = dict.fromkeys((self.world, self.tensor, self.layers, self.histories))
        return [group for group in distinct if group.size > 1]

    @property
    def collectives(self) -> tuple[int, ...]:
        """How many collectives this rank has started, in each of its groups."""
        return tuple(group.started for group in self.groups)


ALONE = Ranks()


def join(store: Any, rank: int, tensor_size: int, layer_split: int, connect: Connect) -> Ranks:
    """Meet the other ranks through `store`, and return this one's groups."""
    size = tensor_size * layer_split
    layers_rank, tensor_rank = divmod(rank, tensor_size)

    def group(name: str, own_rank: int, own_size: int) -> Group:
        if own_size == 1:
            return Group()
        own_store = dist.PrefixStore(name, store)  # type: ignore[attr-defined]
        return Group(own_rank, own_size, connect(own_store, own_rank, own_size), own_store)

    world = group("world", rank, size)
    if layer_split == 1:
        return Ranks(world, tensor=world)
    histories = group(f"histories {tensor_rank}", layers_rank, layer_split)
    if tensor_size == 1:
        return Ranks(world, layers=world, histories=histories)
    tensor = group(f"tensor {layers_rank}", tensor_rank, tensor_size)
    layers = group(f"layers {tensor_rank}", layers_rank, layer_split)
    return Ranks(world, tensor, layers, histories)


def over_gloo(address: str, timeout: timedelta) -> Connect:
    """Return a `Connect` for CPU tensors, whose groups listen only at `address`."""

    def connect(store: Any, rank: int, size: int) -> Any:
        gloo: Any = torch.distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=address)]
        options._timeout = timeout
        return gloo(store, rank, size, options)

    return connect


def over_nccl(timeout: timedelta) -> Connect:
    """Return a `Connect` for GPU tensors. NCCL's variables say where its groups listen."""

    def connect(store: Any, rank: int, size: int) -> Any:
        nccl: Any = torch.distributed.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = timeout
        return nccl(store, rank, size, options)

    return connect

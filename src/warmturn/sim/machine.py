"""The simulated hardware: how long steps and copies take."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import NamedTuple, Self

from warmturn.cache import TierConfig
from warmturn.core.commands import DEVICE, Command, Copied, Copy, Delete, Fault, Revoke
from warmturn.core.layer_split import is_worth_dividing
from warmturn.core.spec import StateClass, StateSpec
from warmturn.sim.packing import Codec


@dataclass(frozen=True)
class Machine:
    """Sustained rates a second. The defaults are assumptions for one H100 and an NVMe drive."""

    flops: float = 400e12
    memory_rate: float = 2.5e12
    host_rate: float = 25e9
    disk_rate: float = 3e9
    # Fixed costs in seconds, of each step and of each sequence in it. They matter on a CPU.
    step_overhead: float = 0.0
    sequence_overhead: float = 0.0
    # The raw bytes that are unpacked by the GPU, for the device and host tiers, and by the four
    # threads that read the disk.
    unpack_rate: float = 250e9
    cpu_unpack_rate: float = 6e9
    gpus: int = 1  # the rates are those of all of them together

    def with_gpus(self, gpus: int) -> Self:
        """Return a machine with this many times the GPUs, and the same CPU and disk.

        Each GPU has its own link to the host. The time that they take to talk is not counted.
        """
        return replace(
            self,
            flops=self.flops * gpus,
            memory_rate=self.memory_rate * gpus,
            host_rate=self.host_rate * gpus,
            unpack_rate=self.unpack_rate * gpus,
            gpus=self.gpus * gpus,
        )

    def faster(self, factor: int) -> Self:
        """Return a machine that does everything `factor` times as fast."""
        return replace(
            self.with_gpus(factor),
            disk_rate=self.disk_rate * factor,
            cpu_unpack_rate=self.cpu_unpack_rate * factor,
            step_overhead=self.step_overhead / factor,
            sequence_overhead=self.sequence_overhead / factor,
        )


class SparseCost(NamedTuple):
    """Sparse attention reads only an index of the history, and then a fixed number of tokens."""

    index_bytes: int  # read for each token of the history
    selected_flops: int  # for each new token


@dataclass(frozen=True)
class Shape:
    """All that the simulator needs of a model."""

    name: str
    spec: StateSpec  # summed over the ranks, with every replica
    parameters: int  # that one token uses
    attention_flops: int  # for each token that a token attends to
    # Whether the weights are float32. Without this, the types of the state say so.
    is_float32: bool | None = None
    # The same state in vLLM's types, if those are not `spec`'s. Its convolutions' inputs are in
    # the model's type, for example, and its fp8 has no scale for each token.
    engine_spec: StateSpec | None = None
    ranks: int = 1  # the tensor-parallel size
    is_served: bool = True  # whether warmturn itself runs the model, with its state as in `spec`
    weight_bytes: int | None = None  # that one token reads, if the weights are quantised
    sparse: SparseCost | None = None
    layer_split: int = 1  # a worker has this many times `ranks` GPUs
    # Under a layer split, whether every rank gets a layer's KV and attends for its own tokens. If
    # not, the layer's owner attends for all of them.
    broadcasts_kv: bool = True

    @property
    def parameter_bytes(self) -> int:
        if self.is_float32 is None:
            return 4 if all(part.dtype == "float32" for part in self.spec.parts) else 2
        return 4 if self.is_float32 else 2

    def narrowed(self, kv_cache_dtype: str, snapshot_dtype: str) -> Self:
        """Return the same model, with its state kept as these settings ask."""
        spec = self.spec.narrowed(kv_cache_dtype, snapshot_dtype)
        return replace(self, spec=spec, is_float32=self.parameter_bytes == 4)


class Timer:
    """A step takes as long as its FLOPs or its reads of memory, whichever is slower.

    The machine's overheads are added to that. A layer split divides only a prefill's FLOPs: all its
    ranks read the same weights and run the same decodes, and they wait while one reads its layer.
    """

    def __init__(self, shape: Shape, machine: Machine) -> None:
        self._machine = machine
        self._split = shape.layer_split
        # The seconds for a token's projections, for its attention to those that an index selects
        # and to one other token, for reading the weights, and for reading one token's KV.
        dense = SparseCost(shape.spec.nbytes(StateClass.FULL), 0)
        read_bytes, selected_flops = shape.sparse or dense
        weight_bytes = shape.weight_bytes or shape.parameters * shape.parameter_bytes
        self._token = 2 * shape.parameters / machine.flops
        self._selected = selected_flops / machine.flops
        self._pair = shape.attention_flops / machine.flops
        self._weights = weight_bytes / machine.memory_rate
        self._read = read_bytes / machine.memory_rate
        # How many times longer a divided prefill's attention takes, if one rank does all of it.
        self._attention_factor = 1 if shape.broadcasts_kv else shape.layer_split

    def step(self, ranges: Iterable[tuple[int, int]]) -> float:
        """Seconds to compute these ranges of tokens together."""
        compute = 0.0
        memory = self._weights
        overhead = self._machine.step_overhead
        for start, end in ranges:
            attention = self._selected + self._pair * (start + end) / 2
            if self._split > 1 and not is_worth_dividing(end - start, 1, self._split):
                compute += (end - start) * (self._token + attention) * self._split
            else:
                compute += (end - start) * (self._token + attention * self._attention_factor)
            memory += end * self._read
            overhead += self._machine.sequence_overhead
        return max(compute, memory * self._split) + overhead


class _Channel(NamedTuple):
    tier: int
    is_write: bool


class TimedExecutor:
    """Answers the cache's copies as the runner would. It owns the copies that are in flight.

    Each lower tier reads one object at a time, and writes one at a time. It packs or unpacks one
    object while it moves another, so a packed object takes the longer of those two times.
    """

    def __init__(self, lower: Sequence[TierConfig], codecs: Sequence[Codec]) -> None:
        """`codecs` has one for each of the `lower` tiers."""
        self._rates = dict(enumerate((tier.rate for tier in lower), 1))
        self._names = dict(enumerate((tier.memory_name for tier in lower), 1))
        self.load_seconds: dict[str, float] = defaultdict(float)  # spent reading each tier
        self._codecs = dict(enumerate(codecs, 1))
        self._packed_bytes: dict[tuple[int, bytes], int | None] = {}  # by tier and key
        self._busy_until: dict[_Channel, float] = {}
        self._serials = count()
        self._ends: list[tuple[float, int, int]] = []  # a heap of end times, with copies' ids
        self._in_flight: dict[int, tuple[Copy, Copied]] = {}  # by id, with the answer to give

    def execute(self, commands: list[Command], now: float) -> None:
        for command in commands:
            if isinstance(command, Copy):
                channel = _channel(command)
                answer = self._carry_out(command, channel)
                end = max(now, self._busy_until.get(channel, now)) + answer.seconds
                self._busy_until[channel] = end
                if not channel.is_write:
                    self.load_seconds[self._names[channel.tier]] += answer.seconds
                self._answer_at(end, command, answer)
            elif isinstance(command, Delete):
                self._packed_bytes.pop((command.tier, command.key), None)
            elif isinstance(command, Revoke) and command.copy_id in self._in_flight:
                copy, _ = self._in_flight[command.copy_id]
                self.end_now(copy)
                self._answer_at(now, copy, Copied(copy.id, 0.0, Fault.SLOW))

    def next_time(self) -> float:
        """Return when the next copy ends."""
        while self._ends:
            end, _, copy_id = self._ends[0]
            if copy_id in self._in_flight:
                return end
            heappop(self._ends)  # it was ended early
        return inf

    def due(self, now: float) -> Iterator[Copied]:
        while self.next_time() <= now:
            _, _, copy_id = heappop(self._ends)
            _, answer = self._in_flight.pop(copy_id)
            yield answer

    def soonest(self, preferred: Iterable[Copy]) -> list[Copy]:
        """Return those of `preferred` that have started, or else the next copy to end, if any."""
        started = [copy for copy in preferred if copy.id in self._in_flight]
        if started:
            return sorted(started, key=lambda copy: (copy.record.start, copy.record.key))
        if self.next_time() == inf:
            return []
        _, _, copy_id = self._ends[0]
        copy, _ = self._in_flight[copy_id]
        if copy.room is not None:
            # Packing a history takes many small copies, and ending them one by one is slow.
            return [other for other, _ in self._in_flight.values() if other.room is not None]
        return [copy]

    def end_now(self, copy: Copy) -> Copied:
        """End a copy at once, and give its time back to its channel."""
        _, answer = self._in_flight.pop(copy.id)
        self._busy_until[_channel(copy)] -= answer.seconds
        return answer

    def _carry_out(self, copy: Copy, channel: _Channel) -> Copied:
        """Note how the copy's target keeps the object, and return the answer with its time."""
        record = copy.record
        if copy.target == DEVICE:
            packed_bytes = self._packed_bytes.get((copy.source, record.key))
        else:
            ratio = self._codecs[copy.target].ratios[record.kind] if copy.pack else 1
            packed_bytes = int(ratio * record.nbytes) if ratio < 1 else None
            self._packed_bytes[copy.target, record.key] = packed_bytes
        seconds = (packed_bytes or record.nbytes) / self._rates[channel.tier]
        if packed_bytes:
            codec = self._codecs[channel.tier]
            seconds = max(seconds, codec.seconds(record.nbytes, is_packing=channel.is_write))
        return Copied(copy.id, seconds, packed_bytes=packed_bytes)

    def _answer_at(self, time: float, copy: Copy, answer: Copied) -> None:
        self._in_flight[copy.id] = (copy, answer)
        heappush(self._ends, (time, next(self._serials), copy.id))


def _channel(copy: Copy) -> _Channel:
    """A copy is limited by the slower of its two tiers."""
    return _Channel(max(copy.source, copy.target), is_write=copy.target > copy.source)

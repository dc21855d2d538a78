"""Builds the server's scheduler and cache for a trace, with one token for each of its units."""

from dataclasses import astuple, dataclass, field, replace
from math import inf

from warmturn.cache import CacheConfig, CacheManager, TierConfig, make_policy
from warmturn.cache.policy.oracle import Oracle
from warmturn.core.layout import Layout, ceil_div
from warmturn.core.spec import StateClass, StateSpec
from warmturn.errors import ConfigError
from warmturn.scheduler import Scheduler, SchedulerConfig, divide
from warmturn.settings import Settings, format_size
from warmturn.sim.machine import Machine, Shape
from warmturn.sim.traces import limits
from warmturn.sim.traces.trace import Trace, Turn

_ANY_LENGTH = 2**31  # traces come from other models, so this one's context is not enforced


@dataclass(frozen=True)
class Setup:
    """One deployment. Budgets are in bytes, for each worker."""

    device_cache: int
    host_cache: int = 0
    disk_cache: int = 0
    policy: str = "default"
    # Serve each request alone and at once, in order of arrival.
    serial: bool = False
    step_tokens: int = 4096
    decode_interval: int = Settings.decode_interval
    max_running: int = Settings.max_running
    max_queue: int = Settings.max_queue
    queue_timeout: float = Settings.queue_timeout
    machine: Machine = field(default_factory=Machine)
    workers: int = 1
    routing: str = "cache-aware"  # or "pooled": one machine with all the workers' memory and speed

    def machines(self) -> list["Setup"]:
        if self.routing != "pooled":
            return [self] * self.workers
        shared = ("device_cache", "host_cache", "disk_cache", "max_running", "max_queue")
        machine = Machine(*(rate * self.workers for rate in astuple(self.machine)))
        totals = {name: getattr(self, name) * self.workers for name in shared}
        return [replace(self, machine=machine, **totals)]


def build(trace: Trace, shape: Shape, setup: Setup) -> Scheduler:
    server, machine = trace.server, setup.machine
    layout = Layout(_scaled(shape.spec, trace.unit), server.page_tokens if server else 1)
    running, chunk, interval = setup.max_running, setup.step_tokens, setup.decode_interval
    if not server:
        # Each decode takes a whole unit of the budget, and `Replay` spaces the prefills itself.
        running, interval = 1 if setup.serial else running, 0
        chunk = ceil_div(chunk, trace.unit) + running
        if setup.serial and not layout.window_columns:
            chunk = _ANY_LENGTH
    device, host = setup.device_cache, setup.host_cache
    if server and server.unified:
        device, host = device + host, 0
    capacity = divide(layout, device, running, chunk, _ANY_LENGTH)
    if capacity.pages > limits.DEVICE_PAGES:
        raise ConfigError(
            f"a device cache of {format_size(device)} is more than {limits.DEVICE_PAGES:,} pages "
            f"of {format_size(layout.page_bytes)}, the most that is simulated: give smaller budgets"
        )
    tiers = (
        TierConfig("host", host, machine.host_rate),
        TierConfig("disk", setup.disk_cache, machine.disk_rate, durable=True),
    )
    lower = tuple(tier for tier in tiers if tier.capacity)
    depth = 2 * shape.parameters / shape.attention_flops if shape.attention_flops else inf
    config = CacheConfig(layout, "simulated", capacity.pages, lower, depth_scale=depth)
    if not server:
        config = config.scaled(trace.unit)
    if setup.policy == "oracle":
        turns = [turn for turn in trace.turns if fits(turn, capacity.context)]
        cache = CacheManager(config, Oracle(config, turns))
    else:
        cache = CacheManager(config, make_policy(setup.policy, config))
    return Scheduler(SchedulerConfig(capacity, chunk, interval, setup.queue_timeout), cache)


def fits(turn: Turn, context: int) -> bool:
    """Whether the server would take this prompt."""
    return turn.length + (turn.live is None) < context


def _scaled(spec: StateSpec, unit: int) -> StateSpec:
    parts = tuple(
        part if part.kind is StateClass.RECURRENT else replace(part, shape=(unit, *part.shape))
        for part in spec.parts
    )
    return StateSpec(parts, spec.window and ceil_div(spec.window - 1, unit) + 1)

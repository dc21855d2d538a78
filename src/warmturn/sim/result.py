"""What a replay found, in real tokens, bytes and seconds."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from warmturn.core.layout import Layout
from warmturn.core.ledger import Ledger
from warmturn.core.request import Cause, Reuse
from warmturn.core.spec import StateClass
from warmturn.sim.setup import Setup
from warmturn.sim.times import Times
from warmturn.sim.traces.trace import Trace, Turn


class Served(NamedTuple):
    reuse: Reuse
    first_token: float | None  # seconds
    ended: float  # seconds into the run


@dataclass(frozen=True)
class Moved:
    state: StateClass
    source: str
    target: str
    bytes: int


@dataclass(frozen=True)
class Result:
    setup: Setup
    hits: list[int]  # cached tokens, by request
    prompt_tokens: int
    ceiling: float
    recorded_hit_rate: float | None
    restored: dict[str, int]  # tokens, by tier
    computed: dict[str, int]  # tokens, by cause
    refused: dict[str, int]  # requests, by reason
    preemptions: int
    moved: list[Moved]
    broadcast: dict[str, int]  # bytes, by class, under a layer split
    written: dict[str, int]  # bytes, by lower tier
    # What one tier is written if it gets all new KV, and a snapshot at every turn.
    every_turn_bytes: int
    ttft: dict[str, float]  # seconds: the mean, and percentiles
    busiest: float  # the most work that one worker did, over the mean
    times: Times
    # Only a closed loop has these.
    turns_per_hour: float | None = None
    working_set: int | None = None  # the mean bytes of the active sessions' histories

    @property
    def hit_rate(self) -> float:
        return sum(self.hits) / self.prompt_tokens

    @property
    def write_ratio(self) -> float | None:
        baseline = self.every_turn_bytes * len(self.written)
        return sum(self.written.values()) / baseline if baseline else None

    def to_json(self) -> dict[str, Any]:
        setup = self.setup
        return {
            "hit_rate": self.hit_rate,
            "ceiling": self.ceiling,
            "recorded_hit_rate": self.recorded_hit_rate,
            "policy": setup.policy,
            "scheduling": setup.scheduling,
            "pack": setup.pack,
            "workers": setup.workers,
            "routing": setup.routing,
            "busiest": self.busiest,
            "device_cache": setup.device_cache,
            "host_cache": setup.host_cache,
            "disk_cache": setup.disk_cache,
            "requests": len(self.hits),
            "refused": self.refused,
            "preemptions": self.preemptions,
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": sum(self.hits),
            "restored_tokens": self.restored,
            "computed_tokens": self.computed,
            "moved": [asdict(moved) for moved in self.moved],
            "broadcast_bytes": self.broadcast,
            "written_bytes": self.written,
            "every_turn_bytes": self.every_turn_bytes,
            "write_ratio": self.write_ratio,
            "ttft_seconds": self.ttft,
            "load_seconds": self.times.loading,
            "spared_seconds": self.times.spared,
            "compute_seconds": self.times.computing,
            "turns_per_hour": self.turns_per_hour,
            "working_set": self.working_set,
        }


def summarise(
    trace: Trace,
    setup: Setup,
    layout: Layout,
    ledgers: list[Ledger],
    served: dict[Turn, Served],
    refused: Counter[str],
    loads: list[float],
    times: Times,
) -> Result:
    """Add up the workers' ledgers, and turn units back into tokens."""
    ledger = Ledger()
    for part in ledgers:
        ledger.preemptions += part.preemptions
        ledger.restored.update(part.restored)
        ledger.computed.update(part.computed)
        ledger.moved.update(part.moved)
        ledger.broadcast.update(part.broadcast)
    unit = trace.unit
    _, host, disk = setup.budgets(trace)
    lower = [tier for tier, budget in (("host", host), ("disk", disk)) if budget]
    computed = ledger.computed.copy()
    if not trace.server:
        # Each prompt's filler was computed last, and is no part of the trace.
        computed.subtract(_last_cause(reuse) for reuse, _, _ in served.values())
    written = dict.fromkeys(lower, 0)
    for (_, _, target), size in ledger.moved.items():
        if target in written:
            written[target] += size
    new = trace.total - trace.reusable + sum(turn.reply for turn in trace.turns if turn.recorded)
    snapshots = sum(layout.snapshot_bytes(turn.length) for turn in trace.turns)
    hits = [
        served[turn].reuse.cached_tokens * unit if turn in served else 0 for turn in trace.turns
    ]
    first_tokens = [seconds for _, seconds, _ in served.values() if seconds is not None]
    return Result(
        setup=setup,
        hits=hits,
        prompt_tokens=trace.total * unit,
        ceiling=trace.reusable / trace.total,
        recorded_hit_rate=trace.recorded_hit_rate,
        restored={tier: ledger.restored[tier] * unit for tier in ("device", *lower)},
        computed={str(cause): computed[cause] * unit for cause in Cause if computed[cause]},
        refused=dict(refused),
        preemptions=ledger.preemptions,
        moved=[Moved(*key, size) for key, size in sorted(ledger.moved.items())],
        broadcast={str(kind): size for kind, size in sorted(ledger.broadcast.items())},
        written=written,
        every_turn_bytes=new * layout.token_bytes[StateClass.FULL] + snapshots,
        ttft=_spread(first_tokens),
        busiest=max(loads) * len(loads) / sum(loads) if sum(loads) else 1.0,
        times=times,
    )


def _last_cause(reuse: Reuse) -> Cause:
    """Return the cause of a prompt's last token."""
    order = (Cause.NEW, Cause.CHANGED, Cause.LAST_TOKEN)
    return next(cause for cause in order if cause in reuse.computed)


def _spread(values: list[float]) -> dict[str, float]:
    if not values:
        return {}
    percentiles = {f"p{rank}": float(np.percentile(values, rank)) for rank in (50, 90, 99)}
    return {"mean": float(np.mean(values)), **percentiles}

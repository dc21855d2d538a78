"""The one account of computed tokens and moved bytes. Metrics and the simulator read it."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from warmturn.core.commands import Fault
from warmturn.core.request import Cause
from warmturn.core.spec import StateClass


@dataclass
class Speculation:
    """What speculation gained and cost. Seconds are estimated from recent steps without drafts."""

    drafted: int = 0
    accepted: int = 0
    saved_seconds: float = 0.0  # the decode steps that accepted drafts made unnecessary
    drafting_seconds: float = 0.0
    following_seconds: float = 0.0  # in which a draft network read the target's tokens
    verifying_seconds: float = 0.0  # what drafts added to the target's passes, and rollbacks
    moved_bytes: float = 0.0  # the drafter's share of copies between tiers
    moved_seconds: float = 0.0

    @property
    def spent_seconds(self) -> float:
        return self.drafting_seconds + self.following_seconds + self.verifying_seconds

    @property
    def net_seconds(self) -> float:
        return self.saved_seconds - self.spent_seconds - self.moved_seconds


@dataclass
class Handovers:
    """Hand-overs from a prefill worker to a decode worker, through the remote tier."""

    received: int = 0  # requests whose whole prefill was there
    fallbacks: int = 0  # requests that computed some of it again
    bytes: Counter[str] = field(default_factory=Counter)  # "sent" and "received"
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, direction: str, size: int, seconds: float) -> None:
        self.bytes[direction] += size
        self.seconds[direction] += seconds


@dataclass
class Ledger:
    """Totals since the start. They only ever grow."""

    requests: int = 0
    generated: int = 0  # tokens
    preemptions: int = 0
    prefetched: int = 0  # tokens
    images_encoded: int = 0  # how often the vision tower has run to its end
    restored: Counter[str] = field(default_factory=Counter)  # tokens, by tier
    computed: Counter[Cause] = field(default_factory=Counter)  # tokens
    moved: Counter[tuple[StateClass, str, str]] = field(default_factory=Counter)  # bytes, from, to
    # The bytes of KV that layers' owners broadcast under `--layer-split`, summed over the ranks.
    # A broadcast counts once, however many ranks receive it.
    broadcast: Counter[StateClass] = field(default_factory=Counter)
    faults: Counter[tuple[str, Fault]] = field(default_factory=Counter)  # objects, by tier
    speculation: Speculation = field(default_factory=Speculation)
    handovers: Handovers = field(default_factory=Handovers)

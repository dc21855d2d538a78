"""The one account of computed tokens and moved bytes, which replies, metrics and plans all read."""

from collections import Counter
from dataclasses import dataclass, field

from warmturn.commands import Fault
from warmturn.request import Cause, Reuse
from warmturn.spec import StateClass


@dataclass
class Ledger:
    requests: int = 0
    generated: int = 0
    preemptions: int = 0
    prefetched: int = 0  # tokens
    restored: Counter[str] = field(default_factory=Counter)  # tokens, by tier
    computed: Counter[Cause] = field(default_factory=Counter)  # tokens
    moved: Counter[tuple[StateClass, str, str]] = field(default_factory=Counter)  # bytes, from, to
    faults: Counter[tuple[str, Fault]] = field(default_factory=Counter)  # objects, by tier

    def admit(self, reuse: Reuse) -> None:
        self.requests += 1
        for tier, tokens in reuse.restored.items():
            self.restored[tier] += tokens
        for cause, tokens in reuse.computed.items():
            self.computed[cause] += tokens

"""Prometheus metrics. Counters of tokens and bytes are read from the ledger at each scrape."""

from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from warmturn.api.report import Report
from warmturn.commands import Fault
from warmturn.engine.status import Status
from warmturn.request import Cause
from warmturn.spec import StateClass

_FIRST = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 300, 600)
_BETWEEN = (0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 15)
_OUTCOMES = ("stop", "length", "tool_calls", "cancelled", "error")

Rows = Iterable[tuple[Sequence[str], float]]


class Metrics:
    def __init__(self) -> None:
        self.status: Status | None = None
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._replies = Counter(
            "warmturn_replies", "Replies that ended.", ["outcome"], registry=self.registry
        )
        for outcome in _OUTCOMES:
            self._replies.labels(outcome)
        self._first = self._histogram("time_to_first_token", "From arrival to a token.", _FIRST)
        self._between = self._histogram("inter_token", "From one token to the next.", _BETWEEN)
        self._whole = self._histogram("request", "From arrival to the reply's end.", _FIRST)

    def observe(self, report: Report) -> None:
        self._replies.labels(report.outcome).inc()
        self._whole.observe(report.seconds)
        if report.first_token_seconds is not None:
            self._first.observe(report.first_token_seconds)
        for gap in report.token_gaps:
            self._between.observe(gap)

    def collect(self) -> Iterator[Metric]:
        if self.status:
            yield from _counters(self.status)
            yield from _gauges(self.status)

    def _histogram(self, name: str, text: str, buckets: Sequence[float]) -> Histogram:
        return Histogram(f"warmturn_{name}_seconds", text, buckets=buckets, registry=self.registry)


def _counters(status: Status) -> Iterator[Metric]:
    """Every series that can occur starts at 0, so that `rate` sees its first rise."""
    ledger, tiers = status.ledger, status.tiers

    def counter(name: str, text: str, labels: Sequence[str], rows: Rows) -> Metric:
        return _fill(CounterMetricFamily(f"warmturn_{name}", text, labels=labels), rows)

    drafts = ledger.speculation
    gain = "Time saved by speculation, less all that it cost."
    yield GaugeMetricFamily("warmturn_speculation_net_seconds", gain, drafts.net_seconds)
    for name, text, value in (
        ("requests", "Replies that were admitted.", ledger.requests),
        ("generated_tokens", "Tokens that were sampled.", ledger.generated),
        ("prefetched_tokens", "Tokens loaded ahead of a request.", ledger.prefetched),
        ("drafted_tokens", "Drafts that were verified.", drafts.drafted),
        ("accepted_tokens", "Drafts that stood.", drafts.accepted),
        ("speculation_saved_seconds", "Steps that drafts stood in for.", drafts.saved_seconds),
        ("speculation_spent_seconds", "Drafting, verifying, rolling back.", drafts.spent_seconds),
        ("drafter_moved_bytes", "The drafter's share of moved state.", drafts.moved_bytes),
        ("drafter_moved_seconds", "The time to move that share.", drafts.moved_seconds),
        ("preemptions", "Replies that were paused for lack of memory.", ledger.preemptions),
    ):
        yield counter(name, text, (), [((), value)])
    if "remote" in tiers:
        moves = ledger.migration
        ends = [(["received"], moves.received), (["fallback"], moves.fallbacks)]
        yield counter("handovers", "Prefills that came from another worker.", ["outcome"], ends)
        for unit, totals in (("bytes", moves.bytes), ("seconds", moves.seconds)):
            rows = [([way], totals[way]) for way in ("sent", "received")]
            yield counter(f"migration_{unit}", "State handed over.", ["direction"], rows)
    restored = [([tier], ledger.restored[tier]) for tier in tiers]
    yield counter("restored_tokens", "Prompt tokens that hit.", ["tier"], restored)
    computed = [([cause.value], ledger.computed[cause]) for cause in Cause]
    yield counter("computed_tokens", "Tokens that were prefilled.", ["cause"], computed)
    moved = [
        ([kind.value, source, target], ledger.moved[kind, source, target])
        for kind in StateClass
        for source in tiers
        for target in tiers
        if source != target
    ]
    yield counter("moved_bytes", "State copied between tiers.", ["class", "from", "to"], moved)
    faults = [([t, fault.value], ledger.faults[t, fault]) for t in tiers[1:] for fault in Fault]
    yield counter("tier_faults", "Copies that failed.", ["tier", "fault"], faults)


def _gauges(status: Status) -> Iterator[Metric]:
    def gauge(name: str, text: str, labels: Sequence[str], rows: Rows) -> Metric:
        return _fill(GaugeMetricFamily(f"warmturn_{name}", text, labels=labels), rows)

    budgets = [([tier], size) for tier, size in status.capacity.items()]
    yield gauge("cache_capacity_bytes", "Each tier's budget.", ["tier"], budgets)
    held = [
        ([tier, kind.value], status.held.get((tier, kind), 0))
        for tier in status.capacity
        for kind in StateClass
    ]
    yield gauge("cache_bytes", "State that each tier holds.", ["tier", "class"], held)
    for name, text, value in (
        ("requests_running", "Replies that are being computed.", status.running),
        ("requests_waiting", "Replies in the queue.", status.waiting),
        ("leases", "Holds on cached state. An idle server has none.", status.leases),
    ):
        yield gauge(name, text, (), [((), value)])


def _fill(family: CounterMetricFamily | GaugeMetricFamily, rows: Rows) -> Metric:
    for labels, value in rows:
        family.add_metric(labels, value)
    return family

"""Prometheus metrics. Counters of tokens and bytes are read from the ledger at each scrape."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric

from warmturn.api.report import Report
from warmturn.core.spec import StateClass
from warmturn.engine.status import Status
from warmturn.telemetry.prometheus import Rows, counters, fill

_FIRST = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 300, 600)
_BETWEEN = (0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 15)
_OUTCOMES = ("stop", "length", "tool_calls", "cancelled", "error")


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
            yield from counters(self.status.ledger, self.status.tiers)
            yield from _gauges(self.status)

    def _histogram(self, name: str, text: str, buckets: Sequence[float]) -> Histogram:
        return Histogram(f"warmturn_{name}_seconds", text, buckets=buckets, registry=self.registry)


def _gauges(status: Status) -> Iterator[Metric]:
    def gauge(name: str, text: str, labels: Sequence[str], rows: Rows) -> Metric:
        return fill(GaugeMetricFamily(f"warmturn_{name}", text, labels=labels), rows)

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

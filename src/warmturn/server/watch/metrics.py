"""The Prometheus metrics.

Latencies and outcomes are recorded as each reply ends. The counters of tokens and bytes, and the
gauges, are read from the engine's status at each scrape.
"""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric

from warmturn.api.report import Report
from warmturn.core.spec import StateClass
from warmturn.engine.status import Status
from warmturn.telemetry.prometheus import Rows, counters, fill

# In seconds.
_REQUEST_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 300, 600)
_INTER_TOKEN_BUCKETS = (
    0.0025,
    0.005,
    0.01,
    0.02,
    0.035,
    0.05,
    0.075,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    15,
)
_OUTCOMES = ("stop", "length", "tool_calls", "cancelled", "error")


class Metrics:
    """Owns a Prometheus registry and the metrics in it. Set `status` before each scrape."""

    def __init__(self) -> None:
        self.status: Status | None = None
        self.registry = CollectorRegistry()
        self.registry.register(self)  # so that a scrape calls `collect`
        ProcessCollector(registry=self.registry)
        self._replies = Counter(
            "warmturn_replies", "Replies that ended.", ["outcome"], registry=self.registry
        )
        for outcome in _OUTCOMES:
            self._replies.labels(outcome)  # so that each series exists from the start, at zero
        self._time_to_first_token = self._histogram(
            "time_to_first_token", "From arrival to a token.", _REQUEST_BUCKETS
        )
        self._inter_token = self._histogram(
            "inter_token", "From one token to the next.", _INTER_TOKEN_BUCKETS
        )
        self._request_duration = self._histogram(
            "request", "From arrival to the reply's end.", _REQUEST_BUCKETS
        )

    def observe(self, report: Report) -> None:
        """Record a reply that has ended."""
        self._replies.labels(report.outcome).inc()
        self._request_duration.observe(report.seconds)
        if report.first_token_seconds is not None:
            self._time_to_first_token.observe(report.first_token_seconds)
        for gap in report.token_gaps:
            self._inter_token.observe(gap)

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics that come from the engine's status."""
        if self.status:
            yield from counters(self.status.ledger, self.status.tiers)
            yield from _gauges(self.status)

    def _histogram(self, name: str, help_text: str, buckets: Sequence[float]) -> Histogram:
        return Histogram(
            f"warmturn_{name}_seconds", help_text, buckets=buckets, registry=self.registry
        )


def _gauges(status: Status) -> Iterator[Metric]:
    def gauge(name: str, help_text: str, labels: Sequence[str], rows: Rows) -> Metric:
        return fill(GaugeMetricFamily(f"warmturn_{name}", help_text, labels=labels), rows)

    capacities = [([tier], size) for tier, size in status.capacity.items()]
    yield gauge("cache_capacity_bytes", "Each tier's budget.", ["tier"], capacities)
    held = [
        ([tier, state_class.value], status.held.get((tier, state_class), 0))
        for tier in status.capacity
        for state_class in StateClass
    ]
    yield gauge("cache_bytes", "State that each tier holds.", ["tier", "class"], held)
    shares = [([tier], status.held_for_drafter(tier)) for tier in status.capacity]
    yield gauge("drafter_cache_bytes", "The drafter's share of that state.", ["tier"], shares)
    for name, help_text, value in (
        ("requests_running", "Replies that are being computed.", status.running),
        ("requests_waiting", "Replies in the queue.", status.waiting),
        ("leases", "Holds on cached state. An idle server has none.", status.allocations),
    ):
        yield gauge(name, help_text, (), [((), value)])

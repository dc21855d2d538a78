"""The ledger as Prometheus counters."""

from collections.abc import Iterable, Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from warmturn.core.commands import Fault
from warmturn.core.ledger import Ledger
from warmturn.core.request import Cause
from warmturn.core.spec import StateClass

Rows = Iterable[tuple[Sequence[str], float]]


def counters(ledger: Ledger, tiers: Sequence[str]) -> Iterator[Metric]:
    """Yield the metrics. Every series that can occur starts at 0, so `rate` sees its first rise."""

    def counter(name: str, text: str, labels: Sequence[str], rows: Rows) -> Metric:
        return fill(CounterMetricFamily(f"warmturn_{name}", text, labels=labels), rows)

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
        ("speculation_spent_seconds", "Drafting, following and verifying.", drafts.spent_seconds),
        ("speculation_drafting_seconds", "Making drafts.", drafts.drafting_seconds),
        ("speculation_following_seconds", "The drafter reading tokens.", drafts.following_seconds),
        ("speculation_verifying_seconds", "Verifying and rolling back.", drafts.verifying_seconds),
        ("drafter_moved_bytes", "The drafter's share of moved state.", drafts.moved_bytes),
        ("drafter_moved_seconds", "The time to move that share.", drafts.moved_seconds),
        ("preemptions", "Replies that were paused for lack of memory.", ledger.preemptions),
        ("images_encoded", "Images that the vision tower has read.", ledger.images_encoded),
    ):
        yield counter(name, text, (), [((), value)])
    if "remote" in tiers:
        moves = ledger.handovers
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
    kv_classes = (StateClass.FULL, StateClass.WINDOW)
    broadcast = [([kind.value], ledger.broadcast[kind]) for kind in kv_classes]
    yield counter("broadcast_bytes", "KV sent to other ranks for prefills.", ["class"], broadcast)
    faults = [
        ([tier, fault.value], ledger.faults[tier, fault]) for tier in tiers[1:] for fault in Fault
    ]
    yield counter("tier_faults", "Copies that failed.", ["tier", "fault"], faults)


def fill(family: CounterMetricFamily | GaugeMetricFamily, rows: Rows) -> Metric:
    for labels, value in rows:
        family.add_metric(labels, value)
    return family

"""Spans whose attention has a first visible position, which every back end's kernels can do.

A window layer sees nothing before its span's `window_start`. So with a window that never ends, and
the block table of either class in `Span.window`, a layer sees exactly from that position on.
"""

from warmturn.core.spec import StateClass
from warmturn.core.step import Span

ENDLESS_WINDOW = 1 << 30


def seeing_from(span: Span, kind: StateClass, first_seen: int, page_tokens: int) -> Span:
    """Return the span with a window that is its KV of one class, from `first_seen` on.

    Window KV is always written, so a span over full KV must not start before `span.full_kept`.
    """
    table, oldest = (
        (span.window, span.window_start) if kind is StateClass.WINDOW else (span.full, 0)
    )
    first_seen = max(first_seen, oldest)
    window = table[first_seen // page_tokens - oldest // page_tokens :]
    return Span(span.start, span.tokens, 0, span.slot, span.full, window, first_seen)

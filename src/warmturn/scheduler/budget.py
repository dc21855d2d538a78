"""Divides the device's budget between the page pool and the slots of running requests."""

from dataclasses import dataclass

from warmturn.core.layout import Layout, ceil_div
from warmturn.errors import ConfigError
from warmturn.settings import format_size

_CAPTURE_SLOTS = 6
_SLOT_SHARE = 4  # slots take at most one part in this many, if that leaves two of them


@dataclass(frozen=True)
class Capacity:
    pages: int
    running: int  # requests at once, each with a slot
    capture_slots: int  # recurrent snapshots that one step can take in mid-chunk
    context: int  # the longest sequence that is sure to fit

    @property
    def slots(self) -> int:
        return self.running + self.capture_slots


def divide(layout: Layout, budget: int, max_running: int, chunk: int, context: int) -> Capacity:
    slots = max_running + _CAPTURE_SLOTS
    if layout.slot_bytes:
        slots = min(slots, max(2, budget // _SLOT_SHARE // layout.slot_bytes))
    running = min(max_running, slots - max(1, min(_CAPTURE_SLOTS, slots // 3)))
    running = running if layout.slot_bytes else max_running
    pages = (budget - slots * layout.slot_bytes) // layout.page_bytes
    fixed = _fixed_pages(layout, chunk)
    if pages <= fixed:
        least = (fixed + 1) * layout.page_bytes + slots * layout.slot_bytes
        raise ConfigError(
            f"a device cache of {format_size(budget)} cannot hold one request of this model: "
            f"it needs more than {format_size(least)}"
        )
    if layout.full_columns:
        context = min(context, (pages - fixed) * layout.page_tokens)
    return Capacity(pages, running, slots - running, context)


def budget_for(layout: Layout, max_running: int, chunk: int, context: int) -> int:
    """A budget that `divide` gives the whole of `context`, with little to spare."""
    full_pages = layout.blocks(context) if layout.full_columns else 1
    pool = (_fixed_pages(layout, chunk) + full_pages) * layout.page_bytes
    # Slots take their share of the whole budget, within their least and greatest numbers.
    slots = max(2 * layout.slot_bytes, ceil_div(pool, _SLOT_SHARE - 1))
    return pool + min(slots, (max_running + _CAPTURE_SLOTS) * layout.slot_bytes)


def _fixed_pages(layout: Layout, chunk: int) -> int:
    """Besides its full KV, a request needs its window, a snapshot, and a page to copy on write."""
    return layout.window_pages(chunk) + layout.window_columns + layout.state_pages + 1

"""Divides the device's budget between the page pool and the slots of running requests."""

from dataclasses import dataclass, replace

from warmturn.core.layout import Layout, ceil_div
from warmturn.errors import ConfigError
from warmturn.settings import format_size

_SPARE_SLOTS = 6
# Slots take at most one part in this many of the budget, but there are always at least two.
_SLOT_SHARE = 4


@dataclass(frozen=True)
class Capacity:
    """What fits on the device. A slot holds one sequence's recurrent state."""

    pages: int
    running: int  # the sequences that can run at once, each with a slot
    # Further slots, for the snapshots that one step takes inside its spans, and for backups of
    # the state from before drafts, or from before a step that is planned ahead.
    spare: int
    context: int  # the longest sequence that is sure to fit

    @property
    def slots(self) -> int:
        return self.running + self.spare

    def device_bytes(self, layout: Layout) -> int:
        return self.pages * layout.page_bytes + self.slots * layout.slot_bytes

    def spare_slots(self) -> list[int]:
        return list(range(self.running, self.slots))


def divide(
    layout: Layout, budget: int, max_running: int, step_tokens: int, context: int
) -> Capacity:
    """Divide `budget` bytes, for steps of up to `step_tokens`, and sequences up to `context`."""
    slots = max_running + _SPARE_SLOTS
    running = max_running
    if layout.slot_bytes:
        slots = min(slots, max(2, budget // _SLOT_SHARE // layout.slot_bytes))
        least_spare = max(1, min(_SPARE_SLOTS, slots // 3))
        running = min(max_running, slots - least_spare)
    pages = (budget - slots * layout.slot_bytes) // layout.page_bytes
    fixed = _fixed_pages(layout, step_tokens)
    if pages <= fixed:
        least = (fixed + 1) * layout.page_bytes + slots * layout.slot_bytes
        raise ConfigError(
            f"a device cache of {format_size(budget)} cannot hold one request of this model: "
            f"it needs more than {format_size(least)}"
        )
    if layout.full_columns:
        context = min(context, (pages - fixed) * layout.page_tokens)
    return Capacity(pages, running, slots - running, context)


def with_backups(capacity: Capacity, layout: Layout, step_tokens: int) -> Capacity:
    """Turn pages into spare slots, so that overlapped steps can back up every running sequence.

    There are fewer if the slots would pass their share, or the context would no longer fit.
    """
    if not layout.slot_bytes:
        return capacity
    slot_pages = layout.slot_bytes // layout.page_bytes
    within_share = capacity.device_bytes(layout) // _SLOT_SHARE // layout.slot_bytes
    unneeded_pages = capacity.pages - _pages_for(layout, step_tokens, capacity.context)
    added = min(capacity.running, within_share - capacity.slots, unneeded_pages // slot_pages)
    if added <= 0:
        return capacity
    return replace(
        capacity, pages=capacity.pages - added * slot_pages, spare=capacity.spare + added
    )


def budget_for(layout: Layout, max_running: int, step_tokens: int, context: int) -> int:
    """Return about the least budget from which `divide` gets the whole of `context`."""
    pool = _pages_for(layout, step_tokens, context) * layout.page_bytes
    # Slots take their share of the whole budget, within their least and greatest numbers.
    slots = max(2 * layout.slot_bytes, ceil_div(pool, _SLOT_SHARE - 1))
    return pool + min(slots, (max_running + _SPARE_SLOTS) * layout.slot_bytes)


def _pages_for(layout: Layout, step_tokens: int, context: int) -> int:
    """The pages that one sequence of `context` tokens needs."""
    full_pages = layout.blocks(context) if layout.full_columns else 1
    return _fixed_pages(layout, step_tokens) + full_pages


def _fixed_pages(layout: Layout, step_tokens: int) -> int:
    """The pages a sequence needs besides full KV: its window, a snapshot, and copies on write."""
    return layout.window_pages(step_tokens) + layout.window_columns + layout.state_pages + 1

"""Recounts every reference and byte in a cache, from its tree and its allocations."""

from itertools import pairwise

import numpy as np


def check(cache):
    pool, transfers, layout = cache._pool, cache._transfers, cache.config.layout
    tables, wanted = [], [set() for _ in cache.config.tier_names]
    for allocation in cache._admission.admitted:
        tables += allocation.tables.all_pages()
    for node in cache._tree:
        assert not node.removed
        tables.append(node.pages)
        blocks = layout.blocks(node.kv_end[0]) - node.start // layout.page_tokens
        assert len(node.pages) == (blocks if node.kv_end[0] > node.start else 0)
        positions = [point.position for point in node.points]
        assert positions == sorted(set(positions))
        for point in node.points:
            assert point.node is node and node.start < point.position <= node.end
            assert point.kv_tiers and point.resume_tiers <= point.kv_tiers
            assert point.pins == sum(holder.pin is point for holder in cache._admission.admitted)
            tables += [point.recurrent_pages, point.window_pages]
        for tier in range(len(wanted)):
            wanted[tier] |= _check_tier(node, tier)

    occupancy = transfers.occupancy
    packed = occupancy.packed_pages
    tables += [*packed.packed.values(), *packed.shared.values()]
    holders = np.zeros(pool.count, int)
    if handles := [table.ravel() for table in tables if table is not None]:
        np.add.at(holders, pool.resolve(np.concatenate(handles)), 1)
    assert (holders == pool.ref_counts).all()
    assert pool.free == ((holders == 0) & (pool.offload_counts == 0)).sum()
    assert pool.freeing == ((holders == 0) & (pool.offload_counts > 0)).sum()
    for tier in range(1, len(wanted)):
        assert wanted[tier] == {b for b in transfers.objects.values() if tier in b.wanted}
        assert occupancy.wanted_bytes[tier] == sum(
            stored.sizes.get(tier, 0) for stored in wanted[tier]
        )
        orphans = occupancy.orphans[tier]
        assert orphans.size == sum(orphans.sizes[key] for key in orphans.records)
        assert all(tier in point.kv_tiers for point in cache._residency.expendable[tier])
        assert not any(stored.record.key in orphans.records for stored in wanted[tier])
        assert occupancy.used_bytes[tier] >= 0
    if tier := cache.config.packed_tier:
        pages = sum(map(len, packed.packed.values()))
        assert occupancy.used_bytes[tier] == pages * layout.page_bytes
        assert packed.shared.keys() <= wanted[tier]
        for stored in wanted[tier]:
            assert stored in packed.shared or tier in stored.present | stored.writing
        assert packed.duplicates.keys() == {s for s in packed.shared if tier in s.present}


def check_idle(cache):
    """No request and no copy is left, and neither is anything that one held."""
    check(cache)
    assert not cache._admission.admitted and not cache.busy
    assert not cache._pool.offload_counts.any()
    assert not any(node.ref_count for node in cache._tree)
    empty = {node for node in cache._tree if not (node.children or node.points)}
    assert empty <= cache._tree._ghosts.keys(), "an empty leaf would never be forgotten"
    transfers = cache._transfers
    occupancy = transfers.occupancy
    assert occupancy.used_bytes == occupancy.wanted_bytes
    for tier in cache.config.off_device_tiers:
        assert occupancy.used_bytes[tier] + occupancy.orphans[tier].size <= occupancy.capacity[tier]
    for stored in transfers.objects.values():
        held = stored.present
        if stored in occupancy.packed_pages.shared:
            held = held.plus(cache.config.packed_tier)
        assert held and held == stored.wanted


def _check_tier(node, tier):
    """A tier has KV exactly as far as its points need it. Return the objects that this takes."""
    points = [point for point in node.points if tier in point.kv_tiers]
    # Each child's own reach is checked in its turn.
    below = [child for child in node.children.values() if child.kv_end[tier] > child.start]
    assert node.children_with_kv[tier] == len(below)
    reach = node.end if below else points[-1].position if points else node.start
    assert node.kv_end[tier] == reach
    if not tier or reach == node.start:
        return set()
    ranges = [stored for stored in node.kv_objects if stored.first < reach]
    assert all(before.record.end == after.first for before, after in pairwise(ranges))
    assert ranges[0].first <= node.start and ranges[-1].record.end >= reach
    return {
        *ranges,
        *(stored for p in points if tier in p.resume_tiers for stored in p.snapshot_objects),
    }

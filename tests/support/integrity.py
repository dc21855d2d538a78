"""Recounts a cache's books from its tree and leases."""

from itertools import pairwise

import numpy as np


def check(cache):
    pool, transfers, layout = cache.pool, cache.transfers, cache.layout
    tables, wanted = [], [set() for _ in cache.config.tier_names]
    for lease in cache.admission.admitted:
        tables += [lease.full, lease.window, lease.snapshot]
    for node in cache.tree:
        assert not node.removed
        tables.append(node.pages)
        blocks = layout.blocks(node.reach[0]) - node.start // layout.page_tokens
        assert len(node.pages) == (blocks if node.reach[0] > node.start else 0)
        positions = [point.position for point in node.points]
        assert positions == sorted(set(positions))
        for point in node.points:
            assert point.node is node and node.start < point.position <= node.end
            assert point.held and not point.whole & ~point.held
            assert point.pins == sum(lease.pin is point for lease in cache.admission.admitted)
            tables += [point.state, point.window]
        for tier in range(len(wanted)):
            wanted[tier] |= _check_tier(node, tier)

    holders = np.zeros(pool.count, int)
    if handles := [table.ravel() for table in tables if table is not None]:
        np.add.at(holders, pool.resolve(np.concatenate(handles)), 1)
    assert (holders == pool.holders).all()
    assert pool.free == ((holders == 0) & (pool.copies == 0)).sum()
    assert pool.leaving == ((holders == 0) & (pool.copies > 0)).sum()
    for tier in range(1, len(wanted)):
        assert wanted[tier] == {b for b in transfers.blobs.values() if b.wanted >> tier & 1}
        assert transfers.wanted[tier] == sum(blob.record.size for blob in wanted[tier])
        surplus = cache.surplus[tier]
        assert surplus.stray_bytes == sum(record.size for record in surplus.strays.values())
        assert all(point.held >> tier & 1 for point in surplus.points)
        assert not any(blob.record.key in surplus.strays for blob in wanted[tier])
        assert transfers.used[tier] >= 0


def check_idle(cache):
    """No request and no copy is left, and neither is anything that one held."""
    check(cache)
    assert not cache.admission.admitted and not cache.busy
    assert not cache.pool.copies.any()
    assert not any(node.leases for node in cache.tree)
    empty = {node for node in cache.tree if not (node.children or node.points)}
    assert empty <= cache.tree._ghosts.keys(), "an empty leaf would never be forgotten"
    assert cache.transfers.used == cache.transfers.wanted
    for tier, surplus in enumerate(cache.surplus):
        assert cache.transfers.used[tier] + surplus.stray_bytes <= cache.transfers.capacity[tier]
    assert all(blob.present == blob.wanted != 0 for blob in cache.transfers.blobs.values())


def _check_tier(node, tier):
    """A tier has KV exactly as far as its points need it. Return the blobs that this takes."""
    points = [point for point in node.points if point.held >> tier & 1]
    # Each child's own reach is checked in its turn.
    below = [child for child in node.children.values() if child.reach[tier] > child.start]
    assert node.branches[tier] == len(below)
    reach = node.end if below else points[-1].position if points else node.start
    assert node.reach[tier] == reach
    if not tier or reach == node.start:
        return set()
    extents = [blob for blob in node.extents if blob.first < reach]
    assert all(before.record.end == after.first for before, after in pairwise(extents))
    assert extents[0].first <= node.start and extents[-1].record.end >= reach
    return {*extents, *(blob for p in points if p.whole >> tier & 1 for blob in p.blobs)}

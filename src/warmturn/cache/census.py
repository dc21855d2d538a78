"""Counts what the tiers hold."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from warmturn.cache.index.keys import tenant_key
from warmturn.cache.index.nodes import Node
from warmturn.cache.manager import CacheManager
from warmturn.cache.pages import Handles
from warmturn.core.commands import DEVICE
from warmturn.core.spec import StateClass


def bytes_held(cache: CacheManager, tenant: str | None = None) -> dict[tuple[str, StateClass], int]:
    """By tier and class, for one tenant or for all, without what only running requests hold."""
    names = cache.config.tier_names
    prefix = b"" if tenant is None else tenant_key(cache.config.fingerprint, tenant)
    tables: dict[StateClass, list[Handles]] = {kind: [] for kind in StateClass}
    for key, root in cache.tree.roots.items():
        for node in _on_device(root) if key.startswith(prefix) else ():
            tables[StateClass.FULL].append(node.pages.ravel())
            for point in node.points:
                if point.state is not None and point.window is not None:
                    tables[StateClass.RECURRENT].append(point.state.ravel())
                    tables[StateClass.WINDOW].append(point.window.ravel())
    held: Counter[tuple[str, StateClass]] = Counter()
    for kind, pages in tables.items():
        if pages:
            held[names[0], kind] = len(np.unique(np.concatenate(pages))) * cache.layout.page_bytes
    for blob in cache.transfers.blobs.values():
        if blob.record.root.startswith(prefix):
            for tier, name in enumerate(names):
                held[name, blob.record.kind] += blob.record.size * (blob.present >> tier & 1)
    for name, surplus in zip(names, cache.surplus, strict=True):
        for record in surplus.strays.values():
            if record.root.startswith(prefix):
                held[name, record.kind] += record.size
    return dict(+held)


def _on_device(root: Node) -> Iterator[Node]:
    stack = [root]
    while stack:
        node = stack.pop()
        yield node
        if node.branches[DEVICE]:
            stack += (
                child for child in node.children.values() if child.reach[DEVICE] > child.start
            )

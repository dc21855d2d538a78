"""Counts the bytes that each tier holds, for metrics."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from warmturn.cache.config import CacheConfig
from warmturn.cache.index.keys import tenant_key
from warmturn.cache.index.nodes import Node
from warmturn.cache.index.tree import Tree
from warmturn.cache.pages import Handles
from warmturn.cache.tiers.transfers import Transfers
from warmturn.core.commands import DEVICE
from warmturn.core.spec import StateClass


def count_bytes(
    config: CacheConfig, tree: Tree, transfers: Transfers, tenant: str | None
) -> dict[tuple[str, StateClass], int]:
    """Return the cached bytes by tier name and class, for one tenant or for all."""
    names = config.memory_names
    key_prefix = b"" if tenant is None else tenant_key(config.fingerprint, tenant)
    held: Counter[tuple[str, StateClass]] = Counter()
    for kind, tables in _device_tables(tree, key_prefix).items():
        if tables:
            pages = len(np.unique(np.concatenate(tables)))
            held[names[DEVICE], kind] = pages * config.layout.page_bytes
    for stored in transfers.objects.values():
        if stored.record.root.startswith(key_prefix):
            for tier in stored.present:
                held[names[tier], stored.record.kind] += stored.sizes[tier]
    for name, orphans in zip(config.tier_names, transfers.occupancy.orphans, strict=True):
        for record in orphans.records.values():
            if record.root.startswith(key_prefix):
                held[name, record.kind] += orphans.sizes[record.key]
    return {key: size * config.ranks for key, size in held.items() if size}


def _device_tables(tree: Tree, key_prefix: bytes) -> dict[StateClass, list[Handles]]:
    tables: dict[StateClass, list[Handles]] = {kind: [] for kind in StateClass}
    for key, root in tree.roots.items():
        if not key.startswith(key_prefix):
            continue
        for node in _nodes_on_device(root):
            tables[StateClass.FULL].append(node.pages.ravel())
            for point in node.points:
                if point.recurrent_pages is not None and point.window_pages is not None:
                    tables[StateClass.RECURRENT].append(point.recurrent_pages.ravel())
                    tables[StateClass.WINDOW].append(point.window_pages.ravel())
    return tables


def _nodes_on_device(root: Node) -> Iterator[Node]:
    stack = [root]
    while stack:
        node = stack.pop()
        yield node
        if node.children_with_kv[DEVICE]:
            children = node.children.values()
            stack.extend(child for child in children if child.kv_end[DEVICE] > child.start)

"""Ranks as threads over real gloo, which spares a test the imports of each rank's process."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from warmturn.ops.ranks import join, over_gloo
from warmturn.runner.meeting import leave

_unreleased = []


def together(work, items):
    """Call `work` on all the items at once, each in a thread of its own, and return the results."""
    items = list(items)
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(work, items))


def connected(tensor_size=1, layer_split=1):
    """Each rank's `Ranks`, in order."""
    store, connect = dist.HashStore(), over_gloo("127.0.0.1", timedelta(seconds=60))
    ranks = together(
        lambda rank: join(store, rank, tensor_size, layer_split, connect),
        range(tensor_size * layer_split),
    )
    _unreleased.extend(ranks)
    return ranks


# Connecting takes longer than a tiny model does, so the tests of one file share their groups.
shared = cache(connected)


def release():
    """Close every group that has been connected here."""
    shared.cache_clear()
    while _unreleased:
        leave(_unreleased.pop())

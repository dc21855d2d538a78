"""Holds and moves bytes. It knows no policy: the cache tells it what to do."""

from warmturn.store.disk import DiskTier
from warmturn.store.host import HostTier
from warmturn.store.mover import Store
from warmturn.store.pool import DevicePool
from warmturn.store.tier import Tier

__all__ = ["DevicePool", "DiskTier", "HostTier", "Store", "Tier"]

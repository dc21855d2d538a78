"""Decides what state is kept and where. It emits commands and never touches a tensor."""

from warmturn.cache.config import CacheConfig, TierConfig
from warmturn.cache.core import Cache
from warmturn.cache.lease import Lease
from warmturn.cache.ledger import Ledger

__all__ = ["Cache", "CacheConfig", "Lease", "Ledger", "TierConfig"]

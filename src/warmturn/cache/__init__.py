"""Decides what state is kept and where. It emits commands and never touches a tensor."""

from warmturn.cache.config import CacheConfig, TierConfig
from warmturn.cache.core import Cache
from warmturn.cache.lease import Lease
from warmturn.cache.ledger import Ledger
from warmturn.cache.policy import Policy
from warmturn.cache.value import ValuePolicy

__all__ = ["Cache", "CacheConfig", "Lease", "Ledger", "Policy", "TierConfig", "make_policy"]


def make_policy(name: str, config: CacheConfig) -> Policy:
    return Policy() if name == "lru" else ValuePolicy(config)

"""Decides what state is kept and where. It emits commands and never touches a tensor."""

from warmturn.cache.allocation import Lease
from warmturn.cache.config import CacheConfig, TierConfig
from warmturn.cache.manager import CacheManager
from warmturn.cache.policy.base import Policy
from warmturn.cache.policy.value import ValuePolicy

__all__ = ["CacheConfig", "CacheManager", "Lease", "Policy", "TierConfig", "make_policy"]


def make_policy(name: str, config: CacheConfig) -> Policy:
    return Policy() if name == "lru" else ValuePolicy(config)

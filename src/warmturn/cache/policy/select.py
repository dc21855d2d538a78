"""Makes the policy that `--policy` names."""

from warmturn.cache.config import CacheConfig
from warmturn.cache.policy.base import LruPolicy, Policy
from warmturn.cache.policy.value import ValuePolicy


def make_policy(name: str, config: CacheConfig) -> Policy:
    """`name` is one of `settings.POLICIES`."""
    if name == "lru":
        return LruPolicy()
    return ValuePolicy(config)

"""Makes the policy that `--policy` names."""

from warmturn.cache.config import CacheConfig
from warmturn.cache.policy.base import LruPolicy, Policy
from warmturn.cache.policy.default import DefaultPolicy


def make_policy(name: str, config: CacheConfig) -> Policy:
    """`name` is one of `settings.POLICIES`."""
    if name == "default":
        return DefaultPolicy(config)
    if name == "lru":
        return LruPolicy()
    raise ValueError(f"no policy is named {name!r}")

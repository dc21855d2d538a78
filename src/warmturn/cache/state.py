"""The books that all parts of one cache work on."""

from warmturn.cache.config import CacheConfig
from warmturn.cache.index.tree import Tree
from warmturn.cache.pages import PagePool
from warmturn.cache.policy.costs import Costs
from warmturn.cache.tiers.reclaimable import Surplus
from warmturn.cache.tiers.transfers import Transfers
from warmturn.core.commands import Command
from warmturn.core.ledger import Ledger


class Shared:
    def __init__(self, config: CacheConfig) -> None:
        self.config = config
        self.commands: list[Command] = []  # for the store, since the last drain
        self.ledger, self.costs = Ledger(), Costs(config)
        self.pool = PagePool(config.pages, self.commands if config.poison else None)
        self.tree = Tree(config, self.pool)
        self.surplus = [Surplus() for _ in config.tier_names]  # only a durable tier has any
        self.transfers = Transfers(
            config, self.pool, self.ledger, self.costs, self.commands, self.surplus
        )

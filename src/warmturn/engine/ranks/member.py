"""One rank's share of the engine: its model, device pool, lower tiers and runner."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from warmturn.core.commands import Answer
from warmturn.core.layout import Layout
from warmturn.core.spec import StateSpec
from warmturn.engine.tiers import TierPlan, Tiers, open_planned_tiers, open_tiers
from warmturn.errors import ConfigError
from warmturn.models import Model
from warmturn.runner.devices import on_device, rank_devices, set_cpu_threads, wait_for
from warmturn.runner.free_memory import free_host_memory, free_mps_memory
from warmturn.runner.graph_capture import free_graphs
from warmturn.runner.meeting import leave, meet
from warmturn.runner.model_runner import ModelRunner
from warmturn.runner.speculation.paired import Paired
from warmturn.runner.warmup import profiled_budget, warm_up
from warmturn.scheduler import SchedulerConfig
from warmturn.scheduler.budget import budget_for
from warmturn.scheduler.default_budget import shared_memory_budget
from warmturn.settings import Settings, format_size
from warmturn.store.device_pool import DevicePool
from warmturn.store.host import HostTier
from warmturn.store.parts import Part
from warmturn.store.tier import Tier

T = TypeVar("T")
# One of `Member`'s methods with its arguments, which can be sent to another process.
Stage = Callable[["Member"], T]
# As `runner.loading.load`.
Loader = Callable[..., Model | Paired]


class Budgets(NamedTuple):
    """The bytes are one rank's."""

    scheduler: SchedulerConfig
    device_bytes: int
    host_bytes: int  # 0 if there is no host tier


class Member:
    """Owns those parts while they are being built. The runner then takes them over.

    The stages of the start are its methods from `meet` to `start_runner`. Every rank does them in
    that order, at the same time as the others, and with the same arguments.
    """

    model: Model | Paired
    runner: ModelRunner
    tiers: Tiers  # only rank 0 describes the tiers to the cache
    report: Callable[[Answer], None]  # as for `ModelRunner`

    def __init__(self, settings: Settings, rank: int, model: Model | Paired | None = None) -> None:
        """Given a `model`, it runs alone, and begins after `load`."""
        self._part = Part(rank, 1 if model else settings.world_size)
        self.device = model.device if model else rank_devices(settings)[rank]
        self._settings = settings if model else replace(settings, device=str(self.device))
        if model:
            self.model = model
        self._ranks: Any = None  # the groups, once it has met the others
        self._pool: DevicePool | None = None
        self._host: HostTier | None = None
        self._stores: list[Tier] = []

    def run(self, stage: Stage[T]) -> T:
        with on_device(self.device):
            return stage(self)

    def share_cpu(self, threads: int) -> None:
        set_cpu_threads(threads)

    def meet(self, folder: Path) -> None:
        self._ranks = meet(folder, self._part.rank, self.device, self._settings)

    def load(self, loader: Loader, path: Path) -> tuple[str, StateSpec]:
        """Load this rank's share of the model. Return what must be the same on every rank."""
        self.model = loader(path, self._settings, self._ranks)
        return self.model.fingerprint, self.model.spec

    def default_budget(self, layout: Layout, step_tokens: int, context: int) -> int:
        """Return the device cache that this rank could have."""
        settings = self._settings
        if self.device.type not in ("cpu", "mps"):
            return profiled_budget(self.model, layout, settings, step_tokens, context)
        free = free_mps_memory() if self.device.type == "mps" else free_host_memory()
        # The host budget will come out of the same RAM, but has not been allocated yet.
        free = max(0, free - settings.host_cache)
        ranks = self._part.ranks  # they share that RAM
        whole_context = budget_for(layout, settings.max_running, step_tokens, context) * ranks
        return shared_memory_budget(free, whole_context, self.model.mapped_bytes * ranks) // ranks

    def allocate(self, layout: Layout, budgets: Budgets) -> None:
        """Take the cache's memory. Rank 0 also chooses the tiers, and opens its part of them."""
        capacity = budgets.scheduler.capacity
        try:
            self._pool = DevicePool(layout, capacity.pages, capacity.slots, self.device)
            self._host = HostTier(budgets.host_bytes, self.device) if budgets.host_bytes else None
        except RuntimeError as error:
            size = format_size((budgets.device_bytes + budgets.host_bytes) * self._part.ranks)
            raise ConfigError(
                f"no room for {size} of cache: lower device_cache or host_cache ({error})"
            ) from error
        if self._part.rank == 0:
            self.tiers = open_tiers(
                self.model, self._settings, self._pool, self._host, budgets.host_bytes, self._part
            )
            self._stores = list(self.tiers.stores)

    def start_runner(self, plan: TierPlan, config: SchedulerConfig, poison: bool) -> None:
        """Call this once the cache has recovered what rank 0's tiers hold."""
        assert self._pool is not None
        if self._part.rank != 0:
            self._stores = open_planned_tiers(
                plan, self.model, self._settings, self._pool, self._host, self._part
            )
        if poison:
            self._pool.poison()
        self.runner = ModelRunner(self.model, self._pool, self._stores, self.report)
        warm_up(
            self.runner, self.model, self._pool, config.capacity, self._settings, config.step_tokens
        )

    @property
    def collectives(self) -> tuple[int, ...]:
        """How many collectives it has started, in each of its groups."""
        return self._ranks.collectives if self._ranks else ()

    def settle(self) -> tuple[int, ...]:
        """Return `collectives` once they have all ended. It hangs if the ranks are out of step."""
        wait_for(self.device)
        return self.collectives

    def close(self) -> None:
        """Close what it has built, however far the start has come."""
        if hasattr(self, "runner"):
            self.runner.close()
        else:
            for store in self._stores:
                store.close()
        if hasattr(self, "model"):
            free_graphs(self.model)  # NCCL cannot close while a graph holds its collectives

    def leave(self) -> None:
        """Close its connections to the other ranks. Any thread may call this."""
        if self._ranks:
            leave(self._ranks)

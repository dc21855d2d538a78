"""What every kind of attention or recurrent layer tells the planner."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from warmturn.core.spec import DType, Part
from warmturn.errors import ConfigError
from warmturn.plan.kv_types import KvType


class Matrix(NamedTuple):
    """Weights, under the name that most checkpoints have for them. Norms and biases have none."""

    name: str
    parameters: int
    active: float = 1  # the part of them that one token uses
    is_replicated: bool = False  # whether each rank has all of them
    may_be_quantized: bool = True


@dataclass(frozen=True)
class Storage:
    """How the state is kept."""

    dtype: DType
    kv_type: KvType
    ranks: int

    def require_divisible(self, count: int, what: str) -> None:
        if count % self.ranks:
            raise ConfigError(
                f"the model's {count} {what} cannot be divided among {self.ranks} GPUs"
            )

    def with_replicas(self, count: int, what: str) -> int:
        """Return how many of these all the ranks hold. Each rank needs at least one."""
        if self.ranks % count:
            self.require_divisible(count, what)
        return max(count, self.ranks)


@dataclass(frozen=True)
class Mixer:
    """The part of a layer that looks at earlier tokens."""

    is_replicated: ClassVar[bool] = False  # whether every rank has the same latents
    broadcasts_kv: ClassVar[bool] = True  # as in the simulator's `Shape`

    layer: int
    hidden: int

    def parts(self, storage: Storage) -> list[Part]:
        """Return its state, summed over the ranks."""
        raise NotImplementedError

    def matrices(self) -> list[Matrix]:
        raise NotImplementedError

    @property
    def window(self) -> int:
        return 0

    @property
    def pair_flops(self) -> int:
        """The FLOPs that a token takes for each token before it."""
        return 0

    @property
    def selected_flops(self) -> int:
        """The FLOPs of sparse attention to the tokens that its index selects."""
        return 0

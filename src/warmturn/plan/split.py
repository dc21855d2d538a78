"""What `--layer-split` makes of a model's state, and the memory and traffic that it adds."""

from dataclasses import dataclass, replace
from functools import cached_property

from warmturn.core.layer_split import SCRATCH_BUFFERS, rank_share, scratch_buffer_bytes
from warmturn.core.layout import Layout
from warmturn.core.spec import StateClass, StateSpec
from warmturn.errors import ConfigError
from warmturn.scheduler import divide
from warmturn.settings import Settings
from warmturn.sim.setup import ANY_LENGTH, Setup


def times(spec: StateSpec, copies: int) -> StateSpec:
    """Return the sum of this state over so many ranks."""
    parts = (replace(part, shape=(copies * part.shape[0], *part.shape[1:])) for part in spec.parts)
    return replace(spec, parts=tuple(parts))


def summed_split(spec: StateSpec, layer_split: int) -> StateSpec:
    """Return the state of all the ranks that split these layers, with their padding."""
    return spec if layer_split == 1 else times(rank_share(spec, layer_split), layer_split)


@dataclass(frozen=True)
class Placement:
    """warmturn's state on a worker's GPUs. Its sizes are sums over them."""

    # All the layers' state, as one tensor-parallel rank has it if warmturn serves the model. For
    # any other, only the sum over those ranks is known, and `copies` is 1.
    unsplit: StateSpec
    copies: int
    layer_split: int
    context: int  # the model's, which sizes the scratch buffers
    is_served: bool
    broadcasts_kv: bool  # as in `Shape`

    @property
    def summed(self) -> StateSpec:
        return summed_split(times(self.unsplit, self.copies), self.layer_split)

    @property
    def token_bytes(self) -> int:
        """What a token's full KV takes in the pools."""
        return self._layout.token_bytes[StateClass.FULL] * self._pools

    @property
    def scratch_bytes(self) -> int:
        if self.layer_split == 1 or not self.broadcasts_kv:
            return 0
        return SCRATCH_BUFFERS * scratch_buffer_bytes(self.unsplit, self.context) * self._pools

    @property
    def padding(self) -> float:
        """The part of the state that is unused, since the ranks do not divide the layers."""
        kind = next(kind for kind in StateClass if self.unsplit.of(kind))
        return 1 - self.unsplit.nbytes(kind) / self._layout.spec.nbytes(kind) / self.layer_split

    def history_tokens(self, budget: int) -> int | None:
        """Return how many tokens of full KV a device budget holds, if the model has any."""
        if not self._layout.full_columns:
            return None
        share = budget // self._pools
        try:
            capacity = divide(
                self._layout, share, Settings.max_running, Setup.step_tokens, ANY_LENGTH
            )
        except ConfigError:
            return 0
        return capacity.context

    @property
    def _pools(self) -> int:
        return self.copies * self.layer_split

    @cached_property
    def _layout(self) -> Layout:
        return Layout(rank_share(self.unsplit, self.layer_split), is_tight=not self.is_served)

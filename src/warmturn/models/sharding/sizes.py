"""The numbers of ranks among which a model can be divided. This needs only its config.

Every rank must have the same state, so heads must divide evenly. MLPs, experts and the vocabulary
have no state, and allow any number of ranks.
"""

from typing import Any, NamedTuple

from warmturn.errors import ConfigError
from warmturn.models.config import Config, meta_model
from warmturn.models.families import Family, query_heads
from warmturn.models.sharding.parts import Kind, LayerPart, layer_parts


class _Count(NamedTuple):
    """Some things in a layer, of which every rank needs an equal number."""

    number: int
    what: str
    # Whether several ranks may have the same one, when there are fewer than ranks.
    may_replicate: bool = False

    def allows(self, size: int) -> bool:
        return self.number % size == 0 or (self.may_replicate and size % self.number == 0)


def tensor_parallel_sizes(config: Config) -> list[int]:
    """Return every tensor-parallel size that works for the model, from 1 up."""
    return _allowed(_counts(meta_model(config), config.family))


def require_tensor_parallel_size(config: Config, size: int) -> None:
    """Raise ConfigError unless the model can be divided among `size` ranks."""
    if size > 1:
        require_divisible(meta_model(config), config.family, size)


def require_divisible(hf_model: Any, family: Family, size: int) -> None:
    """The same check, for a model that is as `meta_model` made it."""
    counts = _counts(hf_model, family)
    for count in counts:
        if not count.allows(size):
            *smaller, largest = _allowed(counts)
            sizes = f"{', '.join(map(str, smaller))} or {largest}" if smaller else str(largest)
            raise ConfigError(
                f"tensor_parallel_size is {size}, but the model's {count.number} {count.what} "
                f"cannot be divided among {size} ranks: give {sizes}"
            )


def _allowed(counts: list[_Count]) -> list[int]:
    most = max((count.number for count in counts), default=1)
    return [size for size in range(1, most + 1) if all(count.allows(size) for count in counts)]


def _counts(hf_model: Any, family: Family) -> list[_Count]:
    return [count for part in layer_parts(hf_model, family) for count in _counts_in(part)]


def _counts_in(part: LayerPart) -> list[_Count]:
    module: Any = part.module
    match part.kind:
        case Kind.ATTENTION:
            heads = query_heads(module)
            kv_heads = heads // module.num_key_value_groups
            return [
                _Count(heads, "attention heads"),
                _Count(kv_heads, "KV heads", may_replicate=True),
            ]
        case Kind.LATENT_ATTENTION:
            return [_Count(module.num_heads, "attention heads")]
        case Kind.COMPRESSED_ATTENTION:
            return [
                _Count(module.num_heads, "attention heads"),
                _Count(module.o_a_proj.n_groups, "groups of attention heads"),
            ]
        case Kind.DELTA_NET:
            return [
                _Count(module.num_v_heads, "heads in a recurrent layer"),
                _Count(module.num_k_heads, "key heads in a recurrent layer", may_replicate=True),
            ]
        case Kind.KIMI_DELTA:
            return [_Count(module.num_heads, "heads in a recurrent layer")]
        case Kind.MAMBA2:
            return [
                _Count(module.num_heads, "heads in a recurrent layer"),
                _Count(module.n_groups, "Mamba groups", may_replicate=True),
            ]
        case Kind.SHORT_CONV:
            return [_Count(module.out_proj.in_features, "channels in a recurrent layer")]
        case _:
            return []

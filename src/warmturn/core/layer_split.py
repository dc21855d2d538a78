"""The arithmetic of `--layer-split`, which the model, the planner and the simulator share.

Ranks that hold the same weights take turns to own the layers' state. All of them must have one
`Layout`, so only layers with equal parts take turns with each other.
"""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from warmturn.core.spec import Part, StateClass, StateSpec

# A rank computes an early piece of a prefill and a late one, which evens out causal attention.
PIECES_PER_RANK = 2
# One buffer is read by a layer's attention, while the next layer's history arrives in the other.
SCRATCH_BUFFERS = 2
# A buffer has room for the longest history, and for this many more tokens of other prefills.
_SCRATCH_SPARE_TOKENS = 4096
# It also has room for the windows of this many prefills.
_SCRATCH_WINDOWS = 4
# Dividing fewer tokens than this saves less time than it takes to broadcast their history.
_LEAST_DIVIDED_TOKENS = 8
# A span in which every token needs logits is a decode with drafts, unless it is longer than this.
_MOST_DECODE_TOKENS = 32


class Home(NamedTuple):
    """Where a layer's state is kept."""

    owner: int  # a rank
    kept_as: int  # the layer of `rank_share` whose parts hold it


def homes(spec: StateSpec, ranks: int) -> dict[int, Home]:
    """Return the home of each layer that has state."""
    alike: dict[tuple[Part, ...], list[int]] = defaultdict(list)
    for layer, parts in sorted(_parts_by_layer(spec).items()):
        alike[tuple(replace(part, layer=0) for part in parts)].append(layer)
    found = {}
    for layers in alike.values():
        for index, layer in enumerate(layers):
            owner = index % ranks
            found[layer] = Home(owner, kept_as=layers[index - owner])
    return found


def rank_share(spec: StateSpec, ranks: int) -> StateSpec:
    """Return the state that each rank has room for, under the numbers of rank 0's layers.

    Where the ranks do not divide the layers, the last ranks leave some of that room unused.
    """
    kept_as = [home.kept_as for home in homes(spec, ranks).values()]
    parts = (
        replace(part, layers=kept_as.count(part.layer))
        for part in spec.parts
        if part.layer in kept_as
    )
    return replace(spec, parts=tuple(parts))


def _parts_by_layer(spec: StateSpec) -> dict[int, list[Part]]:
    parts = defaultdict(list)
    for part in spec.parts:
        parts[part.layer].append(part)
    return dict(parts)


def widest_layer(spec: StateSpec, kind: StateClass) -> int:
    """Return the most bytes that one layer keeps for a token, in one class of KV."""
    layers = _parts_by_layer(StateSpec(spec.of(kind))).values()
    return max((sum(part.nbytes for part in parts) for parts in layers), default=0)


def scratch_buffer_bytes(spec: StateSpec, context: int) -> int:
    """Return the size of each of a rank's scratch buffers, for sequences of up to `context`."""
    full_tokens = context + _SCRATCH_SPARE_TOKENS
    window_tokens = min(full_tokens, _SCRATCH_WINDOWS * (spec.window + _SCRATCH_SPARE_TOKENS))
    return max(
        full_tokens * widest_layer(spec, StateClass.FULL),
        window_tokens * widest_layer(spec, StateClass.WINDOW),
    )


def is_worth_dividing(tokens: int, logits: int, ranks: int) -> bool:
    """Return whether ranks divide a span of this many tokens, of which `logits` need logits."""
    if logits == tokens and tokens <= _MOST_DECODE_TOKENS:
        return False
    return tokens >= max(_LEAST_DIVIDED_TOKENS, PIECES_PER_RANK * ranks)  # no piece may be empty

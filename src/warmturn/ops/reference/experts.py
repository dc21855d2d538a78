"""A layer's routed experts in plain torch, from the router's choice to the weighted sum."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from warmturn.ops.reference.linear import Grouped

# Takes x [tokens, width], and the chosen experts and their weights, both [tokens, top k]. Returns
# the weighted sum of each token's experts.
Mixture = Callable[[Tensor, Tensor, Tensor], Tensor]
# "clamped swiglu" is gpt-oss's. Its gates are the even outputs, and the others' are the first half.
Formula = Literal["silu", "gelu tanh", "relu squared", "clamped swiglu"]


@dataclass(frozen=True)
class Activation:
    """What an expert does between its two products.

    `function` defines it. The other fields describe it, so that a kernel can take its place.
    """

    function: Callable[[Tensor], Tensor] = field(compare=False)
    is_gated: bool  # whether half of its inputs multiply the other half
    formula: Formula | None = None  # None if it is none of those
    # For "clamped swiglu": the factor inside the sigmoid, and the bound on the inputs.
    alpha: float = 1.0
    limit: float = 0.0


def mixture(
    up: Grouped,
    activate: Callable[[Tensor], Tensor],
    down: Grouped,
    add_up: Callable[[Tensor, int], Tensor] = Tensor.sum,
) -> Mixture:
    """Return a mixture that sorts the tokens by expert, and runs grouped products."""

    def run(x: Tensor, chosen: Tensor, routing_weights: Tensor) -> Tensor:
        experts, order = chosen.flatten().sort(stable=True)
        token_rows = order // chosen.shape[1]
        inner = activate(up(x[token_rows], experts))
        by_token: Tensor = down(inner, experts)[order.argsort()].unflatten(0, chosen.shape)
        return add_up(by_token * routing_weights[..., None], 1).to(x.dtype)

    return run

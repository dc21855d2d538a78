"""Cuts MLPs and experts by their width.

Every rank has a part of every expert, so the ranks have equal work however tokens are routed. The
last matrix decides where the cuts are, since only it is cut across its quantised blocks.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from warmturn.models.advice import unsupported
from warmturn.models.sharding.matrices import block_of, clear_bias, keep_outputs, set_value
from warmturn.models.sharding.modules import Absent
from warmturn.models.sharding.share import Share, side_by_side
from warmturn.ops.columns import is_reordered, stored_order, take_blocks
from warmturn.ops.weights import Part, Source, Weight

# The names of an MLP's last linear layer.
_DOWN_NAMES = ("down_proj", "w2", "output_linear")


def cut_mixture(mixture: Any, share: Share, turn: int) -> None:
    """Cut a block's routed and shared experts. Its router and gates stay whole."""
    mixture.experts = cut_experts(mixture.experts, share, turn)
    for name in ("shared_expert", "shared_experts"):
        if shared := getattr(mixture, name, None):
            setattr(mixture, name, cut_mlp(shared, share, turn))
    # Nemotron's experts may work in a narrower space. The way back from it is linear, so each rank
    # can apply it to its own part of the sum.
    if hasattr(mixture, "fc2_latent_proj") and share.group.rank > 0:
        clear_bias(mixture.fc2_latent_proj, "bias")


def cut_mlp(mlp: nn.Module, share: Share, turn: int) -> nn.Module:
    """Return the module that computes the rank's part of an MLP's output."""
    linears: dict[str, Any] = {
        name: child for name, child in mlp.named_children() if isinstance(child, nn.Linear)
    }
    down_name = next((name for name in _DOWN_NAMES if name in linears), None)
    if down_name is None:
        raise unsupported(f"{type(mlp).__name__} layers cannot be divided among ranks")
    down = linears.pop(down_name)
    width = down.in_features
    if width == 0:
        if share.group.rank > 0:
            clear_bias(down, "bias")
        return mlp
    block = block_of(down.weight, share)
    columns = share.width(width, block, turn)
    if not columns:
        return Absent()
    if columns.start > 0:
        clear_bias(down, "bias")
    # The order of an MLP's channels is its own affair, so they take the one that is stored.
    channels = stored_order(down.weight)[columns.start : columns.stop]
    down.weight = _take_columns(down.weight, block, columns)
    down.in_features = len(columns)
    for up in linears.values():
        sections = up.out_features // width  # 2 if the gate is fused with it
        keep_outputs(up, side_by_side([(channels, width)] * sections))
    return mlp


def cut_experts(experts: Any, share: Share, turn: int) -> Any:
    """Return the module that computes the rank's part of the routed experts' output."""
    down: Weight = experts.down_proj
    count, _, width = down.shape
    block = block_of(down, share)
    columns = share.width(width, block, turn)
    if not columns:
        return Absent()
    if columns.start > 0:
        clear_bias(experts, "down_proj_bias")

    def up_rows(expert: int) -> Tensor:
        channels = stored_order(down, expert)[columns.start : columns.stop]
        if not experts.has_gate:
            return channels
        if experts.is_concatenated:
            return side_by_side([(channels, width)] * 2)
        return torch.stack([2 * channels, 2 * channels + 1], 1).flatten()

    up_name = "gate_up_proj" if experts.has_gate else "up_proj"
    up: Weight = getattr(experts, up_name)
    experts.down_proj = _take_columns(down, block, columns)
    if is_reordered(down):
        choice = experts.down_proj.sources[0].name
        setattr(experts, up_name, _take_by_expert(up, up_rows, choice))
    else:
        setattr(experts, up_name, up.take(up_rows(0)))
    if experts.has_bias:
        bias = getattr(experts, f"{up_name}_bias")
        rows = torch.stack([up_rows(expert) for expert in range(count)])
        set_value(experts, f"{up_name}_bias", bias.gather(1, rows.to(bias.device)))
    return experts


def _take_columns(weight: Weight, block: int, columns: range) -> Weight:
    return take_blocks(weight, block, [start // block for start in columns[::block]])


def _take_by_expert(stack: Weight, rows_of: Callable[[int], Tensor], choice: str | None) -> Weight:
    """Return a stack with other rows of each expert. `choice` is a name for those rows.

    An output must have the same format in every expert.
    """

    @lru_cache(maxsize=1)
    def parts_of(expert: int) -> list[Part]:
        return stack.take(rows_of(expert)).parts()

    def source_of(index: int, first: Source) -> Source:
        return Source(
            name=choice and first.name and f"{first.name} for {choice}",
            shape=first.shape,
            format=first.format,
            read=lambda expert, rows: parts_of(expert)[index].source.read(expert, rows),
        )

    parts = parts_of(0)
    sources = tuple(source_of(index, part.source) for index, part in enumerate(parts))
    return Weight(sources, torch.cat([part.outputs for part in parts]).argsort())

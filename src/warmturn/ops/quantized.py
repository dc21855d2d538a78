"""One description of every quantised matrix, whichever kind of file it came from.

Readers of checkpoints translate their formats to this without rounding anything, and back ends
pack it into whatever their kernels read. The value of a weight is

    (level * scale + minimum) * row scale

where the level is what its code stands for, and the scale and the minimum are its group's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

# With two-level scales, as in GGUF's K-quants, this many consecutive inputs share a super scale.
SUPER_GROUP = 256
# The values of the 16 codes of a 4-bit float (E2M1), doubled to make them whole numbers.
DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

# The fields of `Quantized` that have an entry for each row.
_ROW_FIELDS = ("codes", "scales", "offsets", "super_scales", "super_offsets", "row_scales")


@dataclass(frozen=True)
class Format:
    """How a matrix is quantised. Rows of equal formats and widths can share one packed matrix."""

    bits: int  # of a code: 2, 3, 4, 5, 6 or 8
    # Consecutive inputs that share a scale: 16, a multiple of 32, or the length of a whole row.
    group: int
    # float32, float16, bfloat16 or float8_e4m3fn. Or int8, which makes the scales two-level: each
    # is multiplied by a float16 super scale, and each minimum by a float16 super offset.
    scale_dtype: torch.dtype
    # Without offsets, a level is `code - 2 ** (bits - 1)`. With "minimums" it is the code, and the
    # offsets are minimums of `scale_dtype`. With "zero points" it is the code less a uint8 offset.
    offsets: Literal["minimums", "zero points"] | None = None
    # For 4 bits without offsets: the level of each code, from -127 to 127, if they are uneven.
    levels: tuple[int, ...] | None = None
    # For 8 bits without offsets: a code is the bits of its level, which is a float8_e4m3fn.
    float8: bool = False
    has_row_scales: bool = False
    # Whether the columns are stored in another order than that of the inputs.
    reordered: bool = False

    @property
    def is_two_level(self) -> bool:
        return self.scale_dtype == torch.int8

    def level_table(self, device: torch.device) -> Tensor | None:
        """Return `levels` as a float32 tensor, if the format has any."""
        if self.levels is None:
            return None
        return torch.tensor(self.levels, dtype=torch.float32, device=device)

    def nbytes(self, outputs: int, inputs: int) -> int:
        """Return the size of such a matrix, with nothing between its codes."""
        group_bytes = self.scale_dtype.itemsize
        super_bytes = 2 if self.is_two_level else 0
        if self.offsets == "minimums":
            group_bytes *= 2
            super_bytes *= 2
        elif self.offsets == "zero points":
            group_bytes += 1
        row_bytes = -(-inputs * self.bits // 8)
        row_bytes += -(-inputs // self.group) * group_bytes
        row_bytes += -(-inputs // SUPER_GROUP) * super_bytes
        if self.has_row_scales:
            row_bytes += 4
        return outputs * row_bytes


@dataclass(frozen=True, eq=False)
class Quantized:
    """Some rows of a quantised matrix, on their way from a file to a back end.

    Each code takes a whole byte here, so only a few rows should be in this form at a time.
    """

    format: Format
    codes: Tensor  # uint8 [rows, inputs]
    scales: Tensor  # [rows, groups]. The last group may be short.
    offsets: Tensor | None = None  # [rows, groups]
    super_scales: Tensor | None = None  # float16 [rows, inputs / SUPER_GROUP]
    super_offsets: Tensor | None = None
    row_scales: Tensor | None = None  # float32 [rows]
    # If the format is `reordered`: int64 [inputs], the input that each stored column multiplies.
    columns: Tensor | None = None

    def __getitem__(self, rows: Tensor | slice) -> "Quantized":
        return self.map_rows(lambda tensor: tensor[rows])

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        """Return a copy in which `change` has been applied to each tensor that has rows."""
        present = [name for name in _ROW_FIELDS if getattr(self, name) is not None]
        changed: dict[str, Any] = {name: change(getattr(self, name)) for name in present}
        return replace(self, **changed)

    @staticmethod
    def concatenate(pieces: Sequence["Quantized"]) -> "Quantized":
        """Return the rows of all the pieces, which have one format and one order of columns."""
        first = pieces[0]
        joined: dict[str, Any] = {
            name: torch.cat([getattr(piece, name) for piece in pieces])
            for name in _ROW_FIELDS
            if getattr(first, name) is not None
        }
        return replace(first, **joined)

    def floats(self, level_table: Tensor | None = None) -> Tensor:
        """Return the weights as float32 [rows, inputs], with the columns in the inputs' order.

        A caller that keeps the format's `level_table` can pass it, to save making another.
        """
        if level_table is None:
            level_table = self.format.level_table(self.codes.device)
        values = self._levels(level_table)
        values *= self._for_each_weight(self.scales, self.super_scales)
        if self.format.offsets == "minimums":
            assert self.offsets is not None
            values += self._for_each_weight(self.offsets, self.super_offsets)
        if self.row_scales is not None:
            values *= self.row_scales[:, None]
        if self.columns is not None:
            values = torch.empty_like(values).index_copy_(1, self.columns, values)
        return values

    def _levels(self, table: Tensor | None) -> Tensor:
        if self.format.float8:
            return self.codes.view(torch.float8_e4m3fn).float()
        if table is not None:
            return table[self.codes.int()]
        levels = self.codes.float()
        if self.format.offsets is None:
            levels -= 2 ** (self.format.bits - 1)
        elif self.format.offsets == "zero points":
            assert self.offsets is not None
            levels -= self._for_each_weight(self.offsets, None)
        return levels

    def _for_each_weight(self, by_group: Tensor, by_super_group: Tensor | None) -> Tensor:
        group = self.format.group
        values = by_group.float()
        if by_super_group is not None:
            values *= by_super_group.float().repeat_interleave(SUPER_GROUP // group, 1)
        return values.repeat_interleave(group, 1)[:, : self.codes.shape[1]]

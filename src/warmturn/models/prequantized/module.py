"""The tensors of one quantised module, and the checks that every layout makes of them."""

from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from warmturn.errors import ModelError
from warmturn.models.advice import damaged
from warmturn.models.checkpoint.tensors import FileTensor
from warmturn.models.prequantized.scheme import ALL, Encoding, Layout, Scheme

FLOAT_SCALES = (torch.float32, torch.float16, torch.bfloat16)

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Module:
    """A matrix's codes, with its scales and whatever else is needed to read them."""

    name: str  # of the matrix
    # By the last part of their names, such as "qweight" or "weight_scale".
    parts: dict[str, FileTensor]
    scheme: Scheme

    def part(self, *names: str, dtypes: tuple[torch.dtype, ...]) -> FileTensor:
        """Return the one part that has any of these names."""
        found = [self.parts[name] for name in names if name in self.parts]
        if len(found) != 1:
            raise self.error(f"it needs exactly one tensor named {' or '.join(names)}")
        if found[0].dtype not in dtypes:
            raise self.error(f"{found[0].name} must be {' or '.join(map(_type_name, dtypes))}")
        return found[0]

    def allow_only(self, *names: str) -> None:
        for name, tensor in self.parts.items():
            if name not in names:
                raise self.error(f"{tensor.name} has no meaning in its format")

    def check_shape(self, tensor: FileTensor, *shapes: Shape) -> None:
        if tensor.shape not in shapes:
            raise self.error(f"{tensor.name} must have the shape {list(shapes[0])}")

    def encoding(self, layout: Layout, bits: int, shape: Shape, scales: Shape) -> Encoding:
        """Return the declared encoding that a matrix fits, with its block cut to the matrix.

        `shape` is that of the dequantised matrix or stack, and `scales` is that of its scales.
        """
        fitting = _fitting(self.scheme.encodings, layout, bits, shape, scales)
        if not fitting:
            raise self.error(f"it is not what the config declares ({self.scheme})")
        if len({encoding.block for encoding in fitting}) > 1:
            raise self.error(f"it fits several of the sizes that are declared ({self.scheme})")
        # Reading zero points and the order of inputs is right whichever of these it is.
        encoding = replace(
            fitting[0],
            symmetric=all(encoding.symmetric for encoding in fitting),
            reordered=any(encoding.reordered for encoding in fitting),
        )
        has_zero_points = self.parts.keys() & {"weight_zero_point", "qzeros"}
        if not has_zero_points and not any(encoding.symmetric for encoding in fitting):
            raise self.error("it is declared asymmetric, and has no zero points")
        has_order = self.parts.keys() & {"weight_g_idx", "g_idx"}
        if not has_order and all(encoding.reordered for encoding in fitting):
            raise self.error("its inputs are declared to be reordered, and it has no g_idx")
        return encoding

    def source_name(self, encoding: Encoding) -> str:
        """Return a name for the values, which the same tensors give only with the same encoding."""
        return f"{self.name} as {encoding!r}"

    def finite(self, scales: Tensor) -> Tensor:
        """Return the scales, after checking that they are numbers."""
        if scales.dtype == torch.float8_e4m3fn:  # it has no infinity, and one NaN of each sign
            is_finite = (scales.view(torch.uint8) & 0x7F).max() < 0x7F
        else:
            is_finite = scales.abs().max().isfinite()
        if not is_finite:
            raise self.error("some of its scales are infinite or not numbers")
        return scales

    def columns(self, group_of_input: Tensor, group: int) -> Tensor:
        """Return an order of the inputs in which each group is consecutive."""
        groups, columns = group_of_input.long().sort(stable=True)
        if not groups.equal(torch.arange(len(groups)) // group):
            raise self.error(f"its g_idx does not put {group} inputs in each group")
        return columns

    def error(self, fault: str) -> ModelError:
        tensors = self.parts.values()
        listed = ", ".join(f"{t.name} ({_type_name(t.dtype)} {list(t.shape)})" for t in tensors)
        files = ", ".join(sorted({str(tensor.path) for tensor in tensors}))
        return damaged(
            f"cannot read the quantised {self.name} in {files}: {fault}. Its tensors are {listed}"
        )


def count_blocks(length: int, size: int) -> int:
    """Return how many blocks of `size` cover `length`. The last may be short."""
    return -(-length // size)


# A checkpoint has tens of thousands of experts' matrices, and only a few shapes.
@lru_cache(maxsize=256)
def _fitting(
    encodings: frozenset[Encoding], layout: Layout, bits: int, shape: Shape, scales: Shape
) -> tuple[Encoding, ...]:
    *stack, outputs, inputs = shape
    fitting = []
    for encoding in encodings:
        height, width = encoding.block
        height = outputs if height == ALL else min(height, outputs)
        width = inputs if width == ALL else min(width, inputs)
        down = count_blocks(outputs, height)
        across = count_blocks(inputs, width)
        # Tools add or drop dimensions of length one.
        grids: list[Shape] = [(down, across), (down, 1, across, 1)]
        if across == 1:
            grids.append((down,))
        if down == across == 1:
            grids.append(())
        has_grid = any(scales == (*stack, *grid) for grid in grids)
        if has_grid and (encoding.layout, encoding.bits) == (layout, bits):
            reordered = encoding.reordered and across > 1
            fitting.append(replace(encoding, block=(height, width), reordered=reordered))
    return tuple(fitting)


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

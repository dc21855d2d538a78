"""The ways in which a checkpoint says that its matrices are quantised."""

from dataclasses import astuple, dataclass
from typing import Literal

# How the codes are laid out. "INT8" has a code in each byte, and "INT" packs them into int32s.
Layout = Literal["FP8", "INT8", "INT", "NVFP4", "MXFP4", "AWQ", "GPTQ"]
# GPTQ's first format stores each zero point less one. Most tools subtract from each number alone.
# GPTQModel subtracts from a whole packed word, so that a zero point of 0 borrows from the next.
ZeroShift = Literal["none", "each", "word"]

# In a block's size: all the rows, or all the columns. GPTQ's configs write it in the same way.
ALL = -1
PER_TENSOR = (ALL, ALL)
PER_CHANNEL = (1, ALL)


@dataclass(frozen=True)
class Encoding:
    """One way in which a matrix may be stored."""

    layout: Layout
    bits: int
    block: tuple[int, int]  # the outputs and the inputs that share a scale
    symmetric: bool = True
    # Whether the inputs of a group are scattered, and a tensor lists each input's group.
    reordered: bool = False
    zero_shift: ZeroShift = "none"

    def __str__(self) -> str:
        outputs, inputs = self.block
        if self.block == PER_TENSOR:
            scales = "per tensor"
        elif self.block == PER_CHANNEL:
            scales = "per channel"
        elif outputs == 1:
            scales = f"in groups of {inputs}"
        else:
            scales = f"in blocks of {outputs} x {inputs}"
        has_own_width = self.layout in ("INT", "AWQ", "GPTQ")
        name = f"{self.bits}-bit {self.layout}" if has_own_width else self.layout
        return f"{name} {scales}"


@dataclass(frozen=True)
class Scheme:
    """What a checkpoint declares.

    It does not say which module has which encoding. Configs list modules by names that need not be
    those of the tensors, so a module's own tensors decide, and must fit one of these encodings.
    """

    method: str
    encodings: frozenset[Encoding]

    def __str__(self) -> str:
        encodings = " and ".join(sorted(set(map(str, self.encodings))))
        return f"{self.method}: {encodings or 'no quantised weights'}"

    @property
    def identity(self) -> list[str]:
        """What a fingerprint needs besides the weight files, whose bytes can mean several things.

        It is empty for the methods whose tensors alone decide their values.
        """
        if self.method in ("mxfp4", "modelopt"):
            return []
        return sorted(str(astuple(encoding)) for encoding in self.encodings)

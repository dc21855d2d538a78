"""Seeded matrices in every kind of quantised format."""

import torch

from warmturn.ops.quantized import DOUBLED_FP4, SUPER_GROUP, Format, Quantized
from warmturn.ops.weights import Source, Weight

_UNEVEN_LEVELS = (-127, -100, -80, -60, -45, -30, -20, -9, 1, 12, 26, 40, 55, 70, 90, 127)
WHOLE_ROW = 1 << 20

FORMATS = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "int8": Format(8, 32, torch.bfloat16),
    "int4": Format(4, 32, torch.bfloat16),
    "Q5_0": Format(5, 32, torch.float16),
    "Q5_1": Format(5, 32, torch.float16, "minimums"),
    "Q2_K": Format(2, 16, torch.int8, "minimums"),
    "Q3_K": Format(3, 16, torch.int8),
    "Q4_K": Format(4, 32, torch.int8, "minimums"),
    "Q6_K": Format(6, 16, torch.int8),
    "IQ4_XS": Format(4, 32, torch.int8, levels=_UNEVEN_LEVELS),
    "MXFP4": Format(4, 32, torch.bfloat16, levels=DOUBLED_FP4),
    "NVFP4": Format(4, 16, torch.float8_e4m3fn, levels=DOUBLED_FP4, has_row_scales=True),
    "GPTQ": Format(4, 128, torch.float16, "zero points", reordered=True),
    "GPTQ 8": Format(8, WHOLE_ROW, torch.float32, "zero points"),
    "6 bits in odd groups": Format(6, 96, torch.float32, "zero points"),
    "FP8 blocks": Format(8, 128, torch.float32, float8=True),
    "FP8 channels": Format(8, WHOLE_ROW, torch.bfloat16, float8=True),
}


def width_for(form, inputs):
    """Return the least width from `inputs` up that the format can have."""
    if isinstance(form, Format) and form.is_two_level:
        return -(-inputs // SUPER_GROUP) * SUPER_GROUP
    return inputs


def random_matrix(form, outputs, inputs):
    """Return a matrix whose products are of about unit size. Its codes cover their whole range."""
    if not isinstance(form, Format):
        return (torch.randn(inputs, outputs) / inputs**0.5).to(form).T
    codes = torch.randint(2**form.bits, (outputs, inputs), dtype=torch.uint8)
    if form.float8:
        codes[codes & 0x7F == 0x7F] = 0  # not a NaN
    largest = max(form.levels) if form.levels else 2**form.bits
    size = 1 / (largest * inputs**0.5)

    def scales():
        shape = (outputs, -(-inputs // form.group))
        if not form.is_two_level:
            factor = 1 if form.has_row_scales else size
            return (torch.randn(shape) * factor).to(form.scale_dtype), None
        supers = (torch.randn(outputs, inputs // SUPER_GROUP) * size / 64).half()
        return torch.randint(-128, 128, shape, dtype=torch.int8), supers

    by_group, super_scales = scales()
    offsets = super_offsets = None
    if form.offsets == "minimums":
        offsets, super_offsets = scales()
    elif form.offsets == "zero points":
        offsets = torch.randint(2**form.bits, by_group.shape, dtype=torch.uint8)
    row_scales = torch.randn(outputs) * size if form.has_row_scales else None
    columns = torch.randperm(inputs) if form.reordered else None
    return Quantized(
        form, codes, by_group, offsets, super_scales, super_offsets, row_scales, columns
    )


def random_weight(form, *shape):
    """Return a `Weight` of [outputs, inputs] or [experts, outputs, inputs]."""
    count = shape[0] if len(shape) == 3 else 1
    matrices = [random_matrix(form, *shape[-2:]) for _ in range(count)]
    return Weight.of(Source(None, shape, form, lambda expert, rows: matrices[expert][rows]))

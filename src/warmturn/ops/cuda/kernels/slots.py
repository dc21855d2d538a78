"""Copies whole slots of recurrent state."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["first_target"])
def copy_wanted_slots(
    slots,
    sources,
    wanted,
    first_target,
    WORDS: tl.constexpr,
    WORD_BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    """Copy BLOCKS blocks of slot `sources[i]` to slot `first_target + i`, if `wanted[i]`."""
    index = tl.program_id(1).to(tl.int64)
    if tl.load(wanted + index):
        source = slots + tl.load(sources + index) * WORDS
        target = slots + (first_target + index) * WORDS
        for block in range(BLOCKS):
            words = (tl.program_id(0) * BLOCKS + block) * WORD_BLOCK + tl.arange(0, WORD_BLOCK)
            is_inside = words < WORDS
            tl.store(target + words, tl.load(source + words, mask=is_inside), mask=is_inside)

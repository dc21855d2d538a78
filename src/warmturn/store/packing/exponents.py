"""A codec in plain torch operations, which runs on the device that holds the state.

The numbers in one channel of KV have similar exponents. So each channel gets a base exponent, and
each number keeps only 3 or 4 bits for how far above the base its own is. The few that lie outside
that window escape: their exponents are listed apart. Signs and mantissas stay as they are.

It packs bfloat16 and float32, whose top 16 bits are alike. Other types have too few exponent bits
to gain from it. These bytes never outlive the process, so they have no version or checksum, and
what describes them is a list of `Block`s in host memory, which can be read without the device.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from warmturn.core.layout import ceil_div
from warmturn.store.packing.runs import Run

_TYPES = (torch.bfloat16, torch.float32)
# Each operation works on this much, which spreads the cost of launching it. The temporaries of a
# block are about twice its size.
_BLOCK_BYTES = 64 << 20
# By the bits in a code: the fields that it is cut into, each of which divides a byte.
_FIELDS = {3: (2, 1), 4: (4,)}
# By the bits in a code: how far the base lies below the channel's mean exponent.
_BELOW_MEAN = {3: 4.0, 4: 10.0}
_SAMPLE_LINES = 64
# An escape's position is stored as one byte: its distance from the escape before it. So that this
# fits, one number in every so many escapes whether it needs to or not.
_MAX_GAP = 255
_ESCAPE_BITS = 16
_BLOCK_ALIGN = 16  # so that a GPU can read many bytes at once
_SIGN_AND_MANTISSA = 0x807F - 2**16  # of a bfloat16, as an int16


class Block(NamedTuple):
    """Runs of one type and shape, which are packed together."""

    runs: Sequence[Run]
    bits: int  # in each exponent's code, or 0 if the block is raw
    sizes: Sequence[int]  # of the block's arrays, which lie one after another


# Given a block's arrays, fills a tensor with its raw bytes.
BlockUnpacker = Callable[[Sequence[Tensor], Block, Tensor], None]


def pack(raw: Tensor, runs: Sequence[Run]) -> tuple[Tensor, list[Block]] | None:
    """Return the packed bytes and their blocks, or None unless they are fewer than the raw ones."""
    groups = list(_group(runs))
    if not any(group[0].dtype in _TYPES for group in groups):
        return None
    packed = torch.empty_like(raw)
    blocks = []
    size = 0
    for group in groups:
        block, arrays = _pack_block(_gather(raw, group), group)
        torch.cat(arrays, out=packed[size : size + sum(block.sizes)])
        size += sum(block.sizes)
        blocks.append(block)
    return (packed[:size], blocks) if size < len(raw) else None


def unpack(packed: Tensor, blocks: Sequence[Block], into: Tensor, unpacker: BlockUnpacker) -> None:
    """Fill `into` with the raw bytes. This never waits for the device."""
    start = 0
    for block in blocks:
        stored = packed[start : start + sum(block.sizes)]
        start += len(stored)
        in_place = _view(into, block.runs)
        raw = in_place
        if raw is None:
            raw = into.new_empty(len(block.runs) * block.runs[0].nbytes)
        if block.bits:
            unpacker(stored.split(list(block.sizes)), block, raw)
        else:
            raw.copy_(stored)
        if in_place is None:
            for run, piece in zip(block.runs, raw.view(len(block.runs), -1), strict=True):
                into[run.offset : run.offset + run.nbytes].copy_(piece)


def _group(runs: Sequence[Run]) -> Iterator[list[Run]]:
    """Yield the runs of each block. Like runs go together, even if others lie between them."""
    alike: dict[tuple[torch.dtype, int, int], list[Run]] = {}
    for run in runs:
        if run.nbytes:
            alike.setdefault((run.dtype, run.lines, run.channels), []).append(run)
    for group in alike.values():
        count = max(1, _BLOCK_BYTES // group[0].nbytes)
        for first in range(0, len(group), count):
            yield group[first : first + count]


def _view(raw: Tensor, runs: Sequence[Run]) -> Tensor | None:
    """Return the runs' bytes as a view of `raw`, if they are adjacent and aligned."""
    start = runs[0].offset
    end = runs[-1].offset + runs[-1].nbytes
    aligned = (raw.storage_offset() + start) % runs[0].dtype.itemsize == 0
    return raw[start:end] if aligned and end - start == len(runs) * runs[0].nbytes else None


def _gather(raw: Tensor, runs: Sequence[Run]) -> Tensor:
    view = _view(raw, runs)
    if view is not None:
        return view
    return torch.cat([raw[run.offset : run.offset + run.nbytes] for run in runs])


def _pack_block(raw: Tensor, runs: Sequence[Run]) -> tuple[Block, list[Tensor]]:
    """Return a block and its arrays of bytes, which are never more than the raw bytes."""
    unpacked = Block(runs, 0, [len(raw)]), [raw]
    run = runs[0]
    if run.dtype not in _TYPES:
        return unpacked
    number_bytes = raw.view(-1, run.dtype.itemsize)
    top_halves = raw.view(torch.int16).view(len(number_bytes), -1)[:, -1]
    exponents = (top_halves >> 7).to(torch.uint8)
    by_channel = exponents.view(len(runs), run.lines, run.channels)
    bits, bases = _choose_window(by_channel)
    codes = (by_channel - bases).view(-1)  # one below the base wraps round, and so escapes too
    escaped = codes >= 2**bits
    escaped[::_MAX_GAP] = True
    positions = escaped.nonzero().view(-1)
    arrays = [
        (number_bytes[:, -1] & 0x80) | (number_bytes[:, -2] & 0x7F),
        number_bytes[:, :-2].reshape(-1),
        *_pack_fields(codes, bits),
        bases.view(-1),
        positions.diff(prepend=positions[:1]).to(torch.uint8),
        exponents[positions],
    ]
    arrays.append(raw.new_zeros(-sum(map(len, arrays)) % _BLOCK_ALIGN))
    block = Block(runs, bits, [len(array) for array in arrays])
    return (block, arrays) if sum(block.sizes) < len(raw) else unpacked


def _choose_window(exponents: Tensor) -> tuple[int, Tensor]:
    """Return the bits in a code and each channel's base, judged from a sample of the lines."""
    sample = exponents[:, :: ceil_div(exponents.shape[1], _SAMPLE_LINES)]
    means = sample.mean(1, keepdim=True, dtype=torch.float32)
    bases = {}
    costs = {}
    for bits, below in _BELOW_MEAN.items():
        bases[bits] = (means - below).clamp_(min=0).to(torch.uint8)
        escaped = sample - bases[bits] >= 2**bits
        costs[bits] = bits + _ESCAPE_BITS * int(escaped.count_nonzero()) / escaped.numel()
    bits = min(costs, key=costs.__getitem__)
    return bits, bases[bits]


def _pack_fields(codes: Tensor, bits: int) -> Iterator[Tensor]:
    """Yield an array for each field of the codes, from the highest.

    A byte's fields come from codes that lie far apart, so that every operation is on whole rows.
    """
    if len(codes) % 8:
        codes = torch.nn.functional.pad(codes, (0, -len(codes) % 8))
    for width in _FIELDS[bits]:
        bits -= width
        fields = ((codes >> bits) & (2**width - 1)).view(8 // width, -1)
        fields <<= _shifts(width, codes.device)
        yield fields.sum(0, dtype=torch.uint8)


def _unpack_fields(arrays: Sequence[Tensor], bits: int) -> Tensor:
    codes = None
    for array, width in zip(arrays, _FIELDS[bits], strict=True):
        fields = (array >> _shifts(width, array.device)).bitwise_and_(2**width - 1).view(-1)
        codes = fields if codes is None else fields.add_(codes, alpha=2**width)
    assert codes is not None
    return codes


def _shifts(width: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.uint8, device=device)[:, None]


def unpack_block(arrays: Sequence[Tensor], block: Block, into: Tensor) -> None:
    """A `BlockUnpacker` for any device. `kernels` has a faster one for CUDA."""
    signs_and_mantissas, low_bytes, *fields, bases, gaps, escaped_exponents, _ = arrays
    run = block.runs[0]
    count = len(signs_and_mantissas)
    exponents = _unpack_fields(fields, block.bits)[:count]
    exponents.view(-1, run.lines, run.channels).add_(bases.view(-1, 1, run.channels))
    exponents[gaps.cumsum(0, dtype=torch.int64)] = escaped_exponents
    top_halves = into.view(torch.int16).view(count, -1)[:, -1]
    # Widening an int8 copies its top bit, which puts the sign in its place.
    mask = into.new_full((1,), _SIGN_AND_MANTISSA, dtype=torch.int16)
    torch.bitwise_and(signs_and_mantissas.view(torch.int8), mask, out=top_halves)
    top_halves.add_(exponents, alpha=2**7)
    if len(low_bytes):
        into.view(count, -1)[:, :-2].copy_(low_bytes.view(count, -1))

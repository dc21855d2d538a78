"""Turns packed codes into one byte each."""

import torch
from torch import Tensor
from torch.nn.functional import pad

# AWQ interleaves a word's eight outputs. This is the place in the word of each.
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """Return the first `count` codes of each row, which is a stream of bits, the lowest first."""
    data = packed.contiguous().flatten().view(torch.uint8).view(len(packed), -1)
    if bits == 4:
        # Widen each byte, and shift a copy so that its high code lands in the new byte.
        wide = data.to(torch.int16)
        wide |= wide << 4
        wide &= 0x0F0F
        data = wide.view(torch.uint8)
    elif bits != 8:
        data = _unpack_any_width(data, bits)
    return data[:, :count]


def _unpack_any_width(data: Tensor, bits: int) -> Tensor:
    # Every `bits` bytes hold eight whole codes, so make an int64 of each such run.
    runs = pad(data, (0, -data.shape[1] % bits)).unflatten(1, (-1, bits))
    words = pad(runs, (0, 8 - bits)).view(torch.int64)[..., 0]
    spread = torch.zeros_like(words)
    for place in range(8):
        code = words & ((1 << bits) - 1 << place * bits)
        spread |= code << place * (8 - bits)
    return spread.view(torch.uint8)


def unpack_awq(words: Tensor) -> Tensor:
    """Return uint8 [outputs, columns] from int32 [outputs / 8, columns]."""
    codes = torch.empty(len(words), 8, words.shape[1], dtype=torch.uint8)
    for output, place in enumerate(_AWQ_PLACES):
        codes[:, output] = words >> 4 * place  # keeps the low byte
    codes &= 0x0F
    return codes.flatten(0, 1)

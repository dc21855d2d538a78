"""Converts an EAGLE-3 head to the structure of eagle.c, and runs it."""

import ctypes
from collections.abc import Iterator, Sequence
from ctypes import POINTER, c_double, c_float, c_int64, c_void_p
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from warmturn.core.spec import Part
from warmturn.ops.batch import Batch
from warmturn.ops.blocks import Decoder
from warmturn.ops.elementwise import Norm
from warmturn.ops.memory import Memory
from warmturn.ops.native import calls
from warmturn.ops.native.blocks import FusedBlocks
from warmturn.ops.native.calls import address, as_pool, kernel_step
from warmturn.ops.native.linear import PackedMatrix

_NO_MEMORY = 1


@dataclass(frozen=True)
class EagleHead:
    """The parts of `Eagle3` in models/drafters/eagle.py, which describes them."""

    follow: Decoder
    guess: Decoder  # without a tap, the next draft takes its normed output
    mix: PackedMatrix
    mix_norm: Norm | None
    embedding: PackedMatrix
    head: PackedMatrix
    target_ids: Sequence[int]
    hidden_parts: Sequence[Part]  # all but the last are equally wide
    window: int


class _Eagle(ctypes.Structure):
    """`Eagle` in eagle.c. The fields must be in the same order."""

    _fields_ = (
        ("follow", c_void_p),
        ("guess", c_void_p),
        ("mix", c_void_p),
        ("embedding", c_void_p),
        ("head", c_void_p),
        ("mix_norm", c_void_p),
        ("target_ids", c_void_p),
        ("mix_norm_width", c_int64),
        ("piece_width", c_int64),
        ("window", c_int64),
        ("norms_output", c_int64),
        ("epsilon", c_double),
    )


class FusedEagle:
    """Runs a head with no tensor operations, which would cost a small model most of its gain.

    It owns the C structure, and keeps alive the `EagleHead` whose tensors that points to.
    """

    def __init__(self, library: ctypes.CDLL, head: EagleHead) -> None:
        self._library = library
        self._head = head
        self._follow = FusedBlocks(library, head.follow)
        self._guess = FusedBlocks(library, head.guess)
        self._target_ids = torch.tensor(head.target_ids)
        self._struct = _Eagle(
            follow=self._follow.address,
            guess=self._guess.address,
            mix=head.mix.address,
            embedding=head.embedding.address,
            head=head.head.address,
            target_ids=address(self._target_ids),
            piece_width=head.hidden_parts[0].shape[-1],
            window=head.window,
            norms_output=not head.guess.taps,
        )
        if head.mix_norm is not None:
            weight, self._struct.epsilon = head.mix_norm
            assert weight is not None
            self._struct.mix_norm = address(weight)
            self._struct.mix_norm_width = weight.shape[-1]
        self._pieces: WeakKeyDictionary[Memory, ctypes.Array[calls.Pool]] = WeakKeyDictionary()
        first = (POINTER(_Eagle), c_void_p, c_void_p, POINTER(calls.KernelStep))
        library.wt_eagle_follow.argtypes = (*first, *[c_void_p] * 3)
        library.wt_eagle_guess.argtypes = (*first, c_int64, c_int64, *[c_void_p] * 5)

    def follow(self, batch: Batch, tapped: Tensor) -> None:
        """Store the head's state for the batch's tokens. This may overwrite `tapped`."""
        tapped = tapped.float().contiguous()
        step = kernel_step(batch)
        status = self._library.wt_eagle_follow(
            self._struct,
            self._follow.pools_in(batch.memory),
            self._pieces_in(batch.memory),
            step,
            address(batch.tokens),
            address(tapped),
            self._follow.workspace_for(step.rows),
        )
        _check(status)

    def guesses(
        self, batch: Batch, rounds: Sequence[int]
    ) -> Iterator[tuple[list[int], list[float], Tensor]]:
        """Yield the tokens, confidences and logits of each round. See `TrainedDrafter.guesses`."""
        spans = batch.spans
        tokens = (c_int64 * len(spans))(*(int(span.tokens[0]) for span in spans))
        confidences = (c_float * len(spans))()
        carried = torch.empty(len(spans), self._head.mix.outputs, dtype=torch.float32)
        for made, count in enumerate(rounds):
            logits = torch.empty(count, self._head.head.outputs, dtype=torch.float32)
            status = self._library.wt_eagle_guess(
                self._struct,
                self._guess.pools_in(batch.memory),
                self._pieces_in(batch.memory),
                kernel_step(batch),
                count,
                made,
                tokens,
                address(carried),
                address(logits),
                confidences,
                self._guess.workspace_for(count),
            )
            _check(status)
            yield tokens[:count], confidences[:count], logits

    def _pieces_in(self, memory: Memory) -> "ctypes.Array[calls.Pool]":
        if memory not in self._pieces:
            keys = [(part.layer, part.name) for part in self._head.hidden_parts]
            pools = [as_pool(memory.tensors[key], memory.columns[key]) for key in keys]
            self._pieces[memory] = (calls.Pool * len(pools))(*pools)
        return self._pieces[memory]


def _check(status: int) -> None:
    if status and status != _NO_MEMORY:
        raise IndexError("a token is outside the drafter's embedding")
    calls.check(status)

"""Copies those slots of a batch that only the device knows to be wanted."""

from collections.abc import Callable

import torch
from torch import Tensor

from warmturn.core.layout import ceil_div
from warmturn.ops.cuda.choice import Candidate, Chooser

# Takes the slots as int32 [slots, words], the int64 `sources`, a bool `wanted` for each of those,
# and `first_target`, which lies after every source. Where `wanted[i]`, it copies slot `sources[i]`
# to slot `first_target + i`. It may copy the others too.
CopySlots = Callable[[Tensor, Tensor, Tensor, int], None]

_WORD_BLOCK = 2048
_BLOCKS = 16  # for each program, so that few are started for a slot that is not wanted


def copy_all(slots: Tensor, sources: Tensor, wanted: Tensor, first_target: int) -> None:
    """The torch form, which cannot skip a slot without asking the host."""
    targets = slots[first_target : first_target + len(sources)]
    torch.index_select(slots[:first_target], 0, sources, out=targets)


def choose_copy(chooser: Chooser, words: int, device: torch.device) -> CopySlots:
    """Return the best copy for slots of so many words."""

    def trial(copy: CopySlots) -> list[Tensor]:
        slots = torch.zeros(3, words, dtype=torch.int32, device=device)
        slots[1] = torch.arange(words, dtype=torch.int32, device=device) % 251
        sources = torch.ones(1, dtype=torch.int64, device=device)
        copy(slots, sources, sources.bool(), 2)
        return [slots[2]]

    candidates = [Candidate("Triton", _load_triton)]
    return chooser.choose("slot backup", words, candidates, copy_all, trial, torch.float32)


def _load_triton() -> CopySlots:
    from warmturn.ops.cuda.kernels.slots import copy_wanted_slots
    from warmturn.ops.cuda.launch import launch

    def copy(slots: Tensor, sources: Tensor, wanted: Tensor, first_target: int) -> None:
        words = slots.shape[1]
        grid = (ceil_div(words, _WORD_BLOCK * _BLOCKS), len(sources))
        arguments = (slots, sources, wanted, first_target)
        launch(
            copy_wanted_slots, grid, arguments, WORDS=words, WORD_BLOCK=_WORD_BLOCK, BLOCKS=_BLOCKS
        )

    return copy

"""The kernel that backs up the slots which the device finds to be wanted."""

import pytest
import torch

from warmturn.ops.cuda.choice import Chooser
from warmturn.ops.cuda.slots import choose_copy, copy_all

pytest.importorskip("triton")


def check(words, device):
    chooser = Chooser()
    copy = choose_copy(chooser, words, device)
    assert chooser.chosen == {"slot backup": {"Triton"}}
    before = torch.randint(-(2**31), 2**31, (7, words), dtype=torch.int32, device=device)
    sources = torch.tensor([2, 0, 1], device=device)
    wanted = torch.tensor([True, False, True], device=device)
    for kernel, expected in ((copy, [0, 1, 2, 2, 4, 1, 6]), (copy_all, [0, 1, 2, 2, 0, 1, 6])):
        slots = before.clone()
        kernel(slots, sources, wanted, 3)
        assert slots.equal(before[expected])


@pytest.mark.slow
def test_in_the_interpreter(interpreter):
    check(33_000, torch.device("cpu"))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_at_a_published_size():
    check(13_123_584, torch.device("cuda"))

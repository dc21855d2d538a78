"""What a batch sends to the device."""

import numpy as np
import other_device
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from warmturn.core.step import Capture, Span
from warmturn.ops.batch import Batch
from warmturn.ops.memory import Memory
from warmturn.ops.uploads import upload

CPU = torch.device("cpu")
MEMORY = Memory(4, {}, {})


def span(start, tokens, logits, captures=()):
    table = np.arange(start, start + 6).reshape(3, 2)
    return Span(start, np.array(tokens, np.int32), logits, 5, table[:, :1], table, 2, captures)


SPANS = [span(9, [7], 1), span(0, [4, 5, 6], 0, (Capture(2, 8),)), span(3, [1, 2, 3], 2)]


@pytest.mark.parametrize("device", [CPU, other_device.DEVICE])
def test_the_inputs_describe_the_spans(device, monkeypatch):
    with other_device.in_use(monkeypatch):
        batch = Batch(SPANS, MEMORY, device)
        assert batch.tokens.tolist() == [7, 4, 5, 6, 1, 2, 3]
        assert batch.positions.tolist() == [9, 0, 1, 2, 3, 4, 5]
        assert batch.logit_rows.tolist() == [0, 5, 6]
        assert batch.metadata.spans.tolist()[2] == [4, 3, 3, 5, 0, 2, 6, 6, 3, 4]
        assert batch.metadata.stops.tolist() == [[1, 5], [2, 8], [3, 5], [3, 5]]
        assert batch.metadata.full.tolist() == [[p] for p in (9, 11, 13, 0, 2, 4, 3, 5, 7)]
        assert batch.metadata.window.tolist()[3] == [0, 1]
        assert batch.metadata.longest == 3


def test_a_step_is_one_transfer_that_does_not_block_and_is_aligned():
    copies = []

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default):
                copies.append(kwargs.get("non_blocking"))
            return operator(*args, **(kwargs or {}))

    batch = Batch(SPANS, MEMORY, torch.device("meta"))
    with Copies():
        tensors = [batch.tokens, batch.positions, batch.logit_rows, *batch.metadata[:4]]
    assert copies == [True]
    assert all(tensor.storage_offset() * tensor.itemsize % 16 == 0 for tensor in tensors)


def test_negative_tokens_come_from_the_device():
    spans = [span(9, [-3], 1), span(0, [0, 2], 1), span(4, [-1], 1)]
    batch = Batch(spans, MEMORY, CPU, fed=torch.tensor([70, 71, 72]))
    assert batch.tokens.tolist() == [72, 0, 2, 70]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_uploads_behind_a_busy_device_keep_their_values():
    device = torch.device("cuda")
    torch.cuda._sleep(200_000_000)
    sent = [upload([np.full(1000, value)], device)[0] for value in range(50)]
    assert [tensor.unique().item() for tensor in sent] == list(range(50))

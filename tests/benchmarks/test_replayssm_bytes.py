"""The count of a scan's bytes, on a tiny layer."""

import pytest
import torch

pytest.importorskip("triton")
from benchmarks.replayssm import Layer, count


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="it counts in the interpreter")
def test_a_buffer_saves_most_of_the_writes(interpreter):
    layer, state_bytes = Layer(heads=3, key_heads=3, key_dim=32, value_dim=32), 3 * 32 * 32 * 4
    assert count(layer, buffered=False) == (state_bytes,) * 3
    buffered = count(layer, buffered=True)
    entry_bytes, count_bytes = 3 * (32 + 32 + 1) * 4, 3 * 2 * 4
    assert buffered.written == (state_bytes + 15 * entry_bytes) / 16 + count_bytes
    assert state_bytes + 7 * entry_bytes < buffered.read < state_bytes + 8 * entry_bytes

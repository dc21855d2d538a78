"""Scans with the buffers of `use_replayssm`, in torch and in C."""

import pytest
import torch
from scans import RULES, Scanned, assert_all_close, mixed_history, span

from warmturn.core.scan_buffers import PERIOD
from warmturn.ops.backend import Backend
from warmturn.ops.native.backend import NativeBackend


@pytest.mark.parametrize("rule", RULES)
def test_a_buffer_changes_no_output_and_no_flushed_state(backend, rule):
    # These rows and columns are some whole tiles of the C kernel, and a few more.
    plain, buffered = (
        mixed_history(Scanned(backend, rule, (4, 7, 86), 2, [5, 2], buffered), decodes=21)
        for buffered in (False, True)
    )
    assert_all_close(buffered, plain, 0 if isinstance(backend, NativeBackend) else 2e-5)


def test_large_states_which_torch_takes_one_by_one():
    plain, buffered = (
        mixed_history(Scanned(Backend(), "delta", (2, 128, 128), 1, [5, 2], buffered), decodes=4)
        for buffered in (False, True)
    )
    assert_all_close(buffered, plain)


@pytest.mark.parametrize("rule", RULES)
def test_a_decode_writes_the_state_once_in_a_period(backend, rule):
    scanned = Scanned(backend, rule, (2, 6, 18), 1, [3], buffered=True)
    written_at = []
    for position in range(9, 9 + 2 * PERIOD):
        before = scanned.states[3].clone()
        scanned.step(span(position, 1, 3))
        if not torch.equal(scanned.states[3], before):
            written_at.append(position + 1)
    assert written_at == [PERIOD, 2 * PERIOD]

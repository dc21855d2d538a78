"""The C kernels that mix tokens give the same bits however a sequence is cut, batched or paged."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from warmturn.core.step import Capture, Span
from warmturn.ops.batch import Batch
from warmturn.ops.memory import Memory
from warmturn.ops.native.backend import NativeBackend
from warmturn.ops.reference.recurrent import Gates

CPU = torch.device("cpu")
NO_PAGES = np.zeros((0, 1), np.int64)


@pytest.fixture(autouse=True)
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def random_cuts(rng, length):
    """Return (start, end) for decodes, drafts and prefill chunks that cover a sequence."""
    cuts = [0]
    while cuts[-1] < length:
        cuts.append(min(length, cuts[-1] + int(rng.choice([1, 1, 2, 3, 5, 9, 40, 150]))))
    return list(pairwise(cuts))


def attend(backend, rng, inputs, steps, dtype, window, sinks):
    """Return each sequence's outputs. A step lists the (sequence, start, end) of its spans."""
    q, k, v = inputs
    sequences, length = q.shape[:2]
    page = int(rng.choice([1, 5, 32]))
    tables = rng.permutation(sequences * -(-length // page)).reshape(sequences, -1, 1)
    names = ["latent"] if v is None else ["k", "v"]
    shape = (tables.size * page, *k.shape[2:])
    pools = {(0, name): torch.full(shape, torch.nan, dtype=dtype) for name in names}
    memory, outputs = Memory(page, pools, dict.fromkeys(pools, 0)), torch.empty_like(q)
    for step in steps:
        spans = []
        for sequence, start, end in step:
            table = tables[sequence]
            oldest = int(rng.integers(max(0, start - window + 1) + 1)) if window else 0
            tokens = np.zeros(end - start, np.int32)
            spans.append(Span(start, tokens, 0, 0, table, table[oldest // page :], oldest))
        batch = Batch(spans, memory, CPU)
        owners = [sequence for sequence, start, end in step for _ in range(start, end)]
        rows = (torch.tensor(owners), batch.positions)
        if v is None:
            outputs[rows] = backend.latent_attention(batch, 0, q[rows], k[rows], scale=0.3)
        else:
            outputs[rows] = backend.attention(
                batch, 0, q[rows], k[rows], v[rows], scale=0.3, window=window, sinks=sinks
            )
    return outputs


def assert_attention_is_invariant(compiled, seed, dtype, group, kv_heads, dim, window):
    """No KV heads stands for latent attention."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    backend, length = NativeBackend(dtype, compiled), 600
    q = torch.randn(2, length, group * (kv_heads or 1), dim)
    k, v = torch.randn(2, 2, length, kv_heads or 1, dim)
    inputs = (q, k, v if kv_heads else None)
    layer = (dtype, window if kv_heads else 0, torch.randn(q.shape[2]) if seed % 2 else None)

    torch.set_num_threads(1)
    whole = attend(backend, rng, inputs, [[(0, 0, length)], [(1, 0, length)]], *layer)
    torch.set_num_threads(int(rng.choice([1, 2, 3])))
    queues = [[(sequence, *cut) for cut in random_cuts(rng, length)] for sequence in range(2)]
    steps = []
    while any(queues):
        steps.append([queue.pop(0) for queue in queues if queue and rng.random() < 0.8])
    assert torch.equal(attend(backend, rng, inputs, filter(None, steps), *layer), whole)


@pytest.mark.parametrize(
    ("seed", "dtype", "group", "kv_heads", "dim", "window"),
    [
        (0, torch.bfloat16, 4, 2, 32, 0),
        pytest.param(1, torch.bfloat16, 1, 3, 37, 300, marks=pytest.mark.slow),
        pytest.param(2, torch.float16, 3, 0, 20, 0, marks=pytest.mark.slow),
        (3, torch.float32, 2, 2, 9, 7),
    ],
)
def test_attention_is_invariant(compiled, seed, dtype, group, kv_heads, dim, window):
    assert_attention_is_invariant(compiled, seed, dtype, group, kv_heads, dim, window)


@pytest.mark.slow
def test_attention_is_invariant_at_every_group_size(compiled):
    for group in [*range(1, 17), 50]:
        rng = np.random.default_rng(group)
        dtype = (torch.float32, torch.bfloat16, torch.float16, torch.bfloat16)[rng.integers(4)]
        layer = (rng.choice(3), rng.choice([7, 24, 33, 64]), rng.choice([0, 0, 1, 70, 290]))
        assert_attention_is_invariant(compiled, group, dtype, group, *map(int, layer))


def assert_recurrence_is_invariant(rng, length, initial, run):
    """`run(batch, states, rows)` returns the outputs of some rows of one sequence's inputs."""

    def span(start, end, slot, captures=()):
        return Span(
            start, np.zeros(end - start, np.int32), 0, slot, NO_PAGES, NO_PAGES, 0, captures
        )

    def batch(*spans):
        return Batch(spans, Memory(4, {}, {}), CPU)

    torch.set_num_threads(1)
    state, outputs, after = initial[None].clone(), [], {}
    for row in range(length):
        outputs.append(run(batch(span(row, row + 1, 0)), state, [row]))
        after[row + 1] = state[0].clone()

    torch.set_num_threads(2)
    states = torch.stack([initial] * 3)
    for start, end in random_cuts(rng, length):
        position = int(rng.integers(start, end))
        captures = (Capture(position, 2),) if position > start else ()
        spans = span(0, 3, 1), span(start, end, 0, captures)
        out = run(batch(*spans), states, [0, 1, 2, *range(start, end)])
        assert torch.equal(out[3:], torch.cat(outputs[start:end]))
        assert torch.equal(states[0], after[end])
        assert not captures or torch.equal(states[2], after[position])


@pytest.mark.parametrize(("width", "channels"), [(4, 1100), (3, 5)])
def test_conv_is_invariant(compiled, width, channels):
    torch.manual_seed(0)
    backend = NativeBackend(torch.float32, compiled)
    x, taps, bias = torch.randn(60, channels), torch.randn(width, channels), torch.randn(channels)

    def run(batch, states, rows):
        return backend.conv(batch, states, x[rows], taps, bias)

    initial = torch.randn(width - 1, channels)
    assert_recurrence_is_invariant(np.random.default_rng(width), len(x), initial, run)


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("by_channel", [False, True])
@pytest.mark.parametrize(("key_dim", "value_dim"), [(31, 128), (6, 21)])
def test_scan_is_invariant(compiled, delta, by_channel, key_dim, value_dim):
    torch.manual_seed(0)
    backend, length = NativeBackend(torch.float32, compiled), 90
    q, k = torch.nn.functional.normalize(torch.randn(2, length, 2, key_dim), dim=-1)
    v, beta = torch.randn(length, 4, value_dim), torch.rand(length, 4)
    log_decay = -0.2 * torch.rand((length, 4, key_dim) if by_channel else (length, 4))
    log_decay[torch.rand(log_decay.shape) < 0.03] = -87  # the products are then denormal

    def run(batch, states, rows):
        gates = Gates(log_decay[rows], beta[rows] if delta else None)
        return backend.scan(batch, states, q[rows], k[rows], v[rows], gates)

    initial = torch.randn(4, key_dim, value_dim)
    assert_recurrence_is_invariant(np.random.default_rng(key_dim), length, initial, run)

import numpy as np
import pytest
import torch
from parameters import slow

from warmturn.core.step import Span
from warmturn.ops.batch import Batch
from warmturn.ops.memory import Memory
from warmturn.ops.native.backend import NativeBackend
from warmturn.ops.reference import paging

CPU = torch.device("cpu")
PAGE, PAGES, KV_HEADS, DIM = 4, 256, 2, 8


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    for name, size in {"QUERY_TILE": 12, "SHORTEST_RUN": 10, "KEY_TILE": 14}.items():
        monkeypatch.setattr(paging, name, size)


def reference(q, k, v, start, window, oldest, sinks):
    k, v = (x.repeat_interleave(q.shape[1] // KV_HEADS, 1) for x in (k, v))
    rows = []
    for position, query in enumerate(q, start):
        seen = slice(max(oldest, position - window + 1) if window else 0, position + 1)
        scores = torch.cat([(k[seen] * query).sum(-1) * 0.4, sinks[None]])
        rows.append((scores.softmax(0)[:-1, :, None] * v[seen]).sum(0))
    return torch.stack(rows)


def runs_of_pages(rng):
    runs = np.split(np.arange(PAGES), np.sort(rng.choice(PAGES, 60)))
    return np.concatenate([runs[i] for i in rng.permutation(len(runs))])


def empty_memory():
    pools = {(0, name): torch.full((PAGES * PAGE, KV_HEADS, DIM), torch.nan) for name in "kv"}
    return Memory(PAGE, pools, {(0, "k"): 1, (0, "v"): 0})


@pytest.mark.parametrize("window", [0, 1, 5, 40])
@pytest.mark.parametrize("seed", [0, 1, 2, *slow(*range(3, 8))])
def test_matches_the_reference_and_touches_only_its_own_rows(backend, window, seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    heads = KV_HEADS * int(rng.choice([1, 3]))
    sinks = torch.randn(heads) if seed % 2 else torch.full((heads,), -torch.inf)
    memory, final = empty_memory(), empty_memory()
    free = np.stack([runs_of_pages(rng), runs_of_pages(rng)], 1)
    spans, inputs, expected = [], [], []
    for _ in range(5):
        start, count = int(rng.choice([0, *rng.integers(1, 90, 3)])), int(rng.choice([1, 2, 37]))
        end = start + count
        oldest = int(rng.integers(0, start + 1))
        kept = int(rng.choice([0, rng.integers(0, end + 3)]))
        table, free = np.split(free, [-(-end // PAGE)])
        q, k, v = (torch.randn(n, h, DIM) for n, h in [(count, heads), *[(end, KV_HEADS)] * 2])
        expected.append(reference(q, k, v, start, window, oldest, sinks))
        stored = start if window else min(max(start, kept), end)
        for name, x in (("k", k), ("v", v)):
            pages = table[:, memory.columns[0, name]]
            rows = (pages[:, None] * PAGE + np.arange(PAGE)).flatten()
            first = oldest if window else 0
            memory.tensors[0, name][rows[first:stored]] = x[first:stored]
            final.tensors[0, name][rows[first:end]] = x[first:end]
            x[:stored] = torch.nan  # what is kept must come from the pool
        inputs.append((q, k[start:], v[start:]))
        tokens = np.zeros(count, np.int32)
        full, sliding = (table[:0], table[oldest // PAGE :]) if window else (table, table[:0])
        spans.append(Span(start, tokens, 0, 0, full, sliding, oldest, full_kept=kept))

    out = backend.attention(
        Batch(spans, memory, CPU),
        0,
        *map(torch.cat, zip(*inputs, strict=True)),
        scale=0.4,
        window=window,
        sinks=sinks if seed % 2 else None,
    )
    torch.testing.assert_close(out, torch.cat(expected), atol=1e-5, rtol=0)
    torch.testing.assert_close(memory.tensors, final.tensors, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("group", "dim", "window"), [(4, 64, 0), (3, 22, 700), (7, 37, 0), (130, 40, 0)]
)
@pytest.mark.slow
def test_native_attention_over_long_histories(compiled, dtype, group, dim, window):
    torch.manual_seed(0)
    k, v = torch.randn(2, 1300, KV_HEADS, dim) * torch.logspace(-7, 0.5, dim)
    pools = {(0, "k"): k.to(dtype, copy=True), (0, "v"): v.to(dtype, copy=True)}
    memory, table = Memory(PAGE, pools, dict.fromkeys(pools, 0)), np.arange(325)[:, None]
    for count in (1, 3) if group > 100 else (1, 3, 9, 100):
        start, q = 1300 - count, torch.randn(count, KV_HEADS * group, dim).to(dtype).float()
        for pool in pools.values():
            pool[start:] = torch.nan
        batch = Batch([Span(start, np.zeros(count, np.int32), 0, 0, table, table, 0)], memory, CPU)
        new = (q, k[start:], v[start:])
        out = NativeBackend(dtype, compiled).attention(batch, 0, *new, scale=0.4, window=window)
        assert torch.equal(torch.stack([*pools.values()]), torch.stack([k, v]).to(dtype))
        stored, none = (pool.float() for pool in pools.values()), q[0, :, 0] - torch.inf
        rows = slice(-4, None)
        expected = reference(q[rows], *stored, 1300 - len(q[rows]), window, 0, none)
        tolerance = 2e-5
        if dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("avx512_bf16"):
            tolerance += 2**-8 * v.std((0, 1))  # such a CPU rounds the weights to bfloat16
        assert ((out[rows] - expected).abs() <= tolerance).all()


def test_consecutive_pages_are_read_in_place_and_scattered_ones_in_tiles():
    def pieces(pages):
        table = np.stack([pages, pages], 1)
        span = Span(400, np.zeros(1, np.int32), 1, 0, table, table[:0], 0)
        config = paging.AttentionConfig(0, (0, 1), 1, torch.float32)
        (tile,) = paging.plan_reads(Batch([span], empty_memory(), CPU), config)
        return [piece.keys for piece in tile.pieces]

    assert pieces(np.arange(5, 106)) == [slice(20, 421)]
    gathered = pieces(np.arange(101) * 2)
    assert sum(map(len, gathered)) == 401
    assert max(map(len, gathered)) <= paging.KEY_TILE

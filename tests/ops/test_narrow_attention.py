"""Attention over narrow KV, on each back end and each instruction set."""

import narrow
import numpy as np
import pytest
import torch
from parameters import slow

from warmturn.core.step import Span
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.ops.memory import Memory
from warmturn.ops.narrow import read_rows, write_rows
from warmturn.ops.native.backend import NativeBackend
from warmturn.ops.reference import attention, paging

CPU = torch.device("cpu")
PAGE, SCALE = 4, 0.2
pytestmark = pytest.mark.parametrize("kind", narrow.KINDS)


class History:
    """One sequence's queries, keys and values, and a pool whose pages it takes in any order."""

    def __init__(self, kind, length, kv_heads, group, dim, window=0, sinks=False, latent=False):
        torch.manual_seed(dim)
        self.kind, self.window, self.latent = kind, window, latent
        self.q = torch.randn(length, kv_heads * group, dim)
        self.k, self.v = torch.randn(2, length, kv_heads, dim) * torch.logspace(-6, 0.5, dim)
        self.v[1] = 0
        self.v[2] *= 1e-20
        self.sinks = torch.randn(kv_heads * group) if sinks else None
        pages = -(-length // PAGE)
        names = ["latent"] if latent else "kv"
        self.pool = narrow.poisoned_pool(kind, (kv_heads, dim), PAGE, pages + 3, names)
        self.table = np.random.default_rng(0).permutation(pages + 3)[:pages, None]

    def run(self, backend, cuts):
        memory = Memory(PAGE, self.pool.tensors, self.pool.columns)
        outputs = []
        for start, end in zip([0, *cuts], [*cuts, len(self.q)], strict=True):
            span = Span(start, np.zeros(end - start, np.int32), 0, 0, self.table, self.table, 0)
            batch = Batch([span], memory, CPU)
            q, k, v = (x[start:end] for x in (self.q, self.k, self.v))
            if self.latent:
                outputs.append(backend.latent_attention(batch, 0, q, k, scale=SCALE))
            else:
                options = {"scale": SCALE, "window": self.window, "sinks": self.sinks}
                outputs.append(backend.attention(batch, 0, q, k, v, **options))
        return torch.cat(outputs)

    def expected(self):
        length, heads, _ = self.q.shape
        k, v = (
            narrow.rounded(x, self.kind).repeat_interleave(heads // x.shape[1], 1)
            for x in (self.k, self.k if self.latent else self.v)
        )
        distance = torch.arange(length)[:, None] - torch.arange(length)
        hidden = (distance < 0) | (distance >= (self.window or length))
        scores = (torch.einsum("qhd,khd->hqk", self.q, k) * SCALE).masked_fill(hidden, -torch.inf)
        sinks = torch.full((heads,), -torch.inf) if self.sinks is None else self.sinks
        weights = torch.cat([scores, sinks[:, None, None].expand(-1, length, 1)], 2).softmax(2)
        return torch.einsum("hqk,khd->qhd", weights[..., :-1], v)


@pytest.mark.parametrize(
    "shape",
    [
        {"kv_heads": 3, "group": 3, "dim": 64},
        {"kv_heads": 1, "group": 2, "dim": 37, "window": 50, "sinks": True},
        {"kv_heads": 1, "group": 4, "dim": 72, "latent": True},
        *slow({"kv_heads": 2, "group": 1, "dim": 8}, {"kv_heads": 1, "group": 9, "dim": 590}),
    ],
    ids=lambda shape: f"dim {shape['dim']}",
)
def test_every_token_sees_rounded_kv_and_every_back_end_stores_the_same_bytes(backend, kind, shape):
    history = History(kind, 300, **shape)
    out = history.run(backend, [90, 91, 295, 299])
    # On x86, the native kernels round the other sides of int8's products to 16 bits.
    tolerance = 2e-3 if kind == "int8" and isinstance(backend, NativeBackend) else 2e-5
    torch.testing.assert_close(out, history.expected(), atol=tolerance, rtol=0)

    by_torch = History(kind, 300, **shape).pool
    rows = torch.from_numpy((history.table * PAGE + np.arange(PAGE)).ravel())
    for (_, name), tensor in by_torch.tensors.items():
        write_rows(tensor, rows, history.v if name == "v" else history.k)
    assert torch.equal(history.pool.by_page, by_torch.by_page)


def test_native_results_do_not_depend_on_the_chunks(compiled, kind):
    backend = NativeBackend(torch.float32, compiled)
    whole = History(kind, 600, 2, 3, 40).run(backend, [])
    cut = History(kind, 600, 2, 3, 40).run(backend, [1, 7, 255, 257, 530, 535, 598, 599])
    assert torch.equal(whole, cut)


@pytest.mark.parametrize(("name", "fault"), [("k", torch.nan), ("v", torch.nan), ("v", torch.inf)])
def test_a_value_that_is_not_finite_is_not_rounded_away(backend, kind, name, fault):
    history = History(kind, 8, 1, 1, 16)
    getattr(history, name)[5, 0, 3] = fault
    assert not history.run(backend, [7])[7].isfinite().all()


def test_torch_widens_one_tile_at_a_time(kind, monkeypatch):
    monkeypatch.setattr(paging, "SHORTEST_RUN", 8)
    monkeypatch.setattr(paging, "KEY_TILE", 32)
    monkeypatch.setattr(paging, "QUERY_TILE", 16)
    sizes = []

    def counted(*arguments):
        rows = read_rows(*arguments)
        sizes.append(len(rows))
        return rows

    monkeypatch.setattr(attention, "read_rows", counted)
    history = History(kind, 200, 1, 1, 16)
    history.table.sort(0)
    history.run(Backend(), [199])
    assert max(sizes) == 32

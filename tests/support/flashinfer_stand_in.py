"""A stand-in for FlashInfer's paged attention, which needs a GPU.

It computes in torch what the library documents, and asserts what the library's kernels assume
without checking. It has only the parameters that warmturn uses, with the library's names.
"""

import math
import sys
from itertools import pairwise
from types import SimpleNamespace

import torch

from warmturn.ops.cuda import chip

VERSION = "0.7.8.post1"


class Wrapper:
    """Stands for `BatchPrefillWithPagedKVCacheWrapper`."""

    def __init__(
        self,
        float_workspace_buffer,
        kv_layout="NHD",
        *,
        use_cuda_graph=False,
        qo_indptr_buf=None,
        paged_kv_indptr_buf=None,
        paged_kv_indices_buf=None,
        paged_kv_last_page_len_buf=None,
        backend="auto",
    ):
        assert kv_layout == "NHD"
        assert backend in ("fa2", "fa3"), "with auto, a new length may compile another back end"
        self.backend = backend
        self.in_graph = use_cuda_graph
        self.buffers = [qo_indptr_buf, paged_kv_indptr_buf, paged_kv_last_page_len_buf]
        self.pages = paged_kv_indices_buf
        self.workspace_bytes = float_workspace_buffer.nbytes
        self.schedule_bytes = 8 * 2**20

    def reset_workspace_buffer(self, float_workspace_buffer, int_workspace_buffer):
        self.workspace_bytes = float_workspace_buffer.nbytes
        self.schedule_bytes = int_workspace_buffer.nbytes

    def plan(
        self,
        qo_indptr,
        paged_kv_indptr,
        paged_kv_indices,
        paged_kv_last_page_len,
        num_qo_heads,
        num_kv_heads,
        head_dim_qk,
        page_size,
        *,
        causal=False,
        sm_scale=None,
        q_data_type="float16",
        kv_data_type=None,
        non_blocking=True,
        seq_lens=None,
        uniform_q_len=None,
    ):
        on_host = [qo_indptr, paged_kv_indptr, paged_kv_last_page_len]
        assert all(x.dtype == torch.int32 for x in (*on_host, paged_kv_indices, seq_lens))
        assert all(x.device.type == "cpu" for x in on_host)
        assert non_blocking
        assert len(paged_kv_indices) == paged_kv_indptr[-1]
        assert ((paged_kv_last_page_len >= 1) & (paged_kv_last_page_len <= page_size)).all()
        assert seq_lens.tolist() == self.lengths(paged_kv_indptr, paged_kv_last_page_len, page_size)
        assert uniform_q_len is None or (qo_indptr.diff() == uniform_q_len).all()
        if self.in_graph:
            for buffer, values in zip(self.buffers, on_host, strict=True):
                assert buffer.shape == values.shape, "a graph's batch size is fixed"
                buffer.copy_(values)
            self.pages[: len(paged_kv_indices)] = paged_kv_indices
            self._check_room(len(seq_lens), uniform_q_len, num_qo_heads, num_kv_heads, head_dim_qk)
        else:
            self.buffers = [values.clone() for values in on_host]
            self.pages = paged_kv_indices
        self.causal = causal
        self.scale = head_dim_qk**-0.5 if sm_scale is None else sm_scale
        self.query_shape = (num_qo_heads, head_dim_qk)
        self.page_shape = (page_size, num_kv_heads, head_dim_qk)
        self.dtypes = (q_data_type, kv_data_type or q_data_type)

    def _check_room(self, sequences, queries, heads, kv_heads, dim):
        """In a graph, the library reserves partial outputs for every tile that it may launch."""
        group = heads // kv_heads
        folded = queries * group
        if dim >= 512:
            tile = 16 if folded <= 32 else 32
        else:
            tile = 16 if folded <= 16 else 128 if folded > 64 and dim < 256 else 64
        tiles = max(2 * chip.least_chip.processors // kv_heads, sequences * -(-folded // tile))
        assert heads * -(-tiles * tile // group) * (dim + 1) * 4 + 32 <= self.workspace_bytes
        assert 13 * tiles + 4 * sequences * (queries + 1) + 256 <= self.schedule_bytes

    @staticmethod
    def lengths(page_starts, last_page_tokens, page_size):
        pairs = zip(page_starts.diff().tolist(), last_page_tokens.tolist(), strict=True)
        return [pages and (pages - 1) * page_size + last for pages, last in pairs]

    def run(self, q, paged_kv_cache, *, out=None, return_lse=False, enable_pdl=None):
        assert isinstance(paged_kv_cache, tuple)
        keys, values = paged_kv_cache
        query_starts, page_starts, last_page_tokens = self.buffers
        assert q.shape == out.shape == (query_starts[-1], *self.query_shape)
        assert keys.shape[1:] == values.shape[1:] == self.page_shape
        assert keys.stride() == values.stride()
        assert (q.dtype, keys.dtype) == self.dtypes
        assert out.is_contiguous()
        for x in (q, keys, values):  # it loads 16 bytes at a time
            assert x.stride(-1) == 1
            assert all(step % 8 == 0 for step in (*x.stride()[:-1], x.storage_offset()))

        lse = torch.full(q.shape[:2], -torch.inf)
        lengths = self.lengths(page_starts, last_page_tokens, keys.shape[1])
        for index, (first, end) in enumerate(pairwise(query_starts.tolist())):
            pages = self.pages[page_starts[index] : page_starts[index + 1]].long()
            k, v = (x[pages].flatten(0, 1)[: lengths[index]] for x in paged_kv_cache)
            out[first:end], lse[first:end] = self.attend(q[first:end], k, v)
        return (out, lse) if return_lse else out

    def attend(self, q, k, v):
        """Return one sequence's output, and its logsumexps in base 2."""
        k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q.float(), k) * self.scale
        if self.causal:
            visible = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
            scores.masked_fill_(~visible, -torch.inf)
        out = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)
        return out, scores.logsumexp(-1).T / math.log(2)


def install(monkeypatch, wrapper=Wrapper, version=VERSION, processors=2):
    """Make the CPU pass for a Hopper GPU, on which FlashInfer has this class."""
    module = SimpleNamespace(__version__=version, BatchPrefillWithPagedKVCacheWrapper=wrapper)
    monkeypatch.setitem(sys.modules, "flashinfer", module)
    monkeypatch.setattr(chip, "least_chip", chip.Chip(processors, 227 * 1024, (9, 0)))

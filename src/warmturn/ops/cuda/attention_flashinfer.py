"""Reads our pools in place with FlashInfer's paged attention.

One class of the library serves every kind of step. Its "fa2" kernels fold a group's heads into the
queries and split the keys, and are what its own decode wrapper runs on tensor cores. Its "fa3"
kernels, for Hopper, do neither, and are faster in a long prefill.

The library plans each batch on the host, from the lengths alone. The list of pages is built on the
device. Its kernels never read past a sequence's length, so NaN in the rest of a page does no harm.
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmturn.core.layout import ceil_div
from warmturn.core.step import Span
from warmturn.ops.batch import Batch
from warmturn.ops.cuda.attention_call import MAX_RUNS, Call, Run
from warmturn.ops.cuda.attention_triton import add_sinks, write_page_list
from warmturn.ops.cuda.chip import Chip
from warmturn.ops.cuda.choice import Unsupported
from warmturn.ops.cuda.launch import MIN_TILE
from warmturn.ops.uploads import staging

log = logging.getLogger(__name__)

# The release that this file was checked against. It guards the pinned buffer of a plan until its
# copy has run, which overlapped steps need, and which no trial could show to be missing.
_LEAST_VERSION = (0, 7, 8)
_HEAD_DIMS = {"fa2": (64, 128, 256, 512), "fa3": (64, 128, 256)}
# The most that one of its programs leaves in the workspace: its tile of outputs, and their
# logsumexps. It splits keys only until there are two programs for each processor.
_PROGRAM_BYTES = (128 * 128 + 128) * 4


class _Shape(NamedTuple):
    """What a plan depends on, besides the lengths. Layers with equal shapes share one plan."""

    heads: int
    kv_heads: int
    dim: int
    page_tokens: int
    column: int
    dtype: torch.dtype
    scale: float


@dataclass
class _Slot:
    """A wrapper, which holds one plan at a time."""

    wrapper: Any
    plan: object = None


class FlashInfer:
    """Owns one model's wrappers, and the device memory that they share."""

    def __init__(self) -> None:
        self._workspace: Tensor | None = None
        self._slots: dict[str, list[_Slot]] = {}  # by back end, the least recently used first
        self._page_lists: dict[int, Tensor] = {}  # by column. Each replay writes its own list.

    def reader(self, call: Call, chip: Chip, backend: str) -> "FlashInferReader":
        """Return a `Reader` for such calls. Raise as `Candidate.load` does if there is none."""
        _require_support(call, chip, backend)
        wrapper_class = _import_wrapper()
        if backend not in self._slots:
            log.info(
                "Loading FlashInfer's %s kernels. Its first use may compile for minutes", backend
            )
            size = 2 * (2 * chip.processors * _PROGRAM_BYTES)  # with room to spare
            workspace = self._workspace_of(size, call.q.device)
            # Made now, so that they count in the profile of memory at the start.
            self._slots[backend] = [
                _Slot(wrapper_class(workspace, "NHD", backend=backend)) for _ in range(MAX_RUNS)
            ]
        return FlashInferReader(self, chip, backend)

    def planned(self, backend: str, plan: "_StepPlan") -> Any:
        """Return a wrapper that holds `plan`, and plan again if another has taken its place.

        Several plans are alive at once: one for each run, and under LayerSplit for several batches.
        Taking turns also spares the host a wait, since a wrapper has only two pinned buffers.
        """
        slots = self._slots[backend]
        index = next((i for i, slot in enumerate(slots) if slot.plan is plan), 0)
        slot = slots.pop(index)
        slots.append(slot)
        if slot.plan is not plan:
            slot.plan = None  # in case planning fails halfway
            _plan(slot.wrapper, plan.shape, plan.counts, plan.ends, plan.pages)
            slot.plan = plan
        return slot.wrapper

    def graph_plan(self, batch: Batch, run: Run, shape: _Shape, chip: Chip) -> "_GraphPlan":
        """Return a wrapper with buffers of its own, whose addresses a graph can keep."""
        most_pages = len(batch.metadata.full)
        pages = self._page_lists.get(shape.column)
        if pages is None or len(pages) < most_pages:
            pages = torch.zeros(most_pages, dtype=torch.int32, device=batch.device)
            self._page_lists[shape.column] = pages
        # In a graph it always splits, with at least one program for each tile of each sequence.
        folded = run.longest * shape.heads // shape.kv_heads
        tile = MIN_TILE if folded <= MIN_TILE else 128
        queries = run.spans * shape.kv_heads * ceil_div(folded, tile) * tile
        size = max(2 * chip.processors * _PROGRAM_BYTES, queries * (shape.dim + 1) * 4)
        workspace = self._workspace_of(2 * size, batch.device)
        return _GraphPlan(run, shape, workspace, pages)

    def _workspace_of(self, size: int, device: torch.device) -> Tensor:
        """Return at least `size` bytes of scratch. Wrappers run one at a time, and share it."""
        if self._workspace is None or len(self._workspace) < size:
            self._workspace = torch.empty(size, dtype=torch.uint8, device=device)
        return self._workspace


class FlashInferReader:
    """A `Reader` for full attention in 16 bits, in eager steps and in graphs."""

    def __init__(self, library: FlashInfer, chip: Chip, backend: str) -> None:
        self._library = library
        self._chip = chip
        self._backend = backend

    def __call__(self, call: Call, run: Run, out: Tensor) -> None:
        keys, values = call.pools()
        page_tokens = call.batch.memory.page_tokens
        _, heads, dim = call.q.shape
        kv_heads = keys.rows.shape[1]
        shape = _Shape(heads, kv_heads, dim, page_tokens, keys.column, out.dtype, call.scale)
        # [pages, page_tokens, heads, dim], which is the library's layout "NHD", with our strides.
        paged = tuple(pool.rows.unflatten(0, (-1, page_tokens)) for pool in (keys, values))
        out = out[run.row_slice]
        with torch.cuda.device_of(out):
            wrapper = self._wrapper(call.batch, run, shape)
            # With an early launch (PDL) it could read its pages before our kernels' writes show.
            options = {"out": out, "return_lse": call.sinks is not None, "enable_pdl": False}
            result = wrapper.run(call.q[run.row_slice], paged, **options)
        if call.sinks is not None:
            # These kernels take no sinks, but give the logsumexps, in base 2.
            add_sinks(out, result[1], call.sinks)

    def _wrapper(self, batch: Batch, run: Run, shape: _Shape) -> Any:
        if batch.host_plans is None:
            return self._library.planned(self._backend, batch.shared(_StepPlan, run, shape))
        if shape not in batch.host_plans:
            batch.host_plans[shape] = self._library.graph_plan(batch, run, shape, self._chip)
        plan = batch.host_plans[shape]
        assert isinstance(plan, _GraphPlan)
        batch.shared(write_page_list, run, shape.column, plan.pages)
        return plan.wrapper


class _StepPlan:
    """What the library is told of one run of an eager step."""

    def __init__(self, batch: Batch, run: Run, shape: _Shape) -> None:
        spans = batch.spans[run.first_span : run.first_span + run.spans]
        self.shape = shape
        self.counts = [len(span.tokens) for span in spans]
        self.ends = [span.end for span in spans]
        size = sum(ceil_div(end, shape.page_tokens) for end in self.ends)
        self.pages = torch.empty(size, dtype=torch.int32, device=batch.device)
        write_page_list(batch, run, shape.column, self.pages)


class _GraphPlan:
    """The `HostPlan` of one graph."""

    def __init__(self, run: Run, shape: _Shape, workspace: Tensor, pages: Tensor) -> None:
        self._run = run
        self._shape = shape
        self.pages = pages
        self.wrapper = _import_wrapper()(
            workspace,
            "NHD",
            use_cuda_graph=True,
            qo_indptr_buf=pages.new_zeros(run.spans + 1),
            paged_kv_indptr_buf=pages.new_zeros(run.spans + 1),
            paged_kv_indices_buf=pages,
            paged_kv_last_page_len_buf=pages.new_zeros(run.spans),
            backend="fa2",
        )
        # Each graph would otherwise keep 8 MiB on the device and 16 MiB pinned, for a schedule that
        # has 13 bytes for each tile and split, and a few for each row.
        schedule = workspace.new_empty(64 * 1024 + 1024 * run.rows)
        self.wrapper.reset_workspace_buffer(workspace, schedule)
        self.refresh([])

    @torch.inference_mode()
    def refresh(self, spans: Sequence[Span]) -> None:
        # A padding row is a query with no keys.
        ends = [span.end for span in spans] + [0] * (self._run.spans - len(spans))
        counts = [self._run.longest] * self._run.spans
        with torch.cuda.device_of(self.pages):
            _plan(self.wrapper, self._shape, counts, ends, self.pages, self._run.longest)


def _plan(
    wrapper: Any,
    shape: _Shape,
    counts: list[int],
    ends: list[int],
    pages: Tensor,
    uniform_count: int | None = None,
) -> None:
    """Plan for spans with these numbers of queries and keys, without waiting for the device.

    The library would read the lengths back if they were on the device, and would wait for their
    copies if they were not pinned. `pages` is the device's list, whose values it does not read yet.
    """
    on_host = staging(4 * (len(counts) + 1), torch.int32, pages.device).view(4, -1)
    query_starts, page_starts, last_page_tokens, lengths = on_host.numpy()
    query_starts[0] = page_starts[0] = 0
    query_starts[1:] = np.cumsum(counts)
    lengths[:-1] = ends
    page_starts[1:] = np.cumsum(-(-lengths[:-1] // shape.page_tokens))
    last_page_tokens[:-1] = (lengths[:-1] - 1) % shape.page_tokens + 1
    wrapper.plan(
        qo_indptr=on_host[0],
        paged_kv_indptr=on_host[1],
        paged_kv_indices=pages[: int(page_starts[-1])],
        paged_kv_last_page_len=on_host[2, :-1],
        seq_lens=on_host[3, :-1],
        num_qo_heads=shape.heads,
        num_kv_heads=shape.kv_heads,
        head_dim_qk=shape.dim,
        page_size=shape.page_tokens,
        causal=True,  # a span's last query lines up with its last key
        sm_scale=float(shape.scale),
        q_data_type=shape.dtype,
        kv_data_type=shape.dtype,
        non_blocking=True,
        uniform_q_len=uniform_count,
    )


def _require_support(call: Call, chip: Chip, backend: str) -> None:
    keys, values = call.pools()
    dim = call.q.shape[2]
    if chip.capability is None or chip.capability < (8, 0):
        raise Unsupported("it needs an NVIDIA GPU, from Ampere on")
    if backend == "fa3" and chip.capability[0] != 9:
        raise Unsupported("fa3 needs Hopper")
    if call.q.dtype not in (torch.bfloat16, torch.float16) or keys.rows.dtype != call.q.dtype:
        raise Unsupported("it has neither float32 nor our narrow formats")
    if call.is_latent:
        raise Unsupported("its kernel for latents returns only a part of each")
    if call.window:
        # The rest of that page may hold NaN, or KV that a resumed sequence must not see.
        raise Unsupported("it cannot begin a sequence in the middle of a page")
    if not keys.has_offsets_of(values):
        raise Unsupported("it has one list of pages and one stride for keys and values")
    if dim not in _HEAD_DIMS[backend] or values.rows.shape[2] != dim:
        raise Unsupported(f"it has no kernel for these heads of {dim}")
    for pool in (keys, values):
        if pool.rows.stride(0) % 8 or int(pool.rows.storage_offset()) % 8:
            raise Unsupported("it loads 16 aligned bytes at a time")


def _import_wrapper() -> Any:
    try:
        import flashinfer  # here, because it is optional and takes seconds
    except ModuleNotFoundError as error:
        raise ImportError(f"{error}: pip install flashinfer-python") from error

    version = tuple(map(int, re.findall(r"\d+", flashinfer.__version__)[:3]))
    if version < _LEAST_VERSION:
        least = ".".join(map(str, _LEAST_VERSION))
        raise ImportError(f"found {flashinfer.__version__}, and {least} or later is needed")
    return flashinfer.BatchPrefillWithPagedKVCacheWrapper

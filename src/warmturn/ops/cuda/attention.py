"""Paged attention on a GPU: chooses a kernel for each kind of layer and of work, and runs it.

Our Triton kernel always writes the new KV. FlashInfer or Triton then reads the pages.
"""

from collections.abc import Callable, Hashable
from functools import cached_property, partial

from torch import Tensor

from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.ops.cuda.attention_call import Call, Kind, Reader, Run, readable, runs_of
from warmturn.ops.cuda.attention_flashinfer import FlashInfer, FlashInferReader
from warmturn.ops.cuda.attention_trial import Trial
from warmturn.ops.cuda.attention_triton import SMALLEST_TILES, TritonReader, tiles_for, write_kv
from warmturn.ops.cuda.chip import chip_of
from warmturn.ops.cuda.choice import Candidate, Chooser

# A long prefill has at least this many queries, counting each head, for each processor. Its spans
# are at least this long on average too, since a kernel for it has tiles of twice as many.
_LONG_PREFILL_QUERIES = 64

# The kernel for each kind of work. None stands for torch.
_Readers = dict[Kind, Reader | None]


class GpuAttention(Backend):
    """The attention operators of `GpuBackend`."""

    chooser: Chooser

    @cached_property
    def _flashinfer(self) -> FlashInfer:
        return FlashInfer()

    @cached_property
    def _readers(self) -> dict[Hashable, _Readers]:
        return {}  # by signature

    def attention(
        self,
        batch: Batch,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        window: int = 0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        new_kv = {"k": readable(k), "v": readable(v)}
        return self._attend(Call(batch, layer, readable(q), new_kv, scale, window, sinks))

    def latent_attention(
        self, batch: Batch, layer: int, q: Tensor, latent: Tensor, *, scale: float
    ) -> Tensor:
        return self._attend(Call(batch, layer, readable(q), {"latent": readable(latent)}, scale))

    def _attend(self, call: Call) -> Tensor:
        signature = signature_of(call)
        if signature not in self._readers:
            self._readers[signature] = self._choose_readers(call, signature)
        readers = self._readers[signature]
        return self._attend_with(lambda run: readers[_kind_of(call, run)], call)

    def _attend_with(self, reader_of: Callable[[Run], Reader | None], call: Call) -> Tensor:
        work = []
        for run in call.batch.shared(runs_of):
            reader = reader_of(run)
            if reader is None:
                return self._attend_in_torch(call)
            work.append((reader, run))
        # All KV is written before any is read, since spans may be pieces of one sequence.
        write_kv(call)
        _, values = call.pools()
        out = call.q.new_empty(*call.q.shape[:2], values.rows.shape[2])
        for reader, run in work:
            reader(call, run, out)
        return out

    def _attend_in_torch(self, call: Call) -> Tensor:
        batch, layer, q, new_kv, scale, window, sinks = call
        if call.is_latent:
            return super().latent_attention(batch, layer, q, new_kv["latent"], scale=scale)
        k, v = new_kv.values()
        return super().attention(batch, layer, q, k, v, scale=scale, window=window, sinks=sinks)

    def _choose_readers(self, call: Call, signature: Hashable) -> _Readers:
        """Choose for all kinds of work at once, so that no later step has anything to compile."""
        chip = chip_of(call.q.device)

        def flashinfer(backend: str) -> Candidate[Reader | None]:
            load = partial(self._flashinfer.reader, call, chip, backend)
            name = "FlashInfer" if backend == "fa2" else "FlashInfer FA3"
            return Candidate(name, load, is_library=True)

        def triton(is_decode: bool) -> list[Candidate[Reader | None]]:
            usual = partial(TritonReader, chip, tiles_for(call, chip, is_decode), is_decode)
            small = partial(TritonReader, chip, SMALLEST_TILES, is_decode)
            return [Candidate("Triton", usual), Candidate("Triton with small tiles", small)]

        def choose(kind: Kind, *candidates: Candidate[Reader | None]) -> Reader | None:
            trial = partial(self._try, call, kind)
            return self.chooser.choose(kind.value, signature, candidates, None, trial, call.q.dtype)

        decode = graph = choose(Kind.DECODE, flashinfer("fa2"), *triton(is_decode=True))
        prefill = long = choose(Kind.PREFILL, flashinfer("fa2"), *triton(is_decode=False))
        # Our own kernels run in the same way in a graph, and at any length. The library's do not.
        if isinstance(decode, FlashInferReader):
            graph = choose(Kind.GRAPH, flashinfer("fa2"), *triton(is_decode=True))
        if isinstance(prefill, FlashInferReader):
            libraries = (flashinfer("fa3"), flashinfer("fa2"))
            long = choose(Kind.LONG_PREFILL, *libraries, *triton(is_decode=False))
        return {
            Kind.DECODE: decode,
            Kind.GRAPH: graph,
            Kind.PREFILL: prefill,
            Kind.LONG_PREFILL: long,
        }

    def _try(self, call: Call, kind: Kind, reader: Reader | None) -> list[Tensor]:
        trial = Trial(call, kind)
        attend = partial(self._attend_with, lambda _: reader)
        if kind is Kind.GRAPH and reader is not None:
            return trial.run_in_graph(attend)
        return trial.run(attend)


def signature_of(call: Call) -> Hashable:
    """Return all that decides which kernels can run, and how they are compiled."""
    keys, values = call.pools()
    pools = [
        (rows.dtype, rows.shape[1:], rows.stride(), int(rows.storage_offset()) * rows.itemsize % 16)
        for rows in (keys.rows, values.rows)
    ]
    return (
        *pools,
        keys.column == values.column,
        call.batch.memory.page_tokens,
        call.q.shape[1],
        call.q.dtype,
        call.is_latent,
        call.window > 0,
        None if call.sinks is None else call.sinks.dtype,
    )


def _kind_of(call: Call, run: Run) -> Kind:
    if call.batch.host_plans is not None:
        return Kind.GRAPH
    if run.is_decode:
        return Kind.DECODE
    processors = chip_of(call.q.device).processors
    fills_gpu = run.rows * call.q.shape[1] >= _LONG_PREFILL_QUERIES * processors
    has_long_spans = run.rows >= _LONG_PREFILL_QUERIES * run.spans
    return Kind.LONG_PREFILL if fills_gpu and has_long_spans else Kind.PREFILL

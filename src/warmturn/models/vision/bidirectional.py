"""Gemma's attention within an image, where each token also sees the image's later tokens.

No kernel has a mask for that. But a query sees just the right keys if it is treated as a decode at
the image's last position, with its own start of the window. So the usual call stores the KV, and a
second one redoes the images' queries in that way. That works on every back end, and a token's
result stays independent of the batch wherever the kernels' is.
"""

from typing import Any, NamedTuple

from torch import Tensor

from warmturn.core.step import ImageRun, Span
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch


class _Decodes(NamedTuple):
    """A one-token span for each of the images' queries."""

    batch: Batch
    rows: Tensor  # each one's row in the real batch
    last_rows: Tensor  # the row of its image's last token
    window: int  # long enough to cut off nothing


class BidirectionalBackend:
    """Stands in for the back end in the attention layers, in a pass that has such images."""

    def __init__(self, backend: Backend, text_config: Any) -> None:
        self._backend = backend
        # Gemma 4's full layers stay causal. Those of Gemma 3 and of the unified model do not.
        self._in_full_layers = text_config.model_type != "gemma4_text"

    def attention(
        self,
        batch: Batch,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        window: int = 0,
        **options: Any,
    ) -> Tensor:
        """As `Backend.attention`."""
        out = self._backend.attention(batch, layer, q, k, v, window=window, **options)
        if not (window or self._in_full_layers):
            return out
        decodes = batch.shared(_as_decodes, window)
        # A window layer stores each decode's KV, which is the same as what is there already.
        k, v = k[decodes.last_rows], v[decodes.last_rows]
        redone = self._backend.attention(
            decodes.batch, layer, q[decodes.rows], k, v, window=decodes.window, **options
        )
        return out.index_copy_(0, decodes.rows, redone)


def _as_decodes(batch: Batch, window: int) -> _Decodes:
    spans: list[Span] = []
    rows: list[int] = []
    last_rows: list[int] = []
    longest = 0
    for row, span in batch:
        for run in span.images:
            for position in range(run.start, run.end):
                spans.append(_as_decode(span, run, position, window, batch.memory.page_tokens))
                rows.append(row + position - span.start)
                last_rows.append(row + run.end - 1 - span.start)
            longest = max(longest, len(run.features))
    wide = window + longest if window else 0
    decodes = Batch(spans, batch.memory, batch.device)
    return _Decodes(decodes, batch.indices(rows), batch.indices(last_rows), wide)


def _as_decode(span: Span, run: ImageRun, position: int, window: int, page_tokens: int) -> Span:
    """Return the span for the query at `position`. Its only table is that of the layer's class."""
    last = run.end - 1
    token = span.tokens[last - span.start :][:1]
    if not window:
        return Span(last, token, 0, span.slot, span.full, span.window[:0], last, full_kept=run.end)
    first_seen = max(span.window_start, position - window + 1)
    table = span.window[first_seen // page_tokens - span.window_start // page_tokens :]
    return Span(last, token, 0, span.slot, span.full[:0], table, first_seen)

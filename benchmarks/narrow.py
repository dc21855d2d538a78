"""Measure narrow state beside exact state: what it changes in the logits, and its size and speed.

    python -m benchmarks.narrow kv data/models/smollm2
    python -m benchmarks.narrow snapshots data/models/qwen35-tiny --dtype float32
    python -m benchmarks.narrow speed data/models/smollm2

kv         scores the second half of each chunk of text, with each type of KV
snapshots  does the same in turns, each of which resumes from an int8 snapshot of the last
speed      times a prefill and some decodes at two depths. The types take turns

The text is that of benchmarks.perplexity. All three run the model's forward pass on a CPU.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean, median

import numpy as np
import torch
from torch import Tensor

from benchmarks.common.cli import argument_parser, table_head, table_row
from benchmarks.perplexity import kl_divergence, reference_text
from warmturn.core.layout import Layout
from warmturn.core.spec import StateClass, Tokens
from warmturn.core.step import Span
from warmturn.models import Model, find_model, load_model
from warmturn.models.loading import with_narrow_state
from warmturn.ops.memory import Memory
from warmturn.settings import KV_CACHE_DTYPES
from warmturn.store.device_pool import DevicePool

TURN_TOKENS = (1024, 256, 32, 4, 1)
PREFILL_TOKENS = 256
DECODES = 16
ROUNDS = 5


class Session:
    """Owns one sequence's state, in a pool of its own."""

    def __init__(self, model: Model, length: int) -> None:
        self._model = model
        self.layout = layout = Layout(model.spec)
        blocks = layout.blocks(length)
        sizes = [blocks * layout.full_columns, blocks * layout.window_columns, layout.state_pages]
        full, window, self._snapshot = np.split(np.arange(sum(sizes)), np.cumsum(sizes[:2]))
        self._full = full.reshape(blocks, layout.full_columns)
        self._window = window.reshape(blocks, layout.window_columns)
        self._pool = DevicePool(layout, sum(sizes), 1, model.device)
        self._pool.restore_state(0, None)
        self._memory = Memory(layout.page_tokens, self._pool.tensors, self._pool.columns)

    def run(self, start: int, tokens: Tokens, logits: int) -> Tensor:
        span = Span(start, tokens, logits, 0, self._full, self._window, 0)
        return self._model.forward([span], self._memory)

    def resume(self) -> None:
        """Take a snapshot and restore it, as the end of a turn and the start of the next do."""
        self._pool.save_state(0, self._snapshot)
        self._pool.restore_state(0, self._snapshot)

    def scans(self) -> Tensor:
        tensors = self._pool.tensors
        return torch.cat([tensors[key].flatten() for key in tensors if key[1] == "scan"])


def score(model: Model, tokens: Tokens, turn_tokens: int) -> tuple[Tensor, Session]:
    """Run `tokens` in turns, and return the log-probabilities of their second half."""
    session = Session(model, len(tokens))
    half = len(tokens) // 2
    logits = []
    for start in range(0, len(tokens), turn_tokens):
        session.resume()
        turn = tokens[start : start + turn_tokens]
        scored = min(len(turn), start + len(turn) - half)
        logits.append(session.run(start, turn, max(0, scored)))
    return torch.cat(logits).log_softmax(-1), session


class Difference:
    """Owns the differences of some chunks' scores from the exact ones."""

    def __init__(self) -> None:
        self._divergences: list[float] = []
        self._agreements: list[float] = []

    def add(self, exact: Tensor, scores: Tensor) -> None:
        self._divergences.append(kl_divergence(exact, scores))
        self._agreements.append((exact.argmax(-1) == scores.argmax(-1)).float().mean().item())

    def cells(self) -> list[str]:
        return [f"{fmean(self._divergences):.2g}", f"{fmean(self._agreements):.1%}"]


def kv_table(model: Model, chunks: Tokens) -> Iterator[str]:
    models = {kind: with_narrow_state(model, kind) for kind in KV_CACHE_DTYPES}
    differences = {kind: Difference() for kind in models}
    for tokens in chunks:
        scores = {kind: score(each, tokens, len(tokens))[0] for kind, each in models.items()}
        for kind, difference in differences.items():
            difference.add(scores["auto"], scores[kind])
    yield table_head(["KV", "Bytes a token", "KL divergence", "Same top token"])
    for kind, difference in differences.items():
        size = sum(Layout(models[kind].spec).token_bytes.values())
        yield table_row([kind, f"{size:,}", *difference.cells()])


def snapshot_table(model: Model, chunks: Tokens) -> Iterator[str]:
    narrow = with_narrow_state(model, snapshot_dtype="int8")
    if not narrow.spec.approximations:
        raise SystemExit("this model has no scan whose snapshots could be rounded: give a hybrid")
    share = Layout(narrow.spec).state_bytes / model.spec.nbytes(StateClass.RECURRENT)
    yield f"A snapshot takes {share:.3f} of an exact one's bytes.\n"
    titles = ["Tokens a turn", "Resumes", "KL divergence", "Same top token", "Error in the state"]
    yield table_head(titles)
    length = chunks.shape[1]
    exact = [score(model, tokens, length) for tokens in chunks]
    for turn_tokens in (each for each in TURN_TOKENS if each < length):
        difference = Difference()
        errors = []
        for tokens, (exact_scores, exact_session) in zip(chunks, exact, strict=True):
            scores, session = score(narrow, tokens, turn_tokens)
            difference.add(exact_scores, scores)
            truth = exact_session.scans()
            errors.append(((session.scans() - truth).norm() / truth.norm()).item())
        resumes = (length - 1) // turn_tokens
        yield table_row([turn_tokens, resumes, *difference.cells(), f"{fmean(errors):.2%}"])


def speed_table(model: Model, tokens: Tokens) -> Iterator[str]:
    sessions = {
        kind: Session(with_narrow_state(model, kind), len(tokens)) for kind in KV_CACHE_DTYPES
    }
    for session in sessions.values():
        for start in range(0, len(tokens), PREFILL_TOKENS):
            session.run(start, tokens[start : start + PREFILL_TOKENS], 1)
    depths = (2 * PREFILL_TOKENS, len(tokens))
    rates = defaultdict(list)
    for _ in range(ROUNDS):
        for depth in depths:
            for kind, session in sessions.items():
                rates[kind, "Prefill", depth].append(
                    _rate(session, tokens[:depth], PREFILL_TOKENS, 1)
                )
                rates[kind, "Decode", depth].append(_rate(session, tokens[:depth], 1, DECODES))
    columns = [(phase, depth) for phase in ("Prefill", "Decode") for depth in depths]
    yield f"Tokens a second, on {torch.get_num_threads()} threads. The median of {ROUNDS}.\n"
    yield table_head(["KV", *(f"{phase} at {depth:,}" for phase, depth in columns)])
    for kind in sessions:
        yield table_row([kind, *(f"{median(rates[kind, *column]):.1f}" for column in columns)])


def _rate(session: Session, tokens: Tokens, step_tokens: int, steps: int) -> float:
    """Compute the last of `tokens` again, in some steps. Return the tokens in a second."""
    started = time.perf_counter()
    for start in range(len(tokens) - steps * step_tokens, len(tokens), step_tokens):
        session.run(start, tokens[start : start + step_tokens], 1)
    return steps * step_tokens / (time.perf_counter() - started)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("measure", choices=["kv", "snapshots", "speed"])
    parser.add_argument("model")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--chunks", type=int, default=2)
    parser.add_argument("--length", type=int, default=2048, help="the tokens in a chunk")
    parser.add_argument("--depth", type=int, default=8192, help="the greater depth for `speed`")
    args = parser.parse_args()
    if args.chunks < 1 or args.length < 2 or args.depth <= 2 * PREFILL_TOKENS:
        parser.error(
            f"give a chunk or more of 2 tokens or more, and a depth over {2 * PREFILL_TOKENS}"
        )
    folder = find_model(args.model)
    count = args.depth if args.measure == "speed" else args.chunks * args.length
    _, tokens = reference_text(folder, count)
    if len(tokens) < count:
        parser.error(f"the text has only {len(tokens)} tokens")
    model = load_model(folder, "cpu", args.dtype)
    if args.measure == "speed":
        lines = speed_table(model, tokens)
    else:
        table = kv_table if args.measure == "kv" else snapshot_table
        lines = table(model, tokens.reshape(args.chunks, -1))
    for line in lines:
        print(line, flush=True)


if __name__ == "__main__":
    main()

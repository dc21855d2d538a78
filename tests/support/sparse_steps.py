"""Random batches for the sparse operators, and what each operator must return for them."""

import numpy as np
import torch
from attending import Layer, Sequence, Step

from warmturn.ops.narrow import read_rows

CPU = torch.device("cpu")


def random_step(layer: Layer, seed: int, longest: int = 90, device=CPU) -> Step:
    """Decodes and prefills, some of which begin within KV that is cached."""
    rng = np.random.default_rng(seed)
    sequences = [Sequence(0, 5), Sequence(longest, 1)]
    for tokens in (1, 2, 19):
        start = int(rng.integers(1, longest))
        oldest = int(rng.integers(0, start + 1)) if layer.window else 0
        sequences.append(Sequence(start, tokens, int(rng.choice([0, start + 1])), oldest))
    return Step(layer, sequences, seed, device)


def parts_of(step):
    return [(0, name) for name in step.layer.shapes]


def store(backend, step):
    for part, rows in zip(parts_of(step), step.new, strict=True):
        backend.store_rows(step.batch, part, rows, in_window=step.layer.window > 0)


def queries(step):
    """Yield each query's span and position."""
    for span in step.spans:
        for position in range(span.start, span.end):
            yield span, position


def pool_rows(step, span, part, positions):
    page = step.layer.page
    table, first = (span.window, span.window_start // page) if step.layer.window else (span.full, 0)
    positions = np.asarray(positions, np.int64)
    rows = table[positions // page - first, step.memory.columns[part]] * page + positions % page
    return torch.from_numpy(rows).to(step.device)


def stored(step, span, part, positions):
    rows = pool_rows(step, span, part, positions)
    return read_rows(step.memory.tensors[part], rows, torch.float32).double()


def index_scores(step, weights, stride):
    """Return each query's score of each of its candidates, by position."""
    scores = []
    for row, (span, position) in enumerate(queries(step)):
        candidates = range(stride - 1, position + 1, stride)
        keys = stored(step, span, (0, "latent"), candidates)[:, 0]
        values = weights[row].double() @ (step.q[row].double() @ keys.T).relu()
        scores.append(dict(zip(candidates, values.tolist(), strict=True)))
    return scores


def best_positions(scores, count):
    best = sorted(sorted(scores, key=lambda position: (-scores[position], position))[:count])
    return best + [-1] * (count - len(best))


def random_choice(step, count, seed):
    """Return positions in any order, with padding anywhere. The first query gets none."""
    rng = np.random.default_rng(seed)
    chosen = []
    for span, position in queries(step):
        seen = np.arange(span.window_start, position + 1)
        chosen.append(rng.permutation([*seen, *[-1] * max(3, count - len(seen))])[:count])
    chosen[0][:] = -1
    return torch.tensor(np.stack(chosen), dtype=torch.int32, device=step.device)


def attention_over(step, chosen, scale):
    outs, lses = [], []
    parts = parts_of(step)
    for row, (span, _) in enumerate(queries(step)):
        positions = [position for position in chosen[row].tolist() if position >= 0]
        k, v = (stored(step, span, part, positions) for part in (parts[0], parts[-1]))
        k, v = (x.repeat_interleave(step.layer.heads // x.shape[1], 1) for x in (k, v))
        scores = (k * step.q[row].double()).sum(-1) * scale
        outs.append((scores.softmax(0)[..., None] * v).sum(0))
        lses.append(scores.logsumexp(0))
    return torch.stack(outs).float(), torch.stack(lses).float()


def attend(backend, step, chosen, scale):
    parts = parts_of(step)
    options = {"scale": scale, "in_window": step.layer.window > 0}
    return backend.sparse_attention(step.batch, parts[0], parts[-1], step.q, chosen, **options)

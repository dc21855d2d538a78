import numpy as np
import pytest
import torch
from parameters import slow

from warmturn.core.step import Capture, Span
from warmturn.ops.batch import Batch
from warmturn.ops.memory import Memory
from warmturn.ops.reference import recurrent
from warmturn.ops.reference.recurrent import Gates

SLOTS = 32


@pytest.fixture(params=[0, 1, *slow(*range(2, 6))])
def batch(request, monkeypatch):
    seed = request.param
    if seed % 2:
        monkeypatch.setattr(recurrent, "_IN_PLACE_BYTES", 0)
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    slots, spans, table = rng.permutation(SLOTS).tolist(), [], np.zeros((0, 1), np.int64)
    for count in rng.permutation([1, 1, 1, 2, 7, recurrent.CHUNK + 1, 100]).tolist():
        start = int(rng.integers(50))
        inside = sorted(rng.permutation(range(start + 1, start + count))[: rng.integers(4)])
        captures = tuple(Capture(int(position), slots.pop()) for position in inside)
        spans.append(
            Span(start, np.zeros(count, np.int32), 0, slots.pop(), table, table, 0, captures)
        )
    return Batch(spans, Memory(4, {}, {}), torch.device("cpu"))


def pool(batch, *shape):
    states = torch.full((SLOTS, 2, *shape), torch.nan)[:, 1]
    for span in batch.spans:
        states[span.slot] = torch.randn(shape)
    return states


def token_loop(batch, states, advance):
    """Return the outputs and the final pool, computed one token at a time in float64."""
    states, outputs = states.double(), []
    for row, span in batch:
        captures = dict(span.captures)
        for offset in range(len(span.tokens)):
            states[span.slot], out = advance(states[span.slot], row + offset)
            outputs.append(out)
            if (position := span.start + offset + 1) in captures:
                states[captures[position]] = states[span.slot]
    return torch.stack(outputs).float(), states.float()


def count(batch):
    return sum(len(span.tokens) for span in batch.spans)


@pytest.mark.parametrize("width", [2, 4])
def test_conv_matches_the_token_loop(backend, batch, width):
    x, taps, bias = torch.randn(count(batch), 6), torch.randn(width, 6), torch.randn(6)
    states = pool(batch, width - 1, 6)

    def advance(state, row):
        inputs = torch.cat([state, x[row, None]])
        return inputs[1:], (inputs * taps).sum(0) + bias

    expected = token_loop(batch, states, advance)
    out = backend.conv(batch, states, x, taps, bias)
    torch.testing.assert_close((out, states), expected, equal_nan=True)


@pytest.mark.parametrize(("delta", "by_channel"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("case", ["usual", "strong decay", "one key and no decay"])
def test_scan_matches_the_token_loop(backend, batch, delta, by_channel, case):
    tokens = count(batch)
    width = 32 if batch.spans[0].start % 2 else 5  # whole vectors take another path
    q, k = torch.nn.functional.normalize(torch.randn(2, tokens, 2, 8), dim=-1)
    v, log_decay, beta = (
        torch.randn(tokens, 4, width),
        -0.2 * torch.rand((tokens, 4, 8) if by_channel else (tokens, 4)),
        torch.rand(tokens, 4),
    )
    if case == "strong decay":
        log_decay[torch.rand(log_decay.shape) < 0.1] = -1e5
        log_decay[:, 0] = -40
    elif case != "usual":
        k, log_decay, beta = k[:1].expand_as(k), log_decay * 0, 1 - beta / 100
    states = pool(batch, 4, 8, width)

    def advance(state, row):
        query, key = (x[row].repeat_interleave(2, 0)[..., None] for x in (q, k))
        state = state * log_decay[row].exp().view(4, -1, 1)
        update = beta[row, :, None] * (v[row] - (key * state).sum(1)) if delta else v[row]
        state = state + key * update[:, None]
        return state, (query * state).sum(1)

    expected = token_loop(batch, states, advance)
    scan = backend.channel_scan if by_channel else backend.scan
    out = scan(batch, states, q, k, v, Gates(log_decay, beta if delta else None))
    torch.testing.assert_close((out, states), expected, atol=2e-5, rtol=1e-5, equal_nan=True)

"""The sampler of a GPU, against the row-by-row definition."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from warmturn.core.request import Sampling
from warmturn.core.step import StepOutput
from warmturn.runner.readback import Readback
from warmturn.runner.sampler import Sampler
from warmturn.runner.sampling.batched import BatchSamples
from warmturn.runner.sampling.by_row import RowSamples
from warmturn.runner.sampling.work import Choice, Scoring, Work

pytestmark = pytest.mark.gpu

CPU = torch.device("cpu")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
VOCAB = 1501
OPTIONS = {
    "temperature": [0, 0.6, 1.5],
    "top_k": [1, 5, 40, 1200, 9999],
    "top_p": [0, 0.3, 0.9],
    "min_p": [0.02, 0.4, 1],
    "presence_penalty": [-2, 1.5],
    "frequency_penalty": [-1, 0.5],
    "repetition_penalty": [0.5, 2],
    "logit_bias": [{3: 4.0, VOCAB - 1: 6.0}, {0: -100.0}],
    "logprobs": [0, 3],
    "min_tokens": [2, 5],
    "ignored_end_tokens": [frozenset({1, 2})],
}
EVERYTHING = {
    "min_p": 0.01,
    "presence_penalty": 1,
    "repetition_penalty": 2,
    "logit_bias": {1: 1.0},
    "logprobs": 2,
    "min_tokens": 9,
    "stop_tokens": frozenset({0}),
}


def any_sampling(rng):
    fields = {
        name: values[rng.integers(len(values))]
        for name, values in OPTIONS.items()
        if rng.random() < 0.4
    }
    stop_tokens = frozenset({0, 1, VOCAB + 5})
    return Sampling(seed=int(rng.integers(1000)), stop_tokens=stop_tokens, **fields)


def any_logits(rng, rows, vocab=VOCAB):
    """A few tokens are likely in every row, so replies repeat them, and the penalties matter."""
    logits = rng.normal(0, 2, (rows, vocab))
    logits[:, :6] += 7
    return torch.from_numpy(logits).float()


def sampler(sampling, device=CPU):
    return Sampler(sampling, np.array([2, 4, 4, 700], np.int32), device)


def read(samples):
    output = StepOutput()
    samples.read(output)
    return output


def assert_same(output, wanted):
    assert output.sampling_errors == wanted.sampling_errors
    assert output.tokens.keys() == wanted.tokens.keys()
    for key, tokens in wanted.tokens.items():
        for got, token in zip(output.tokens[key], tokens, strict=True):
            assert (got.id, got.rank) == (token.id, token.rank)
            assert got.logprob == pytest.approx(token.logprob, abs=1e-4)
            assert dict(got.top) == pytest.approx(dict(token.top), abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_options_gives_what_the_definition_gives(seed):
    rng = np.random.default_rng(seed)
    settings = [any_sampling(rng) for _ in range(24)]
    by_row = [sampler(sampling) for sampling in settings]
    batched = [sampler(sampling, DEVICE) for sampling in settings]
    accepted = 0
    for _ in range(6):
        choices, rows = [], 0
        for index in rng.permutation(24)[:20].tolist():
            masks = [None, None, None, rng.bytes(100), b"\x03"]
            mask = masks[rng.integers(len(masks))]
            drafts = [] if mask else rng.integers(6, size=rng.integers(3)).tolist()
            choices.append(Choice(index, by_row[index], rows, drafts, mask))
            rows += len(drafts) + 1
        scorings = [Scoring(99, rows, rng.integers(VOCAB, size=3), seed)]
        logits = any_logits(rng, rows + 3)
        wanted = read(RowSamples(Work(logits, None, choices, scorings)))
        choices = [choice._replace(sampler=batched[choice.sequence_id]) for choice in choices]
        on_device = logits.to(DEVICE, copy=True)
        assert_same(read(BatchSamples(Work(on_device, None, choices, scorings))), wanted)
        assert on_device.cpu().equal(logits)
        accepted += sum(len(wanted.tokens[choice.sequence_id]) - 1 for choice in choices)
    assert accepted


def test_a_seeds_tokens_depend_neither_on_the_batch_nor_on_when_they_are_read():
    rng = np.random.default_rng(0)
    settings = [any_sampling(rng) for _ in range(12)]
    # As in bfloat16, many logits are equal.
    steps = [any_logits(rng, 12).round().to(DEVICE) for _ in range(5)]
    alone = {}
    for index, sampling in enumerate(settings):
        choices = [Choice(index, sampler(sampling), 0)]
        outputs = [read(BatchSamples(Work(step[index, None], None, choices))) for step in steps]
        alone[index] = [output.tokens[index][0].id for output in outputs]

    choices = [Choice(index, sampler(sampling), index) for index, sampling in enumerate(settings)]
    ahead = [choice._replace(placeholder=-1 - choice.row) for choice in choices]
    outputs = []
    unread = BatchSamples(Work(steps[0], None, choices))
    for step in steps[1:]:
        following = BatchSamples(Work(step, unread.ids, ahead))
        outputs.append(read(unread))
        unread = following
    outputs.append(read(unread))
    assert {index: [out.tokens[index][0].id for out in outputs] for index in alone} == alone


@pytest.mark.parametrize("fields", [{"temperature": 0}, {}, {"top_k": 5}, {"top_p": 0.5}])
def test_a_bad_row_fails_only_its_own_sequence(fields):
    logits = any_logits(np.random.default_rng(0), 7)
    logits[0, 9] = logits[5, 9] = torch.nan
    logits[1, 9] = torch.inf
    logits[2] = -torch.inf

    def work(device):
        sampling = Sampling(seed=1, **fields, **EVERYTHING)
        choices = [Choice(row, sampler(sampling), row) for row in range(5)]
        choices[3] = choices[3]._replace(mask=bytes(200))
        scorings = [Scoring(row, row, np.array([4]), 1) for row in (5, 6)]
        return Work(logits.to(device), None, choices, scorings)

    samples = BatchSamples(work(DEVICE))
    output = read(samples)
    assert_same(output, read(RowSamples(work(CPU))))
    assert list(output.tokens) == [4, 6] and "no next token" in output.sampling_errors[3]
    assert all(0 <= token < VOCAB for token in samples.ids.tolist())


@pytest.mark.parametrize("samples", [BatchSamples, RowSamples])
def test_a_stop_token_outside_the_vocabulary_bans_nothing_in_any_row(samples):
    work = Work(torch.arange(4.0, device=DEVICE).repeat(2, 1))
    for row, stop_tokens in enumerate([(), (-1, 7, 2**63)]):
        sampling = Sampling(temperature=0, min_tokens=1, stop_tokens=frozenset(stop_tokens))
        work.choices.append(Choice(row, Sampler(sampling, np.array([1]), DEVICE), row))
    output = StepOutput()
    samples(work).read(output)
    assert [output.tokens[row][0].id for row in (0, 1)] == [3, 3]


def test_a_step_without_logits_has_nothing_to_read():
    assert read(BatchSamples(Work(torch.empty(0, VOCAB, device=DEVICE)))) == StepOutput()


def every_variant(logits):
    cuts = [{"temperature": 0}, {}, {"top_k": 5}, {"top_p": 0.5}]
    work = Work(logits, fed=torch.zeros(1, dtype=torch.int64, device=logits.device))
    for row in range(len(logits) - 1):
        sampling = Sampling(seed=row, **cuts[row % 4], **EVERYTHING)
        work.choices.append(Choice(row, sampler(sampling), row, mask=b"\xfe", placeholder=-1))
    work.scorings.append(Scoring(-1, len(logits) - 1, np.array([4]), 1))
    return work


def test_the_operations_do_not_grow_with_the_batch_and_none_reads_a_value(monkeypatch):
    class Count(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.calls += 1
            return operator(*args, **(kwargs or {}))

    monkeypatch.setattr(Readback, "wait", None)
    counts = []
    for rows in (5, 65):
        work = every_variant(torch.empty(rows, 248_320, device="meta"))  # which has no values
        with Count() as count:
            BatchSamples(work)
        counts.append(count.calls)
    assert counts[0] == counts[1]


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
def test_a_published_vocabulary_is_sampled_without_a_sync():
    logits = any_logits(np.random.default_rng(0), 65, vocab=248_320)
    logits[:, 6:60] += 16  # in the flat tail, the two devices' rounding could decide a draw
    work = every_variant(logits.to(DEVICE))
    torch.cuda.set_sync_debug_mode("error")
    try:
        samples = BatchSamples(work)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    on_host = BatchSamples(every_variant(logits))
    assert_same(read(samples), read(on_host))

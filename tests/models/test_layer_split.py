"""Ranks that split the layers give one rank's logits, with a share of its work and of its state."""

from functools import cache

import numpy as np
import pytest
import tiny
import torch
from split_ranks import PAGE, SplitDriver, load, saved

from warmturn.core.step import Capture

TOLERANCE = 1e-4


@cache
def split(family, ranks, kernels="auto", **options):
    return load(saved(family)[1], ranks, kernels=kernels, **options)


def words(count, seed):
    return np.random.default_rng(seed).integers(3, 128, count)


def mixed_steps(driver):
    """Yield a text, a span and its logits, for every kind of span beside every other."""
    first, second, third = (driver.open(words(90, seed)) for seed in range(3))
    fork = driver.open(first.tokens)
    capture = Capture(50, fork.slot)
    steps = [
        [(first, 0, 37, 1), (second, 0, 3, 1)],  # a prefill that is shorter than the ranks
        [(second, 3, 4, 1), (first, 37, 70, 0, (capture,)), (third, 0, 41, 41)],  # scoring
        [(first, 70, 71, 1), (second, 4, 9, 5), (third, 41, 42, 1)],  # decodes and drafts
        [(second, 9, 60, 20), (first, 71, 72, 1), (third, 42, 63, 1), (fork, 50, 69, 2)],
        [(first, 72, 73, 1), (second, 60, 61, 1), (third, 63, 64, 1), (fork, 69, 70, 1)],
    ]
    for number, step in enumerate(steps):
        if number == 3:  # the fork resumes from the capture, and shares the pages before it
            block = capture.position // PAGE
            for own, shared in ((fork.full, first.full), (fork.window, first.window)):
                own[:block] = shared[:block]
                for pool in driver.pools:
                    pool.clone(shared[block], own[block])
        spans = [
            text.span(start, end, logits, captures=captures[0] if captures else ())
            for text, start, end, logits, *captures in step
        ]
        yield from zip((text for text, *_ in step), spans, driver.run(*spans), strict=True)


def assert_matches_transformers(family, models):
    hf_model, _ = saved(family)
    expected = cache(lambda text: tiny.oracle(hf_model, text.tokens))
    for text, span, logits in mixed_steps(SplitDriver(models)):
        wanted = expected(text)[span.end - span.logits : span.end]
        torch.testing.assert_close(logits, wanted, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("family", ["lara_mini"])
@pytest.mark.parametrize("ranks,kernels", [(2, "auto"), (4, "torch")])
def test_ranks_give_the_logits_of_transformers(family, ranks, kernels):
    assert_matches_transformers(family, split(family, ranks, kernels))

"""Estimates a long text's count of tokens from samples, which is far quicker than encoding it."""

import random
from typing import Any, NamedTuple

import numpy as np

_SAMPLES = 64
_SAMPLE_CHARACTERS = 384
# This many more characters are encoded on either side of a sample. Their tokens are not counted.
_MARGIN = 64


class TokenEstimate(NamedTuple):
    likely: float
    low: float  # as if the densest quarter of the samples had no tokens


def estimate_tokens(backend: Any, text: str) -> TokenEstimate:
    """Estimate how many tokens `backend` makes of `text`, which must be longer than a sample."""
    width = _SAMPLE_CHARACTERS + 2 * _MARGIN
    # The places are random, because evenly spaced ones could coincide with a pattern in the text.
    starts = random.Random(len(text)).choices(range(len(text) - width), k=_SAMPLES)
    samples = "".join(text[start : start + width] for start in starts)
    (encoding,) = backend.encode_batch([samples], add_special_tokens=False)
    token_ends = np.sort([end for _, end in encoding.offsets])
    counted_from = np.arange(_SAMPLES) * width + _MARGIN
    counted_until = counted_from + _SAMPLE_CHARACTERS
    counts = token_ends.searchsorted(counted_until) - token_ends.searchsorted(counted_from)
    ascending = sorted(counts.tolist())
    scale = len(text) / (_SAMPLES * _SAMPLE_CHARACTERS)
    return TokenEstimate(
        likely=sum(ascending) * scale, low=sum(ascending[: _SAMPLES * 3 // 4]) * scale
    )

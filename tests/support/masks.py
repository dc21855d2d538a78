"""Follows a reply's constraint without a model."""

from dataclasses import replace

import numpy as np
import torch
from serving import END

from warmturn.core.request import Token
from warmturn.runner.sampler import Sampler


def allows(sampling, ids):
    constraint = sampling.constraint()
    for token in [*ids, END]:
        if not constraint.mask()[token // 8] >> token % 8 & 1:
            return False
        constraint.accept(token)
    return True


def allows_text(model, sampling, text):
    return allows(sampling, model.tokenizer.encode(text).tokens.tolist())


def random_reply(model, sampling, seed, reader=None):
    """Draw a reply from random logits, which lean towards the markers of reasoning."""
    hf_tokenizer = model.tokenizer.hf_tokenizer
    markers = ("<think>", "</think>", "<|end|>", "<|channel>", "<channel|>", "[THINK]", "[/THINK]")
    leaning = [token for token in map(hf_tokenizer.get_vocab().get, markers) if token]
    sampler = Sampler(replace(sampling, seed=seed), np.zeros(1), torch.device("cpu"))
    constraint = sampling.constraint() if sampling.constraint else None
    generator = torch.Generator().manual_seed(seed)
    ids = []
    while model.end_tokens.isdisjoint(ids[-1:]):
        logits = torch.randn(len(hf_tokenizer), generator=generator)
        logits[leaning] += 5
        ids.append(sampler.choose(logits, constraint and constraint.mask()).id)
        if constraint:
            constraint.accept(ids[-1])
        if reader:
            reader.push(Token(ids[-1]))
        assert len(ids) < 2000
    return b"".join(map(model.tokenizer.token_bytes, ids[:-1])).decode()

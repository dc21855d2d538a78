"""Reads the recorded conversations, and packs them into batches."""

import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor


class Rows(NamedTuple):
    """Conversations, end to end. A row pairs a token with the hidden states of the one before."""

    positions: Tensor  # each conversation's first row is at 1
    tokens: Tensor
    states_before: Tensor  # the tapped layers' outputs side by side, each after an RMS norm
    states: Tensor  # the same, of the row's own token
    # The model's likeliest next tokens, and their chances. These are 0 within a given prompt.
    labels: Tensor
    chances: Tensor

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    @property
    def has_labels(self) -> Tensor:
        return self.chances[:, 0] > 0


def read_conversations(paths: Iterable[Path]) -> list[Rows]:
    """Return each conversation in these files. The tensors are mapped, and not read."""
    conversations = []
    for path in paths:
        shard = load_file(path)
        lengths = shard["lengths"].tolist()
        fields = (shard[name].split(lengths) for name in ("tokens", "states", "labels", "chances"))
        for tokens, states, labels, chances in zip(*fields, strict=True):
            positions = torch.arange(1, len(tokens))
            rows = Rows(positions, tokens[1:], states[:-1], states[1:], labels[1:], chances[1:])
            conversations.append(rows)
    return conversations


def grouped(conversations: Sequence[Rows], size: int, seed: int) -> Iterator[list[Rows]]:
    """Yield the conversations in a random order, in groups of at least `size` rows but the last."""
    group: list[Rows] = []
    for conversation in random.Random(seed).sample(conversations, len(conversations)):
        if sum(len(rows.tokens) for rows in group) >= size:
            yield group
            group = []
        group.append(conversation)
    yield group


def label_shares(conversations: Sequence[Rows], vocabulary: int) -> Tensor:
    """Return each token's share of all that the model would have written."""
    labels = torch.cat([rows.labels for rows in conversations]).flatten()
    chances = torch.cat([rows.chances for rows in conversations]).flatten()
    totals = torch.bincount(labels, chances.double(), minlength=vocabulary)
    return (totals / totals.sum()).float()

"""Starts a head's context heads off as induction heads, which take much text to arise unaided.

An induction head finds earlier places where the newest token occurred, and proposes what came next.
A row has a token, and the hidden state of the token before. So a query is made from the first, and
a key from the second.
"""

import torch
from torch import Tensor

from benchmarks.eagle.head import Head

_MATCH_SCORE = 9.0  # of a query with a key of the same token
_COPY_GAIN = 0.7


@torch.no_grad()
def teach_copying(head: Head, tokens: Tensor, states: Tensor) -> None:
    """Change a new head's weights. `states` are the tapped hidden states of `tokens`."""
    shape = head.shape
    dim = shape.head_dim
    # Tokens are matched in the channels that the rotary embedding turns slowly.
    channels = torch.arange(dim).view(2, -1)[:, dim // 8 :].flatten()
    matched = torch.arange(len(channels))
    embeddings = head.embeddings[tokens]

    # The first tap is an early layer, from which the token can be read. Put it in the residual.
    first_tap = states[:, : shape.width] @ head.tap_whiteners[0]
    head.fc.weight[matched] = 0
    head.fc.weight[matched, : shape.width] = _regression(first_tap, embeddings[:, matched])

    queries, keys, values = head.qkv.weight.unflatten(0, (3, -1, dim))
    gain = (_MATCH_SCORE * dim**0.5 / len(channels)) ** 0.5
    queries[:, channels, matched] += gain
    keys[:, channels, shape.passed_width + matched] += gain

    # The values carry the embedding, and the output turns it into that token's logit.
    copied = shape.context_heads * dim
    values.flatten(0, 1).diagonal().add_(1)
    to_logit = _regression(embeddings[:, :copied], head.unembeddings[tokens])
    head.out.weight[:, -copied:] = to_logit * (_COPY_GAIN * copied**0.5 / to_logit.norm())


def _regression(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Return the weight of the linear layer that best maps the rows, with a little ridge."""
    ridge = 0.01 * len(inputs) * torch.eye(inputs.shape[1])
    weight: Tensor = torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ outputs).T
    return weight

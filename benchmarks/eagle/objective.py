"""The loss: a head drafts a few tokens from every row, and is compared with the model."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.eagle.corpus import Rows
from benchmarks.eagle.head import Head, Keys

DEPTH = 3  # how many drafts in a row are trained
_DEEPER_SHARE = 0.4  # of the right first drafts, the share that training follows further
_LABEL_POWER = 1.5  # sharpens the labels, since only the likeliest token is ever drafted
_STATE_WEIGHT = 2.0
_LEAST_CHANCE = 0.05  # a label with this chance is always among the candidates
_CANDIDATE_BOOST = 6000  # a token with a share of 1 in this many is always among them too
_LEAST_INCLUSION = 0.005


class Drafts(NamedTuple):
    """One round of drafts."""

    rows: Tensor  # the rows whose labels they should match
    hidden: Tensor
    logits: Tensor  # of the candidates
    right: Tensor


def draft_rounds(
    head: Head, batch: Rows, candidates: Tensor, offsets: Tensor, deeper_share: float = 1.0
) -> Iterator[Drafts]:
    """Draft from each row that has labels, as a server would, and go on from the right drafts.

    Only the token ids in `candidates` can be drafted, and `offsets` are added to their logits.
    """
    unembeddings = head.unembeddings[candidates]
    hidden = F.linear(batch.states_before.float(), head.fc_weight())
    residual, queries, history = head.begin(batch.tokens, hidden, batch.positions)
    rows = batch.has_labels.nonzero()[:, 0]
    residual = residual[rows]
    queries = queries[:, rows]
    has_next = F.pad((batch.has_labels & (batch.positions > 1))[1:], (0, 1))
    drafted: list[Keys] = []
    for depth in range(DEPTH):
        attended = _attend(queries, rows - depth, history, drafted, batch.positions)
        hidden = head.finish(batch.tokens[rows], residual, attended)
        logits = F.linear(head.readout(hidden), unembeddings, offsets)
        right = candidates[logits.max(1).indices] == batch.labels[rows, 0]
        yield Drafts(rows, hidden, logits, right)

        goes_on = right & has_next[rows]
        if depth == 0:
            goes_on &= torch.rand(len(rows)) < deeper_share
        if depth == DEPTH - 1 or not goes_on.any():
            return
        rows = rows[goes_on] + 1
        residual, queries, keys = head.begin(
            batch.tokens[rows], hidden[goes_on], batch.positions[rows]
        )
        drafted = [*(earlier.take(goes_on) for earlier in drafted), keys]


def _attend(
    queries: Tensor, origins: Tensor, history: Keys, drafted: list[Keys], positions: Tensor
) -> Tensor:
    """Attend to the history up to the row that each draft began at, and to its own drafts."""
    starts = (positions == 1).nonzero()[:, 0]
    bounds = F.pad(starts, (0, 1), value=len(positions))
    lengths = bounds.diff().tolist()
    counts = torch.searchsorted(origins, bounds).diff().tolist()
    # Each of these has one piece for each conversation.
    keys = [history.keys.split(lengths, 1), *(own.keys.split(counts, 1) for own in drafted)]
    values = [history.values.split(lengths, 1), *(own.values.split(counts, 1) for own in drafted)]
    seen = positions[origins].split(counts)
    outputs = []
    for index, query in enumerate(queries.split(counts, 1)):
        own = [torch.eye(counts[index], dtype=torch.bool)] * len(drafted)
        mask = torch.cat([torch.arange(lengths[index]) < seen[index][:, None], *own], 1)
        key = torch.cat([pieces[index] for pieces in keys], 1)
        value = torch.cat([pieces[index] for pieces in values], 1)
        outputs.append(F.scaled_dot_product_attention(query[None], key[None], value[None], mask)[0])
    return torch.cat(outputs, 1)


class Objective(nn.Module):
    """Cross-entropy with the model's labels, and the error of a guess at its last hidden state.

    The second gives far more to learn from each token. Its read-out is owned here, and not saved.
    """

    def __init__(self, shares: Tensor, last_states: Tensor) -> None:
        super().__init__()
        self._inclusion = (shares * _CANDIDATE_BOOST).clamp(_LEAST_INCLUSION, 1)
        self._deviation, self._mean = torch.std_mean(last_states, 0)
        width = len(self._mean)
        self.state_readout = nn.Linear(width, width, bias=False)

    def forward(self, head: Head, batch: Rows) -> Tensor:
        candidates, offsets = self._draw_candidates(batch)
        columns = torch.full((len(self._inclusion),), -1)
        columns[candidates] = torch.arange(len(candidates))
        losses = []
        for drafts in draft_rounds(head, batch, candidates, offsets, _DEEPER_SHARE):
            labels = columns[batch.labels[drafts.rows]]
            chances = batch.chances[drafts.rows].float()
            weights = F.normalize((chances**_LABEL_POWER) * (labels >= 0), p=1, dim=1)
            log_chances = drafts.logits.log_softmax(1).gather(1, labels.clamp(min=0))
            losses.append(-(weights * log_chances).sum())

            last_states = batch.states[drafts.rows, -len(self._mean) :]
            wanted = (last_states - self._mean) / self._deviation
            errors = (self.state_readout(drafts.hidden) - wanted).square().mean(1)
            losses.append(_STATE_WEIGHT * errors.sum())
        return torch.stack(losses).sum() / batch.has_labels.sum()

    def _draw_candidates(self, batch: Rows) -> tuple[Tensor, Tensor]:
        """Return a sample of the vocabulary, and offsets that make each stand for those left out.

        A softmax over the whole vocabulary would cost more than the rest of the head.
        """
        inclusion = self._inclusion.clone()
        inclusion[batch.labels[batch.chances >= _LEAST_CHANCE]] = 1
        candidates = torch.bernoulli(inclusion).nonzero()[:, 0]
        return candidates, -inclusion[candidates].log()


@torch.no_grad()
def acceptance(head: Head, batches: list[Rows], vocabulary: Tensor) -> list[float]:
    """Return the share of drafts that are right at each depth, given that those before were."""
    right = torch.zeros(DEPTH)
    drafted = torch.zeros(DEPTH)
    for batch in batches:
        rounds = draft_rounds(head, batch, vocabulary, torch.zeros(len(vocabulary)))
        for depth, drafts in enumerate(rounds):
            right[depth] += drafts.right.sum()
            drafted[depth] += len(drafts.right)
    return (right / drafted.clamp(min=1)).tolist()

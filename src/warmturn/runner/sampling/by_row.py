"""Samples and scores one row after another, which is the fastest way on a CPU."""

import logging

import torch
from torch import Tensor

from warmturn.core.step import StepOutput
from warmturn.errors import describe
from warmturn.runner.readback import Moment
from warmturn.runner.sampling.work import Choice, Scoring, Work
from warmturn.runner.scoring import score

log = logging.getLogger(__name__)


class RowSamples:
    """`Samples` that are complete as soon as they are made. An error fails one sequence alone."""

    def __init__(self, work: Work) -> None:
        logits = work.logits
        self._device = logits.device
        self._ids = [0] * len(logits)
        self._results = StepOutput()
        for choice in work.choices:
            self._choose(choice, logits)
        for scoring in work.scorings:
            self._score(scoring, logits)
        if len(logits) and not work.choices:
            logits[0, 0].item()  # wait for the device as a choice does, so that `ended` is true
        self.ended = Moment(self._device)

    @property
    def ids(self) -> Tensor:
        return torch.tensor(self._ids, dtype=torch.int64, device=self._device)

    def read(self, output: StepOutput) -> None:
        output.tokens.update(self._results.tokens)
        output.sampling_errors.update(self._results.sampling_errors)

    def _choose(self, choice: Choice, logits: Tensor) -> None:
        for row, draft in enumerate([*choice.drafts, None], choice.row):
            try:
                token = choice.sampler.choose(logits[row], choice.mask)
            except Exception as error:
                log.exception("sampling failed")
                self._results.sampling_errors[choice.sequence_id] = describe(error)
                return
            self._ids[row] = token.id
            self._results.tokens.setdefault(choice.sequence_id, []).append(token)
            if token.id != draft:
                return

    def _score(self, scoring: Scoring, logits: Tensor) -> None:
        sequence_id, row, tokens, alternatives = scoring
        rows = logits[row : row + len(tokens)]
        try:
            self._results.tokens[sequence_id] = score(rows, tokens, alternatives)
        except Exception as error:
            log.exception("scoring failed")
            self._results.sampling_errors[sequence_id] = describe(error)

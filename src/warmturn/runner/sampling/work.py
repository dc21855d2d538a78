"""What a step wants from its logits, and what it gets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from warmturn.core.spec import Tokens
from warmturn.core.step import StepOutput
from warmturn.runner.readback import Moment
from warmturn.runner.sampler import Sampler


class Choice(NamedTuple):
    """Choose a reply's token from `row`, and from each later row while they equal the drafts."""

    sequence_id: int
    sampler: Sampler
    row: int
    drafts: Sequence[int] = ()
    mask: bytes | None = None  # what its grammar allows. Such a choice has no drafts.
    # Stands for the reply's last token, if that is in `Work.fed` and has not been read yet.
    placeholder: int | None = None


class Scoring(NamedTuple):
    """Give the log probabilities of a prompt's tokens, each under its own row from `row` on."""

    sequence_id: int
    row: int
    tokens: Tokens
    alternatives: int


@dataclass
class Work:
    """All that one call wants from one tensor of logits, which stays unchanged."""

    logits: Tensor  # float32, [rows, vocab]
    fed: Tensor | None = None  # the `Samples.ids` of the step before
    choices: list[Choice] = field(default_factory=list)
    scorings: list[Scoring] = field(default_factory=list)


class Samples(Protocol):
    """The results of some `Work`, which the device may still be computing."""

    ended: Moment  # when the device is done with it

    @property
    def ids(self) -> Tensor:
        """An int64 token for each row, on the device. A row that has failed gets any valid one."""

    def read(self, output: StepOutput) -> None:
        """Wait for the device, and add each sequence's tokens or its error to `output`.

        Call it once, and on the steps in their order.
        """

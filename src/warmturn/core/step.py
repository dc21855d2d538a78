"""What goes into `ModelRunner.execute`, and what comes out.

All of it is plain data that can be pickled, so the runner could live in another process. Sequences
are named by id. Nothing here is changed once it has been sent.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from warmturn.core.blend import Piece
from warmturn.core.commands import Command
from warmturn.core.images import Features
from warmturn.core.request import Sampling, Token
from warmturn.core.spec import PageTable, StateClass, Tokens


class Capture(NamedTuple):
    """Leave in `slot` the recurrent state after the sequence's first `position` tokens."""

    position: int
    slot: int


class ReusedPiece(NamedTuple):
    """A piece of a blended prompt, and where its KV lies."""

    piece: Piece
    table: PageTable  # the block table of its chunk
    offset: int  # the position of its first token in that chunk


class ImageRun(NamedTuple):
    """Consecutive tokens of a span, in whose place the model reads an image's features."""

    start: int  # the position of the first
    features: Features  # a row for each
    first: int = 0  # how many of the image's features come before them
    grid: tuple[int, int] | None = None  # as in `PlacedImage`
    # Whether each attends to all the later ones. They then reach to the end of the image's run.
    is_bidirectional: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.features)


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens of one sequence: a prefill chunk, or a decode's token and its drafts."""

    start: int
    # A decode that is planned while the step before it runs has a placeholder for its token:
    # -1 - i stands for the token that is sampled from row i of that step's logits.
    tokens: Tokens
    # How many of the last tokens need logits.
    logits: int
    # The slot that holds the recurrent state at `start`. The forward pass updates it in place.
    slot: int
    # The block table of full KV. Row 0 is the block of position 0, and the rows reach `end`.
    full: PageTable
    # The block table of window KV. Row 0 is the block of `window_start`, and window layers see
    # nothing before that position.
    window: PageTable
    window_start: int
    # In ascending order, strictly between `start` and `end`.
    captures: tuple[Capture, ...] = ()
    # Full KV before this position came from the cache: it is read, and never overwritten.
    full_kept: int = 0
    # Whole pieces among its tokens, in order. The runner turns such a span into plain ones.
    pieces: tuple[ReusedPiece, ...] = ()
    images: tuple[ImageRun, ...] = ()  # in order
    # What the images that end before the span add to its rotary positions. It is never positive.
    rotary_shift: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def has_placeholder(self) -> bool:
        return bool(self.tokens[0] < 0)

    @property
    def drafts(self) -> list[int]:
        """The tokens after the first one that needs logits, unless the span is being scored."""
        drafts: list[int] = self.tokens[len(self.tokens) - self.logits + 1 :].tolist()
        return drafts


class LogitsUse(Enum):
    """What the runner does with a span's logits."""

    # Choose a token from each row in turn, for as long as the chosen tokens equal the drafts.
    SAMPLE = auto()
    # Keep them. The reply follows a grammar, so each row is sampled when its mask is sent.
    HOLD = auto()
    # Give the log probability of the prompt's token that follows each row.
    SCORE = auto()
    # Fail the forward pass unless they are finite. The engine's health probe asks for this.
    CHECK = auto()


class BatchEntry(NamedTuple):
    """One sequence's part of a forward pass."""

    sequence_id: int
    span: Span
    use: LogitsUse = LogitsUse.SAMPLE
    # A slot for the recurrent state from before the pass, if the span has drafts or is planned
    # ahead. In a deferred batch these slots are consecutive, and lie after all other slots.
    backup_slot: int | None = None


class NewSequence(NamedTuple):
    """What the runner needs to sample a sequence's tokens. `sampling` has no constraint."""

    sequence_id: int
    sampling: Sampling
    prompt: Tokens


class DraftRoom(NamedTuple):
    """Room for so many drafts after a decode."""

    span: Span  # the decode's one-token span, with block tables that reach past the drafts
    drafts: int
    backup_slot: int | None  # as in `BatchEntry`
    # A trained drafter stops once its confidence in all of its drafts together is below this.
    least_confidence: float = 0.0


class KeptTokens(NamedTuple):
    """How many tokens of a span with drafts stand, and any snapshot to take among them."""

    tokens: int
    captures: tuple[Capture, ...] = ()  # as in `Span`. The span's backup slot may be used.


@dataclass(frozen=True, slots=True)
class StepInput:
    """One call's work. Every part is optional, and the parts are done in this order.

    A plain step is one call, with `commands` and `batch`. Speculation adds a call for drafts before
    it, and one for rollbacks after it. A grammar adds a call for each mask that was not ready then.
    """

    commands: Sequence[Command] = ()
    # Whether background writes should leave the CPU to the model.
    throttle_writes: bool = False
    added: Sequence[NewSequence] = ()
    removed: Sequence[int] = ()  # the ids of sequences that have ended
    # Have the draft network fill each of these.
    draft_requests: Sequence[DraftRoom] = ()
    batch: Sequence[BatchEntry] = ()
    # Do not wait for the batch, which has no drafts. `ModelRunner.collect` returns what came of it.
    defer: bool = False
    # The sequences in a deferred batch whose backups are wanted only if their placeholders turn out
    # to be stop tokens.
    back_up_at_stop: frozenset[int] = frozenset()
    # By sequence id: the tokens that its grammar allows next, for its next row of held logits.
    masks: Mapping[int, bytes] = field(default_factory=dict)
    # By sequence id: what to keep of its span in the last batch, if that must be done again.
    rollbacks: Mapping[int, KeptTokens] = field(default_factory=dict)


@dataclass(slots=True)
class StepOutput:
    """What came of one call. The runner fills it."""

    # By sequence id: the tokens that were chosen or scored, and the error that stopped that.
    tokens: dict[int, list[Token]] = field(default_factory=dict)
    sampling_errors: dict[int, str] = field(default_factory=dict)
    drafts: list[list[int]] = field(default_factory=list)  # one list for each draft request
    # The error that the model raised. The recurrent state of the call's spans is then unreliable.
    failure: str | None = None
    # How long the batch took, and the part of that in which the draft network read its tokens.
    seconds: float = 0.0
    drafter_seconds: float = 0.0
    # The state that `layer_split` has broadcast for this call's batch, in bytes.
    broadcast_bytes: Counter[StateClass] = field(default_factory=Counter)

"""Hands each sampled token to its request's listener, and notices when a reply ends."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from warmturn.core.ledger import Ledger
from warmturn.core.request import Constraint, FinishReason, Request, Token
from warmturn.core.step import LogitsUse, NewSequence, Span, StepOutput
from warmturn.engine.runner_client import RunnerClient
from warmturn.errors import RunnerError
from warmturn.scheduler import Scheduled, Sequence

# Why a reply ends: normally, or with an error.
Ending = FinishReason | Exception


@dataclass(eq=False)
class _Reply:
    request: Request
    sequence: Sequence
    started: bool = False  # it has been scheduled, and the runner has been told about it
    constraint: Constraint | None = None


class Replies:
    """Owns each request's listener and grammar, and the list of replies that have just ended.

    The step loop never waits for a grammar. If a reply's mask is not ready when its logits are, the
    runner holds the logits, and the reply is left out of the steps until the mask comes.
    """

    def __init__(self, runner: RunnerClient, ledger: Ledger, wake: Callable[[], object]) -> None:
        """`wake` is called, from any thread, when a mask that was late is ready."""
        self._runner = runner
        self._ledger = ledger
        self._wake = wake
        self.sequences: dict[Request, Sequence] = {}
        self._replies: dict[Sequence, _Reply] = {}
        self._awaiting_mask: dict[_Reply, None] = {}
        self._endings: dict[Sequence, Ending] = {}
        self._call_boundaries: dict[Sequence, int] = {}
        self._has_decoded = False

    def add(self, request: Request, sequence: Sequence) -> None:
        self.sequences[request] = sequence
        self._replies[sequence] = _Reply(request, sequence)

    def remove(self, request: Request) -> Sequence | None:
        """Forget a request. Return its sequence, or None if it has already been removed."""
        sequence = self.sequences.pop(request, None)
        if sequence is None:
            return None
        reply = self._replies.pop(sequence)
        self._awaiting_mask.pop(reply, None)
        if reply.constraint is not None:
            reply.constraint.close()
        if reply.started:
            self._runner.remove_sequence(sequence.id)
        return sequence

    def request_of(self, sequence: Sequence) -> Request:
        return self._replies[sequence].request

    def take_endings(self) -> dict[Sequence, Ending]:
        """Return the replies that have ended since the last call. The caller removes them."""
        endings = self._endings
        self._endings = {}
        return endings

    def take_call_boundaries(self) -> dict[Sequence, int]:
        """Return the index of each reply's last call boundary, of those since the last call."""
        boundaries = self._call_boundaries
        self._call_boundaries = {}
        return boundaries

    def take_has_decoded(self) -> bool:
        """Whether, since the last call, some reply has got a token other than its first."""
        has_decoded = self._has_decoded
        self._has_decoded = False
        return has_decoded

    def start(self, sequence: Sequence) -> bool:
        """Set up sampling for a reply that has been scheduled. Return False if that ends it.

        This is not done on arrival, since each grammar takes a worker process.
        """
        reply = self._replies[sequence]
        self._awaiting_mask.pop(reply, None)  # if it was preempted, it recomputes those logits
        if reply.started:
            return True
        sampling = reply.request.sampling
        if sampling.constraint is not None and not sequence.is_full:
            try:
                reply.constraint = sampling.constraint()
            except Exception as error:
                self._endings[sequence] = error
                return False
        reply.started = True
        plain = replace(sampling, constraint=None)
        self._runner.add_sequence(NewSequence(sequence.id, plain, reply.request.prompt.tokens))
        return True

    def expect_logits(self, sequence: Sequence, span: Span) -> LogitsUse:
        """Return what the runner should do with the logits of a span that is about to run."""
        if sequence.is_scoring:
            return LogitsUse.SCORE
        constraint = self._replies[sequence].constraint
        if constraint is None:
            return LogitsUse.SAMPLE
        if span.logits > 1:
            constraint.prepare_drafts(
                span.drafts
            )  # their masks are computed during the forward pass
        return LogitsUse.HOLD

    def ready_masks(self, batch: list[Scheduled]) -> dict[int, bytes]:
        """Return the masks that can go with a batch, which saves a call and a wait for the device.

        A span with drafts gets none, since each of its rows needs a call anyway.
        """
        masks = {}
        for sequence, span, _ in batch:
            if span.logits != 1 or sequence.is_scoring:
                continue
            constraint = self._replies[sequence].constraint
            if constraint is not None and constraint.ready():
                with suppress(Exception):  # `deliver` asks again, and ends only this reply
                    masks[sequence.id] = constraint.mask()
        return masks

    def has_grammar(self, sequence: Sequence) -> bool:
        reply = self._replies.get(sequence)
        return reply is not None and reply.constraint is not None

    def deliver(self, batch: list[Scheduled], output: StepOutput) -> dict[Sequence, int]:
        """Hand out the tokens of a forward pass. Return how many drafts of each span stand.

        A draft stands if the reply chose that same token, and did not end with it.
        """
        accepted = {}
        constrained = {}
        for sequence, span, _ in batch:
            if not span.logits:
                if span.end == sequence.max_length and not sequence.is_idle_work:
                    self._endings[sequence] = "length"  # it asked for no tokens
                continue
            reply = self._replies[sequence]
            if sequence.is_scoring:
                self._deliver_scores(reply, output)
            elif reply.constraint is None or _was_sampled(sequence, output):
                accepted[sequence] = self._deliver_tokens(reply, output) - 1
            else:
                constrained[reply] = span.drafts
        if constrained:
            accepted.update(self._sample_with_masks(constrained))
        return accepted

    def resume_masked(self) -> None:
        """Sample for the replies whose late masks have come, so that they join the next step."""
        ready = []
        for reply in list(self._awaiting_mask):
            assert reply.constraint is not None
            if not reply.sequence.is_ready or reply.sequence.uncomputed:
                del self._awaiting_mask[reply]  # it was preempted, and will recompute its logits
            elif reply.constraint.ready():
                del self._awaiting_mask[reply]
                ready.append(reply)
        self._sample_held_logits(ready)

    def _sample_with_masks(self, drafts: dict[_Reply, list[int]]) -> dict[Sequence, int]:
        """Sample the held logits row by row, since each row's mask depends on the token before."""
        accepted = {reply.sequence: 0 for reply in drafts}
        pending = list(drafts)
        while pending:
            ready = [reply for reply in pending if self._has_mask_or_waits(reply)]
            self._sample_held_logits(ready)
            pending = []
            for reply in ready:
                sequence = reply.sequence
                remaining = drafts[reply][accepted[sequence] :]
                if sequence in self._endings or not remaining:
                    continue
                if sequence.tokens.ids[-1] == remaining[0]:
                    accepted[sequence] += 1
                    pending.append(reply)
        return accepted

    def _has_mask_or_waits(self, reply: _Reply) -> bool:
        """Return whether a reply's next mask is ready. If not, the reply begins to wait for it."""
        assert reply.constraint is not None
        if reply.constraint.ready():
            return True
        self._awaiting_mask[reply] = None
        reply.constraint.when_ready(self._wake)
        return False

    def _sample_held_logits(self, replies: list[_Reply]) -> None:
        """Choose and deliver one token for each reply. Their masks must be ready."""
        masks = {}
        for reply in replies:
            assert reply.constraint is not None
            try:
                masks[reply.sequence.id] = reply.constraint.mask()
            except Exception as error:
                self._endings[reply.sequence] = error
        if not masks:
            return
        output = self._runner.execute(masks=masks)
        for reply in replies:
            if reply.sequence.id in masks:
                self._deliver_tokens(reply, output)

    def _deliver_scores(self, reply: _Reply, output: StepOutput) -> None:
        sequence = reply.sequence
        if sequence.id in output.sampling_errors:
            self._endings[sequence] = RunnerError(output.sampling_errors[sequence.id])
            return
        try:
            reply.request.listener.scored(output.tokens[sequence.id])
        except Exception as error:
            self._endings[sequence] = error

    def _deliver_tokens(self, reply: _Reply, output: StepOutput) -> int:
        """Deliver a reply's tokens until it ends. Return how many rows of logits that used."""
        sequence = reply.sequence
        rows = 0
        for token in output.tokens.get(sequence.id, ()):
            rows += 1
            try:
                ending: Ending | None = self._deliver_token(reply, token)
            except Exception as error:
                ending = error
            if ending is not None:
                self._endings[sequence] = ending
                return rows
        if sequence.id in output.sampling_errors:
            self._endings[sequence] = RunnerError(output.sampling_errors[sequence.id])
            rows += 1
        return rows

    def _deliver_token(self, reply: _Reply, token: Token) -> FinishReason | None:
        request = reply.request
        sequence = reply.sequence
        if reply.constraint is not None:
            reply.constraint.accept(token.id)
        if sequence.length > len(sequence.prompt.tokens):
            self._has_decoded = True
        sequence.append(token.id)
        self._ledger.generated += 1
        if request.listener.token(token) or token.id in request.sampling.stop_tokens:
            return "stop"
        if request.listener.at_call_boundary:
            self._call_boundaries[sequence] = sequence.length - 1
        if reply.constraint is not None and token.id in request.sampling.ignored_end_tokens:
            return "stop"
        return "length" if sequence.is_full else None


def _was_sampled(sequence: Sequence, output: StepOutput) -> bool:
    return sequence.id in output.tokens or sequence.id in output.sampling_errors

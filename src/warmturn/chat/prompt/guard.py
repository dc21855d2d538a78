"""Stops a rendering whose client has gone, that cannot fit the context, or that does not end.

A *step* here is one pass of a template's loop or one call of a macro: see `compiled.py`.
"""

from collections.abc import Sequence

from warmturn.chat.conversation import Conversation
from warmturn.chat.pacing import Pacer
from warmturn.chat.prompt.image_tags import without_tags
from warmturn.chat.tokens.markers import Markers
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.errors import ContextOverflowError, RequestError

# A template may take FREE_STEPS, and STEPS_PER_VALUE more for each value in the conversation.
FREE_STEPS = 100_000
STEPS_PER_VALUE = 8

# The text's tokens are first estimated after this many steps, and again whenever the count of steps
# has grown by half.
_FIRST_ESTIMATE_STEP = 4096
# No template needs more steps than these to write one token, or to look through one message.
_MAX_STEPS_PER_TOKEN = 2
_MAX_STEPS_PER_MESSAGE = 16
_TYPICAL_CHARACTERS_PER_TOKEN = 4


class StoppedError(Exception):
    """Carries `reason` out of the template, so that it is not reported as the template's error."""

    def __init__(self, reason: RequestError) -> None:
        self.reason = reason


class Guard:
    """Watches one rendering, and owns the record of its progress.

    `limit` is the most tokens that the prompt may have, or None for no limit.
    """

    def __init__(
        self,
        conversation: Conversation,
        tokenizer: Tokenizer,
        markers: Markers,
        limit: int | None,
        pacer: Pacer,
    ) -> None:
        self._size = conversation.size
        self._message_count = len(conversation.messages)
        self._has_images = bool(conversation.images)
        self._tokenizer = tokenizer
        self._markers = markers
        self._limit = limit
        self._pacer = pacer
        self._next_estimate_step = _FIRST_ESTIMATE_STEP
        self._piece_count = 0  # how many pieces of text the template has written
        self._last_output_step = 0  # the step at which that count last grew

    def watch(self, steps: int, pieces: Sequence[str]) -> None:
        """Raise StoppedError if a rendering that has taken `steps` to write `pieces` must stop."""
        try:
            self._pacer.pause()
            if self._limit is not None:
                self._check_written_text(steps, pieces, self._limit)
                self._check_buffered_text(steps, pieces, self._limit)
            self._check_steps(steps)
        except RequestError as reason:
            raise StoppedError(reason) from None

    def check_message_count(self) -> None:
        """Raise ContextOverflowError if even one token for each message is twice too many."""
        if self._limit is not None and self._message_count > 2 * self._limit:
            raise self._overflow(self._message_count, self._limit)

    def _check_written_text(self, steps: int, pieces: Sequence[str], limit: int) -> None:
        if steps < self._next_estimate_step:
            return
        self._next_estimate_step = steps + steps // 2
        try:
            text = self._markers.unstamp("".join(pieces))
            if self._has_images:
                text = without_tags(text)
            self._tokenizer.refuse_if_huge(text, limit, overshoot=limit)
        except ContextOverflowError as error:
            raise self._overflow(error.tokens, limit) from None

    def _check_buffered_text(self, steps: int, pieces: Sequence[str], limit: int) -> None:
        """Raise if a macro has probably built up more text than can fit.

        A macro buffers its text until it returns, so only its steps show how much there is.
        """
        if len(pieces) > self._piece_count:
            self._piece_count = len(pieces)
            self._last_output_step = steps
        steps_without_output = steps - self._last_output_step
        writing_steps = steps_without_output - _MAX_STEPS_PER_MESSAGE * self._message_count
        if writing_steps > _MAX_STEPS_PER_TOKEN * limit and self._size.values > 2 * limit:
            raise self._overflow(self._size.values, limit)

    def _check_steps(self, steps: int) -> None:
        max_steps = FREE_STEPS + STEPS_PER_VALUE * self._size.values
        if steps > max_steps:
            raise RequestError(
                f"the model's chat template needs more than the limit of {max_steps} steps for "
                "this conversation: send fewer messages, or fewer calls in one message",
                "messages",
            )

    def _overflow(self, min_tokens: int, limit: int) -> ContextOverflowError:
        """Return the error for a prompt that is too long.

        The rest will not be rendered, so the whole length is guessed from what the client sent.
        """
        guess = self._size.values + self._size.characters // _TYPICAL_CHARACTERS_PER_TOKEN
        return ContextOverflowError(max(min_tokens, guess), limit)

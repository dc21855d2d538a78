"""Stops a rendering whose client has gone, that cannot fit the context, or that runs away."""

from collections.abc import Sequence

from warmturn.chat.conversation import Conversation
from warmturn.chat.pacing import Pacer
from warmturn.chat.tokens.markers import Markers
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.errors import ContextOverflowError, RequestError

# A template may take this many steps, and so many more for each value in the conversation.
FREE_STEPS = 100_000
STEPS_PER_VALUE = 8

_FIRST_ESTIMATE = 4096  # steps. Each later one comes after half as many again
# No template needs more steps to write one token, or more to look through one message.
_STEPS_PER_TOKEN = 2
_STEPS_PER_MESSAGE = 16
_CHARACTERS_PER_TOKEN = 4  # in an estimate


class StoppedError(Exception):
    """Carries `reason` out of the template, whose own errors are reported differently."""

    def __init__(self, reason: RequestError) -> None:
        self.reason = reason


class Guard:
    """Watches one rendering. `limit` is the most tokens that are of any use, if that is known."""

    def __init__(
        self,
        conversation: Conversation,
        tokenizer: Tokenizer,
        markers: Markers,
        limit: int | None,
        pacer: Pacer,
    ) -> None:
        self._size = conversation.size
        self._messages = len(conversation.messages)
        self._tokenizer = tokenizer
        self._markers = markers
        self._limit = limit
        self._pacer = pacer
        self._next_estimate = _FIRST_ESTIMATE
        self._pieces = 0  # written so far
        self._last_written = 0  # the step at which that number last grew

    def watch(self, steps: int, pieces: Sequence[str]) -> None:
        try:
            self._pacer.pause()
            if self._limit is not None:
                self._check_written(steps, pieces, self._limit)
                self._check_unwritten(steps, pieces, self._limit)
            self._check_steps(steps)
        except RequestError as reason:
            raise StoppedError(reason) from None

    def _check_written(self, steps: int, pieces: Sequence[str], limit: int) -> None:
        if steps < self._next_estimate:
            return
        self._next_estimate = steps + steps // 2
        try:
            text = self._markers.unstamp("".join(pieces))
            self._tokenizer.refuse_if_huge(text, limit, past=limit)
        except ContextOverflowError as error:
            raise self._overflow(error.tokens, limit) from None

    def _check_unwritten(self, steps: int, pieces: Sequence[str], limit: int) -> None:
        """A macro keeps its text until it returns, so there only its steps show how much it has."""
        if len(pieces) > self._pieces:
            self._pieces = len(pieces)
            self._last_written = steps
        writing = steps - self._last_written - _STEPS_PER_MESSAGE * self._messages
        if writing > _STEPS_PER_TOKEN * limit and self._size.values > 2 * limit:
            raise self._overflow(self._size.values, limit)

    def _check_steps(self, steps: int) -> None:
        most = FREE_STEPS + STEPS_PER_VALUE * self._size.values
        if steps > most:
            raise RequestError(
                f"the model's chat template needs more than the limit of {most} steps for this "
                "conversation: send fewer messages, or fewer calls in one message",
                "messages",
            )

    def _overflow(self, least: int, limit: int) -> ContextOverflowError:
        """The rest is not rendered, so the whole length is guessed from what the client sent."""
        guess = self._size.values + self._size.characters // _CHARACTERS_PER_TOKEN
        return ContextOverflowError(max(least, guess), limit)

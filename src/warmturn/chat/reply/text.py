"""Turns a reply's tokens into text as they arrive, and ends that text at a stop string."""

from collections.abc import Mapping, Sequence

from warmturn.chat.tokens.tokenizer import Tokenizer

# This is what decoding gives for the bytes of an incomplete character.
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# If this many tokens in a row end in an incomplete character, they are sent on as they decode.
_MAX_PENDING_TOKENS = 32


class Detokenizer:
    """Decodes each token together with the ones just before it, and holds back half a character.

    It owns those earlier tokens, and the pending ones that do not yet end in a whole character.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        context: Sequence[int] = (),
        markers: Mapping[int, str] | None = None,
    ) -> None:
        """`context` is the end of the text being continued: without it, a space may be dropped.

        Special tokens give no text, except for the `markers`, which are spellings by token id.
        """
        self._markers = markers or {}
        self._decode = tokenizer.decode
        self._context = [] if self._decode(context).endswith(_INCOMPLETE) else list(context)
        self._pending: list[int] = []
        # How many characters of the text of `_context + _pending` are not to be sent again.
        self._sent_length = len(self._decode(self._context))

    def push(self, token: int) -> str:
        """Add a token, and return the text that it completes."""
        if token in self._markers:
            return self.flush() + self._markers[token]
        self._pending.append(token)
        text = self._decode(self._context + self._pending)
        is_complete = len(self._pending) >= _MAX_PENDING_TOKENS or not text.endswith(_INCOMPLETE)
        if not is_complete:
            text = text.rstrip(_INCOMPLETE)
        new_text = text[self._sent_length :]
        self._sent_length += len(new_text)
        if is_complete:
            # A lone special token decodes to nothing, so it must not replace a useful context.
            if new_text or len(self._pending) > 1 or not self._context:
                self._context = self._pending
                self._sent_length = len(self._decode(self._context))
            self._pending = []
        return new_text

    def flush(self) -> str:
        """Return the text that has been held back."""
        rest = self._decode(self._context + self._pending)[self._sent_length :]
        self._pending = []
        self._sent_length = len(self._decode(self._context))
        return rest


class StopStrings:
    """Passes text on up to the first stop string.

    It owns the end of the text that may yet become a stop string, which it holds back.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._first_characters = {stop[0] for stop in stops}
        self._held = ""
        self.found: str | None = None  # the stop string that ended the text

    def push(self, text: str) -> str:
        """Add text, and return as much as is now sure to come before any stop string."""
        if self.found:
            return ""
        text = self._held + text
        matches = [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            start, self.found = min(matches)
            self._held = ""
            return text[:start]
        safe_length = next((i for i in range(len(text)) if self._may_begin(text, i)), len(text))
        self._held = text[safe_length:]
        return text[:safe_length]

    def flush(self) -> str:
        """Return the text that has been held back."""
        held = self._held
        self._held = ""
        return held

    def _may_begin(self, text: str, start: int) -> bool:
        """Return whether the end of `text`, from `start`, is the beginning of a stop string."""
        return text[start] in self._first_characters and any(
            stop.startswith(text[start:]) for stop in self._stops
        )

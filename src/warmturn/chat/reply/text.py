"""Turns a reply's tokens into text as they arrive."""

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
        special: Mapping[int, str] | None = None,
    ) -> None:
        """`context` is the end of the text being continued: without it, a space may be dropped.

        The `special` tokens give no text, except for the `markers`. Both are spellings by token id.
        """
        self._special = special or {}
        self._markers = markers or {}
        self._decode = tokenizer.decode
        self._context = [] if self._decode(context).endswith(_INCOMPLETE) else list(context)
        self._pending: list[int] = []
        # How many characters of the text of `_context + _pending` are not to be sent again.
        self._sent_length = len(self._decode(self._context))

    def hidden_spelling(self, token: int) -> str | None:
        """Return the spelling of a token for which `push` gives no text, or else None."""
        return None if token in self._markers else self._special.get(token)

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

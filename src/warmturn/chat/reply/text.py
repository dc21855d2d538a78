"""Turns a reply's tokens into text as they arrive."""

from collections.abc import Mapping, Sequence

from warmturn.chat.tokens.tokenizer import Tokenizer

_BROKEN = "\N{REPLACEMENT CHARACTER}"
# After this many tokens without a whole character at the end, the bytes are taken as they are.
_PATIENCE = 32


class Detokenizer:
    """Decodes each token with the ones just before it, and holds back half a character.

    `context` is the end of the text being continued. Some tokenizers drop a space without it.
    Special tokens give no text, but for the `markers`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        context: Sequence[int] = (),
        markers: Mapping[int, str] | None = None,
    ) -> None:
        self._markers = markers or {}
        self._decode = tokenizer.decode
        self._context = [] if self._decode(context).endswith(_BROKEN) else list(context)
        self._pending: list[int] = []
        self._sent = len(self._decode(self._context))

    def push(self, token: int) -> str:
        if token in self._markers:
            return self.flush() + self._markers[token]
        self._pending.append(token)
        text = self._decode(self._context + self._pending)
        whole = len(self._pending) >= _PATIENCE or not text.endswith(_BROKEN)
        new = (text if whole else text.rstrip(_BROKEN))[self._sent :]
        self._sent += len(new)
        if whole:
            # A special token decodes to nothing, and would be no context at all.
            if new or len(self._pending) > 1 or not self._context:
                self._context, self._sent = self._pending, len(self._decode(self._pending))
            self._pending = []
        return new

    def flush(self) -> str:
        rest = self._decode(self._context + self._pending)[self._sent :]
        self._pending, self._sent = [], len(self._decode(self._context))
        return rest


class StopStrings:
    """Passes text on up to the first stop string, and holds back what may become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._held = ""
        self.found: str | None = None

    def push(self, text: str) -> str:
        if self.found:
            return ""
        text = self._held + text
        starts = [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if starts:
            (start, self.found), self._held = min(starts), ""
            return text[:start]
        safe = next((i for i in range(len(text)) if self._may_begin(text, i)), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _may_begin(self, text: str, start: int) -> bool:
        return text[start] in self._initials and any(
            stop.startswith(text[start:]) for stop in self._stops
        )

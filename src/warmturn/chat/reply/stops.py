"""Ends a reply at a stop string.

A stop string applies to the visible text, so that one such as a blank line does not end the reply
in its reasoning, or in the middle of a call. But a tag or a special token never reaches that text.
So a stop string that has one of those in it applies to all that the model writes.
"""

from collections.abc import Callable, Sequence


class StopStrings:
    """Passes text on up to the first stop string.

    It owns the end of the text that may yet become a stop string, which it holds back.
    """

    def __init__(self, stops: Sequence[str], keeps_stop: bool = False) -> None:
        """With `keeps_stop`, the text ends after the stop string, and not before it."""
        self._stops = stops
        self._keeps_stop = keeps_stop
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
            return text[: start + len(self.found) if self._keeps_stop else start]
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


class Stops:
    """One reply's stop strings of both kinds. It owns a matcher for each."""

    def __init__(
        self, stops: Sequence[str], has_marker: Callable[[str], bool], keeps_stop: bool = False
    ) -> None:
        self._marked = StopStrings([stop for stop in stops if has_marker(stop)], keeps_stop)
        self._plain = StopStrings([stop for stop in stops if not has_marker(stop)], keeps_stop)
        self._hidden: list[str] = []  # the special tokens in what the first matcher holds back
        self.has_any = bool(stops)
        self.is_active = True  # until it is, the text goes through unmatched

    @property
    def found(self) -> str | None:
        return self._plain.found or self._marked.found

    @property
    def found_marker(self) -> bool:
        return self._marked.found is not None

    @property
    def found_in_text(self) -> bool:
        return self._plain.found is not None

    def before_parsing(self, text: str, hidden: str = "", last: bool = False) -> str:
        """Add what the model wrote, and return as much of it as the parser may have.

        `hidden` is a special token after the text, which only the stop strings are to see.
        """
        if not self.is_active:
            return text
        if hidden:
            self._hidden.append(hidden)
        passed = self._marked.push(text + hidden)
        if last:
            passed += self._marked.flush()
        while self._hidden and self._hidden[0] in passed:
            passed = passed.replace(self._hidden.pop(0), "", 1)
        return passed

    def in_text(self, text: str) -> str:
        """Add visible text, and return as much as is now sure to come before any stop string."""
        return self._plain.push(text) if self.is_active else text

    def end_text(self, gap: str = "") -> str:
        """Return the text that has been held back. `gap` is white space that follows it."""
        rest = self.in_text(gap) + self._plain.flush()
        return rest if self._plain.found else rest.removesuffix(gap)

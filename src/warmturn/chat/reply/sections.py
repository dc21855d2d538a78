"""Strips the white space that a template puts around reasoning and text, as the text arrives.

The template adds that white space again when the client sends the reply back. If the reply kept it
too, the next prompt would have it twice, and would miss the cache from there on.
"""


class Section:
    """One stretch of reasoning or of visible text, without the template's white space around it.

    It owns the white space that it holds back until it knows what follows.
    """

    def __init__(self, leading: str, trailing: str) -> None:
        """`leading` and `trailing` are what the template writes before and after the section."""
        self._leading = leading  # the part of it that has yet to be skipped
        self.trailing = trailing
        self._is_blank = True  # whether there has been only white space so far
        self._held: list[str] = []

    def push(self, text: str) -> str:
        """Add text, and return as much as is now sure to be part of the reply."""
        while text and self._leading:
            if text[0] != self._leading[0]:
                self._leading = ""
                break
            text = text[1:]
            self._leading = self._leading[1:]
        self._held.append(text)
        self._is_blank = self._is_blank and not text.strip()
        if self._is_blank:
            return ""
        text = self.flush()
        safe_length = max(len(text.rstrip()), len(text) - len(self.trailing))
        self._held = [text[safe_length:]]
        return text[:safe_length]

    def close(self) -> str:
        """Return the rest when a marker follows, which is without the template's white space."""
        text = self.flush()
        return "" if self._is_blank else text.removesuffix(self.trailing)

    def flush(self) -> str:
        """Return all that has been held back."""
        text = "".join(self._held)
        self._held = []
        return text

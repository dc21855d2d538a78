"""Searches a text for any of several fixed texts."""

import re
from collections.abc import Iterable

# The anchor lets a search give up at once, without trying every position.
_NEVER_MATCHES = r"\A(?!)"


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for any of `texts`. Like a tokenizer, it prefers the longest match."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or _NEVER_MATCHES)

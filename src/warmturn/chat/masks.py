"""Compiles grammars for one vocabulary with llguidance, and turns them into token masks."""

import threading
from collections.abc import Callable, Collection
from contextlib import suppress

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from warmturn.chat.tokenizer import Tokenizer
from warmturn.errors import RequestError
from warmturn.request import Constraint

_LONGEST_ERROR = 300
_MAX_SYMBOLS = 60_000  # llguidance numbers them in 16 bits


class Compiler:
    """Any thread may call this. `markers` are the special tokens that a grammar can spell."""

    def __init__(
        self, tokenizer: Tokenizer, size: int, ends: frozenset[int], markers: Collection[int]
    ) -> None:
        self._tokenizer, self._size, self._ends, self._markers = tokenizer, size, ends, markers
        self._lock = threading.Lock()
        self._table: LLTokenizer | None = None

    def compile(self, grammar: str, param: str) -> Callable[[], Constraint]:
        if not self._ends:
            raise RequestError("this model has no end token, so it cannot follow a grammar", param)
        with self._lock:
            if self._table is None:
                vocabulary = _Vocabulary(self._tokenizer, self._size, self._ends, self._markers)
                self._table = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=[*self._ends])
        try:
            limits = LLParserLimits(max_grammar_size=_MAX_SYMBOLS, verbose_errors=False)
            matcher = LLMatcher(self._table, grammar, log_level=0, limits=limits)
        except UnicodeEncodeError:
            raise RequestError("a schema or a name has a lone surrogate", param) from None
        _Matcher(matcher, param).mask()  # some faults show only now
        return lambda: _Matcher(matcher.deep_copy(), param)


class _Matcher:
    def __init__(self, matcher: LLMatcher, param: str) -> None:
        self._matcher, self._param = matcher, param

    def mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        self._check()
        return mask

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            # After the cause comes an excerpt of the grammar, which the client never saw.
            lines = self._matcher.get_error().partition("<backtrace>")[0].splitlines()
            cause = " ".join(line.strip() for line in lines if " | " not in line[:12])
            cause = cause.replace("<non-verbose/>", "").strip()
            message = f"the schema cannot be enforced: {cause[:_LONGEST_ERROR]}"
            raise RequestError(message, self._param)


class _Vocabulary:
    """What llguidance asks of a tokenizer.

    Markers count as plain text, so one grammar serves whether a marker is one token or several.
    """

    bos_token_id = None

    def __init__(
        self, tokenizer: Tokenizer, size: int, ends: frozenset[int], markers: Collection[int]
    ) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.stock.added_tokens_decoder.items()
        hidden = {i for i, token in added if token.special and i not in markers} | ends
        spelled = [tokenizer.token_bytes(token) for token in range(size)]
        self._plain = {i: text for i, text in enumerate(spelled) if text and i not in hidden}
        self._by_byte = {text[0]: i for i, text in self._plain.items() if len(text) == 1}
        self.eos_token_id = min(ends)
        self.special_token_ids = [i for i in range(size) if i not in self._plain]
        self.tokens = [self._plain.get(i) or b"\xff<%d>" % i for i in range(size)]

    def __call__(self, text: bytes) -> list[int]:
        """Split text that a grammar forces, as the tokenizer would if that spells it exactly."""
        # After a line break, a tokenizer puts no space of its own before the text.
        for lead in ("", "\n"):
            with suppress(UnicodeDecodeError, KeyError):
                ids: list[int] = self._tokenizer.encode(lead + text.decode()).tokens.tolist()
                for start in range(1 + 2 * len(lead)):
                    if b"".join(self._plain[i] for i in ids[start:]) == text:
                        return ids[start:]
        return [self._by_byte[byte] for byte in text if byte in self._by_byte]

"""Ends a reply's reasoning once that has had all the tokens that the request allows it."""

from collections.abc import Callable, Sequence
from typing import Protocol

from warmturn.core.request import Constraint


class Reasoner(Protocol):
    """What is known of a reply after its last token."""

    @property
    def thinking(self) -> bool: ...

    @property
    def reasoning_tokens(self) -> int: ...


class ReasoningBudget:
    """A `Constraint` that forces the tokens which close reasoning, and otherwise defers to another.

    It owns the count of the closing tokens that have been forced. The engine calls it on the thread
    on which the reply is parsed, so `reply` is up to date whenever a mask is asked for.
    """

    def __init__(
        self,
        budget: int,
        closing: Sequence[int],
        vocab_size: int,
        reply: Reasoner,
        make_grammar: Callable[[], Constraint] | None,
    ) -> None:
        self._budget = budget
        self._closing = closing
        self._reply = reply
        self._grammar = make_grammar() if make_grammar else None
        self._mask_bytes = -(-vocab_size // 8)
        self._anything = b"\xff" * self._mask_bytes
        self._forced = 0
        self._is_forcing = False  # the last mask allowed only the next closing token

    def ready(self) -> bool:
        return self._grammar is None or self._grammar.ready()

    def when_ready(self, call: Callable[[], object]) -> None:
        if self._grammar:
            self._grammar.when_ready(call)
        else:
            call()

    def mask(self) -> bytes:
        allowed = self._grammar.mask() if self._grammar else self._anything
        is_spent = self._reply.thinking and self._reply.reasoning_tokens >= self._budget
        byte, bit = divmod(self._closing[self._forced], 8)
        # In the middle of a character, a grammar allows nothing but the rest of that.
        self._is_forcing = bool((self._forced or is_spent) and allowed[byte] >> bit & 1)
        if not self._is_forcing:
            self._forced = 0
            return allowed
        mask = bytearray(len(allowed))
        mask[byte] = 1 << bit
        return bytes(mask)

    def accept(self, token: int) -> None:
        if self._is_forcing:
            self._forced = (self._forced + 1) % len(self._closing)
        if self._grammar:
            self._grammar.accept(token)

    def prepare_drafts(self, drafts: Sequence[int]) -> None:
        if self._grammar:
            self._grammar.prepare_drafts(drafts)

    def close(self) -> None:
        if self._grammar:
            self._grammar.close()

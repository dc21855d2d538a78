"""The base of the parsers, which split a reply into reasoning, visible text and tool calls.

Each character is looked at a bounded number of times. Anything that is not a complete and valid
call comes out as text.
"""

from warmturn.chat.tools.calls import Call, CallPreview
from warmturn.chat.tools.scanner import Reader, Scanner


class Reasoning(str):
    """A piece of reasoning, as opposed to visible text."""


class Gap(str):
    """White space between the text and a call. It is not in the text, but stop strings see it."""


Piece = str | Reasoning | Gap | Call | CallPreview


class Parser:
    """Reads one reply as it arrives. This base class passes everything on as visible text.

    It owns the scanner, and the pieces that have not been returned. A subclass overrides `_read`.
    """

    def __init__(self) -> None:
        self.thinking = False  # the reply is inside reasoning
        self.done = False  # the reply is over, with or without an end token
        self._scanner = Scanner()
        self._output: list[Piece] = []
        self._reader = self._read()

    @property
    def in_call(self) -> bool:
        """Whether the reply is inside what may be a call."""
        return False

    def push(self, text: str, last: bool = False, cut_short: bool = False) -> list[Piece]:
        """Add text, and return the pieces that are now certain. With `last`, return all of them.

        `cut_short` says that a token limit ended the reply.
        """
        self._scanner.add(text)
        self._scanner.ended = last
        self._scanner.cut_short = cut_short
        # The reader yields None while it waits, and `next` gives the default once it has returned.
        self.done = next(self._reader, True) is not None
        output = [piece for piece in self._output if piece]
        self._output.clear()
        return output

    def _read(self) -> Reader[None]:
        """Read the whole reply, and add its pieces to `_output`."""
        yield from self._scanner.until((), self._output.append)

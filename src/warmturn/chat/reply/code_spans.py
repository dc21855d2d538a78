"""Follows the Markdown of a reply's text far enough to tell whether it is inside code."""

import re

_ATOM = re.compile(r"`+|~+|\n|[^\S\n]+|[^`~\s]+")
_MIN_FENCE = 3  # characters


class CodeTracker:
    """Owns the fence or the inline span that is open at the end of the text so far.

    It is more lenient than CommonMark, since models also put fences at the ends of lines of text,
    and put one block inside another without making the outer fence longer.
    """

    def __init__(self) -> None:
        self._fence = ""  # the run that opened the block
        self._inner_blocks = 0  # how many are open inside that one
        self._opens_inner = False  # this line is a fence inside the block, and names a language
        self._span = ""  # the run that opened a span on this line
        self._run = ""  # the run of backticks or tildes that the text ends in, which may grow
        self._run_begins_line = False
        self._may_close = False  # a run that can close the block is the last thing on this line
        self.at_line_start = True  # this line is blank so far

    @property
    def in_code(self) -> bool:
        """Whether the next character is in code, given that it is no backtick or tilde."""
        fence, span, may_close = self._after_run()
        return bool(span or self._inner_blocks or (fence and not may_close))

    def push(self, text: str) -> None:
        for atom in _ATOM.findall(text):
            if self._run and atom[0] == self._run[0]:
                self._run += atom[: 256 - len(self._run)]  # no fence is longer
                continue
            follows_run = bool(self._run)
            self._fence, self._span, self._may_close = self._after_run()
            self._run = ""
            if atom == "\n":
                self._end_line()
            elif atom.isspace():
                if follows_run and len(self._span) < _MIN_FENCE:
                    self._span = ""  # a backtick before a space is one that is being talked about
            else:
                self._opens_inner |= self._may_close and self._run_begins_line
                if atom[0] in "`~":
                    self._run = atom[:256]
                    self._run_begins_line = self.at_line_start
                self._may_close = False
                self.at_line_start = False

    def _after_run(self) -> tuple[str, str, bool]:
        """Return the fence, the span and `_may_close`, as they are once the last run has ended."""
        run = self._run
        if not run:
            return self._fence, self._span, self._may_close
        if self._fence:
            return self._fence, "", run.startswith(self._fence)
        if self._span:
            return "", "" if run == self._span else self._span, False
        opens = run[0] == "`" or (len(run) >= _MIN_FENCE and self._run_begins_line)
        return "", run if opens else "", False

    def _end_line(self) -> None:
        if self._may_close and self._inner_blocks:
            self._inner_blocks -= 1
        elif self._may_close:
            self._fence = ""
        elif self._opens_inner:
            self._inner_blocks += 1
        elif len(self._span) >= _MIN_FENCE:
            self._fence = self._span
        self._span = ""
        self._may_close = False
        self._opens_inner = False
        self.at_line_start = True

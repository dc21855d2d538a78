"""What a generation gives back."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Usage:
    """A prompt counts once, however many replies it has. Cached tokens are part of it."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


@dataclass(frozen=True)
class Logprob:
    """A token's log probability under the model, before penalties and temperature."""

    id: int
    utf8: bytes  # may be part of a character
    logprob: float
    top: tuple["Logprob", ...] = ()

    @property
    def text(self) -> str:
        return self.utf8.decode(errors="replace")


@dataclass(frozen=True)
class Chunk:
    """A piece of reply number `index`. The last chunk of a whole stream carries the usage."""

    index: int
    text: str
    logprobs: tuple[Logprob, ...] = ()
    finish_reason: Literal["stop", "length"] | None = None
    usage: Usage | None = None


@dataclass(frozen=True)
class Choice:
    text: str
    finish_reason: Literal["stop", "length"]
    logprobs: tuple[Logprob, ...] = ()


@dataclass(frozen=True)
class Result:
    choices: tuple[Choice, ...]
    usage: Usage

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text


def collect(chunks: Iterable[Chunk]) -> Result:
    """Join a whole stream."""
    replies: dict[int, list[Chunk]] = {}
    choices: dict[int, Choice] = {}
    usage = None
    for chunk in chunks:
        pieces = replies.setdefault(chunk.index, [])
        pieces.append(chunk)
        usage = chunk.usage
        if chunk.finish_reason:
            text = "".join(piece.text for piece in pieces)
            logprobs = tuple(logprob for piece in pieces for logprob in piece.logprobs)
            choices[chunk.index] = Choice(text, chunk.finish_reason, logprobs)
    assert usage is not None, "the stream was cut short"
    return Result(tuple(choices[index] for index in sorted(choices)), usage)

"""What a generation gives back."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Change:
    """Where a prompt first differs from the earlier one that it replaces."""

    token: int
    part: Literal["message", "tools", "template", "prompt"]
    message: int | None = None  # its index
    role: str | None = None
    offset: int | None = None  # in characters of the message's content


@dataclass(frozen=True)
class Explanation:
    """Restored and computed tokens add up to the prompt."""

    matched_tokens: int = 0  # the longest prefix that this tenant and salt have sent before
    restored: Mapping[str, int] = field(default_factory=dict)  # tokens, by tier
    computed: Mapping[str, int] = field(default_factory=dict)  # tokens, by cause
    changed: Change | None = None


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class Usage:
    """A prompt counts once, however many replies it has. Cached tokens are part of it."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    cache: Explanation = field(default_factory=Explanation)
    reasoning_tokens: int = 0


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
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    # Within a chunk, reasoning comes before the text, and whole tool calls after it.
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    stop_string: str | None = None  # the one that ended the reply


@dataclass(frozen=True)
class Choice:
    text: str
    finish_reason: FinishReason
    logprobs: tuple[Logprob, ...] = ()
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    stop_string: str | None = None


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
            reasoning = "".join(piece.reasoning for piece in pieces)
            calls = tuple(call for piece in pieces for call in piece.tool_calls)
            choices[chunk.index] = Choice(
                text, chunk.finish_reason, logprobs, reasoning, calls, chunk.stop_string
            )
    assert usage is not None, "the stream was cut short"
    return Result(tuple(choices[index] for index in sorted(choices)), usage)

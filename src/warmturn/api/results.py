"""What a caller receives: the chunks of a stream, or a whole result."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Change:
    """Where a prompt first differs from the earlier one that it replaces."""

    token: int  # the index of the first token that differs
    part: Literal["message", "tools", "template", "prompt"]
    message: int | None = None  # the message's index, if `part` is "message"
    role: str | None = None
    offset: int | None = None  # in characters of the message's content
    advice: str | None = None  # names the cause and the setting that avoids it, if there is one


@dataclass(frozen=True)
class Explanation:
    """Which of a prompt's tokens came from the cache, and why the rest were computed.

    The restored and the computed tokens add up to the prompt's length.
    """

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
class PartialCall:
    """The next piece of a long tool call that the model is still writing.

    The pieces with one id add up to the beginning of a call's `arguments`, and never to a whole
    JSON object. The whole call follows in `Chunk.tool_calls`, with the same id. If anything else
    comes first, or the reply ends, the model has not finished the call, and it must not be run.
    """

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Usage:
    """A request's token counts.

    A prompt counts once, however many replies it has. `prompt_tokens` includes `cached_tokens`.
    """

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    cache: Explanation = field(default_factory=Explanation)
    reasoning_tokens: int = 0
    adaptations: tuple[str, ...] = ()  # each way in which the history was changed to be served
    # Each way in which the state behind the reply is not the model's exact state.
    approximations: tuple[str, ...] = ()


@dataclass(frozen=True)
class Logprob:
    """A token's log probability under the model, before penalties and temperature."""

    id: int
    utf8: bytes  # may be part of a character
    logprob: float
    top: tuple["Logprob", ...] = ()  # the likeliest tokens at this position

    @property
    def text(self) -> str:
        return self.utf8.decode(errors="replace")


@dataclass(frozen=True)
class PromptLogprob:
    """One token of a prompt, with its log probability after the tokens before it."""

    id: int
    utf8: bytes  # may be part of a character
    logprob: float | None = None  # None for the first token, which nothing predicts
    rank: int | None = None  # 1 if no token was likelier
    top: tuple[Logprob, ...] = ()  # the likeliest tokens at this position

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
    # The model wrote a chunk's reasoning before its text, and its tool calls after the text.
    # A call in `tool_calls` is always whole.
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    stop_string: str | None = None  # the stop string that ended the reply, if one did
    context_full: bool = False  # the reason is "length" because the context had no more room
    partial_call: PartialCall | None = None  # it was written after the `tool_calls`
    # If they were asked for, each reply's first chunk has these, for the whole of its prompt.
    prompt_logprobs: tuple[PromptLogprob, ...] = ()


@dataclass(frozen=True)
class Choice:
    """One whole reply."""

    text: str
    finish_reason: FinishReason
    logprobs: tuple[Logprob, ...] = ()
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    stop_string: str | None = None
    context_full: bool = False
    prompt_logprobs: tuple[PromptLogprob, ...] = ()


@dataclass(frozen=True)
class Result:
    """All the replies to a request."""

    choices: tuple[Choice, ...]
    usage: Usage

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text


def collect(chunks: Iterable[Chunk]) -> Result:
    """Join the chunks of a whole stream into a result."""
    chunks_by_reply: dict[int, list[Chunk]] = {}
    choices: dict[int, Choice] = {}
    usage = None
    for chunk in chunks:
        pieces = chunks_by_reply.setdefault(chunk.index, [])
        pieces.append(chunk)
        usage = chunk.usage
        if chunk.finish_reason:
            text = "".join(piece.text for piece in pieces)
            logprobs = tuple(logprob for piece in pieces for logprob in piece.logprobs)
            reasoning = "".join(piece.reasoning for piece in pieces)
            calls = tuple(call for piece in pieces for call in piece.tool_calls)
            choices[chunk.index] = Choice(
                text,
                chunk.finish_reason,
                logprobs,
                reasoning,
                calls,
                chunk.stop_string,
                chunk.context_full,
                pieces[0].prompt_logprobs,
            )
    assert usage is not None, "the stream was cut short"
    return Result(tuple(choices[index] for index in sorted(choices)), usage)

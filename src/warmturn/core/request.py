"""What goes into the engine and what comes out, in tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple, Protocol

from warmturn.core.spec import Tokens
from warmturn.core.transcript import Culprit, Transcript
from warmturn.errors import WarmturnError

FinishReason = Literal["stop", "length", "cancelled"]


class Mark(NamedTuple):
    """A place where a later prompt may part from this one, after `position` tokens.

    Marks are thinned with distance from the tip. An anchor is not: it is the end of the tools or
    of the system prompt, the place where the template will rewrite history, or a client's mark.
    """

    position: int
    anchor: bool = False


class Hints(NamedTuple):
    """What a client says of a request. It steers eviction, and never decides a hit."""

    session: str = ""
    subagent: bool = False


class Handover(StrEnum):
    """A request's side, when one server prefills it and another decodes it."""

    SEND = "send"
    RECEIVE = "receive"


@dataclass(frozen=True)
class Prompt:
    tokens: Tokens
    marks: tuple[Mark, ...] = ()
    # Prompts with different salts or tenants share nothing.
    salt: str = ""
    hints: Hints = field(default_factory=Hints)
    tenant: str = ""
    cacheable: bool = True  # without it, the prompt may hit but leaves nothing behind
    handover: Handover | None = None
    # It asks for one more reply to the prompt just before it, and so is no turn of its own.
    repeat: bool = False
    transcript: Transcript | None = None  # of a conversation


class Constraint(Protocol):
    """Limits one reply's tokens. It computes masks in the background: only `mask` can block."""

    def ready(self) -> bool:
        """Whether `mask` would return or raise at once."""

    def when_ready(self, call: Callable[[], object]) -> None:
        """Call `call` once `ready` is true, on any thread."""

    def mask(self) -> bytes:
        """The tokens allowed next: a bit for each, from the lowest bit of the first byte.

        It may raise WarmturnError, which ends the reply.
        """

    def accept(self, token: int) -> None:
        """Move past the chosen token, and begin on the next mask."""

    def foresee(self, drafts: Sequence[int]) -> None:
        """Begin on the masks that are needed if the next tokens turn out to be these."""

    def close(self) -> None:
        """The reply has ended."""


@dataclass(frozen=True)
class Sampling:
    """How to choose tokens. The defaults sample the model's own distribution."""

    max_tokens: int | None = None  # None, or too many, means until the context is full
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    logprobs: int | None = None  # how many alternatives to report; None reports nothing
    stop_tokens: frozenset[int] = frozenset()  # the caller includes the model's end tokens
    constraint: Callable[[], Constraint] | None = None  # makes a fresh one for each reply


class Token(NamedTuple):
    """A chosen token. Log probabilities are the model's, before penalties and temperature."""

    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()


class Cause(StrEnum):
    """Why a prompt token was computed."""

    NEW = "new"
    CHANGED = "changed"
    NO_SNAPSHOT = "no_snapshot"
    EVICTED = "evicted"
    DAMAGED = "damaged"
    SLOW_TIER = "slow_tier"
    REBUILT = "rebuilt"
    LAST_TOKEN = "last_token"
    PREEMPTED = "preempted"
    IDLE = "idle"


class Loss(NamedTuple):
    """A hit would have reached this many tokens, but for this cause."""

    position: int
    cause: Cause


@dataclass
class Reuse:
    """Where one prompt's state came from.

    Restored and computed tokens add up to the prompt, unless the request ended in its prefill.
    """

    # The longest prefix that this salt has sent before, as far as the cache remembers.
    matched: int = 0
    restored: dict[str, int] = field(default_factory=dict)  # by tier
    computed: dict[Cause, int] = field(default_factory=dict)
    changed_at: int | None = None  # the first token that differs from the history that it edits
    culprit: Culprit | None = None  # what made it differ, if that is known

    @property
    def cached_tokens(self) -> int:
        return sum(self.restored.values())


class Outcome(NamedTuple):
    reason: FinishReason
    reuse: Reuse
    history_id: int = 0  # the same for the turns of one history


class Listener(Protocol):
    """Receives one request's output, on the engine's thread, so it must not block."""

    @property
    def calls_tools(self) -> bool:
        """Whether the reply so far calls a tool, which foretells a quick next turn."""

    def token(self, token: Token) -> bool:
        """Take the next token, a stop token included. Return True to end the reply here."""

    def finish(self, outcome: Outcome | WarmturnError) -> None:
        """Called exactly once, last."""


@dataclass(eq=False)
class Request:
    prompt: Prompt
    sampling: Sampling
    listener: Listener

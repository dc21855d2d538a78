"""What goes into the engine and what comes out, in tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple, Protocol

from warmturn.core.blend import Blend
from warmturn.core.images import PlacedImage
from warmturn.core.spec import Tokens
from warmturn.core.transcript import Culprit, Transcript
from warmturn.core.verdict import Verdict
from warmturn.errors import WarmturnError

FinishReason = Literal["stop", "length", "cancelled"]


class Mark(NamedTuple):
    """A place where a later prompt may diverge from this one, such as a message boundary.

    The cache takes snapshots at marks, but at fewer of them the further they are from the end of
    the prompt. An anchor is a mark that is never left out: the end of the tools or of the system
    prompt, the place where the template will rewrite history, or a breakpoint that a client set.
    """

    position: int
    anchor: bool = False


class Hints(NamedTuple):
    """What a client says about a request. Hints steer eviction, and never decide a hit."""

    session: str = ""
    subagent: bool = False


class Handover(StrEnum):
    """A request's side, when one server prefills it and another decodes it."""

    SEND = "send"  # this server prefills
    RECEIVE = "receive"  # this server decodes


@dataclass(frozen=True)
class Prompt:
    tokens: Tokens
    marks: tuple[Mark, ...] = ()
    # Prompts with different salts or tenants share nothing.
    salt: str = ""
    hints: Hints = field(default_factory=Hints)
    tenant: str = ""
    cacheable: bool = True  # if false, the prompt can hit but adds nothing to the cache
    handover: Handover | None = None
    # It asks for one more reply to the previous prompt (n > 1), so it is not a turn of its own.
    repeat: bool = False
    transcript: Transcript | None = None  # None for a raw prompt, which has no messages
    # Each of its tokens needs a log probability, which no cache holds. The engine sets this.
    scored: bool = False
    # Its chunks whose KV is to be reused. The engine then tags `tokens`, as `Blend.tag` describes.
    blend: Blend | None = None
    is_chunk: bool = False  # it is one chunk of a blended prompt, and no request of its own
    # In a replay: what the recording server made of its content, which the trace lacks.
    verdict: Verdict | None = None
    # In the order of their positions. The engine then tags `tokens`, as `image_tags.py` says.
    images: tuple[PlacedImage, ...] = ()
    untagged: Tokens | None = None  # `tokens` before the images' tags. The engine sets this.

    @cached_property
    def rotary_shifts(self) -> list[int]:
        """By number: what that many of its first images add to later rotary positions."""
        return list(accumulate((placed.rotary_shift for placed in self.images), initial=0))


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
        """Advance past the chosen token, and start computing the next mask."""

    def prepare_drafts(self, drafts: Sequence[int]) -> None:
        """Start computing the masks that will be needed if these drafts are accepted."""

    def close(self) -> None:
        """The reply has ended."""


@dataclass(frozen=True)
class Sampling:
    """How to choose tokens. The defaults sample the model's own distribution."""

    # None, or too many, means until the context is full. With 0, the prompt is only computed.
    max_tokens: int | None = None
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
    prompt_logprobs: int | None = None  # the same, for the prompt's own tokens
    stop_tokens: frozenset[int] = frozenset()  # the caller includes the model's end tokens
    # No stop token is chosen before the reply has this many tokens, unless nothing else is allowed.
    min_tokens: int = 0
    # The model's end tokens, if the reply is to go on past them. A grammar has nothing after its
    # end, so with a grammar they are chosen only if nothing else is allowed, and do end the reply.
    ignored_end_tokens: frozenset[int] = frozenset()
    constraint: Callable[[], Constraint] | None = None  # makes a fresh one for each reply
    # The engine ignores these two. They are for whoever turns the tokens into text.
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True


class Token(NamedTuple):
    """A reply's or a prompt's token. Log probabilities are from before penalties or temperature."""

    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()
    rank: int | None = None  # of a prompt's token: 1 if no token was likelier


class Cause(StrEnum):
    """Why a prompt token was computed."""

    NEW = "new"  # it had never been sent
    CHANGED = "changed"  # it replaces tokens of an earlier prompt of the same history
    NO_SNAPSHOT = "no_snapshot"  # its full KV was cached, but no snapshot was near enough
    EVICTED = "evicted"  # its state was dropped for lack of room
    DAMAGED = "damaged"  # a lower tier lost or corrupted its state
    SLOW_TIER = "slow_tier"  # loading its state was, or would have been, too slow
    REBUILT = "rebuilt"  # it was replayed over cached full KV to rebuild the window KV
    LAST_TOKEN = "last_token"  # the prompt's last token is always computed, for its logits
    LOGPROBS = "logprobs"  # it had been sent before, but the request wants its log probability
    BLENDED = "blended"  # its chunk's KV was there, but it was in the share to recompute
    PREEMPTED = "preempted"  # it was computed again after a preemption
    IDLE = "idle"  # it was computed ahead of a request, while the engine was idle


class Loss(NamedTuple):
    """A hit would have reached this many tokens, but for this cause."""

    position: int
    cause: Cause


@dataclass
class Reuse:
    """Where one prompt's state came from.

    Restored and computed tokens add up to the prompt, unless the request ended in its prefill.
    """

    # The longest prefix that has been computed before under this salt, as far as the cache knows.
    matched: int = 0
    restored: dict[str, int] = field(default_factory=dict)  # by tier
    computed: dict[Cause, int] = field(default_factory=dict)
    changed_at: int | None = None  # the first token that differs from the history that it edits
    culprit: Culprit | None = None  # what made it differ, if that is known

    @property
    def cached_tokens(self) -> int:
        return sum(self.restored.values())


class Outcome(NamedTuple):
    """How a reply ended."""

    reason: FinishReason
    reuse: Reuse
    history_id: int = 0  # the same for the turns of one history


class Listener(Protocol):
    """Receives one request's output, on the engine's thread, so it must not block."""

    @property
    def calls_tools(self) -> bool:
        """Whether the reply so far calls a tool, in which case the next turn will come soon."""

    @property
    def at_call_boundary(self) -> bool:
        """Whether the reply, once a client has sent it back, may first differ in its last token."""

    def scored(self, tokens: Sequence[Token]) -> None:
        """Take the prompt's next tokens, from its second on, if `prompt_logprobs` asks for them."""

    def token(self, token: Token) -> bool:
        """Take the next token, a stop token included. Return True to end the reply here."""

    def finish(self, outcome: Outcome | WarmturnError) -> None:
        """Called exactly once, last."""


@dataclass(eq=False)
class Request:
    """One reply to generate."""

    prompt: Prompt
    sampling: Sampling
    listener: Listener
    # Whether a next token that is no stop token could still end the reply, or be a call boundary.
    # If not, an overlapped step is spared a copy of the recurrent state. If the reply ends there
    # even so, its resume point is after that token.
    is_eventful: Callable[[], bool] = lambda: True

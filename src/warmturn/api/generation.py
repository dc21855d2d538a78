"""Submits a request's replies to the engine, and turns what comes back into chunks and reports."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Protocol

from warmturn.api.caller import Caller
from warmturn.api.changes import Locate
from warmturn.api.prompt_logprobs import PromptLogprobs, TokenBytes, alternatives_of, check_count
from warmturn.api.report import Observer, Report
from warmturn.api.results import Chunk, Explanation, Logprob, Usage
from warmturn.api.transcripts import digest_reply
from warmturn.core.request import Outcome, Prompt, Request, Reuse, Sampling, Token
from warmturn.engine import Engine
from warmturn.errors import OverloadedError, WarmturnError

log = logging.getLogger(__name__)

Event = Chunk | WarmturnError
# Receives a generation's events. It is called on the engine's thread, so it must not block.
Deliver = Callable[[Event], object]


class OutputProcessor(Protocol):
    """Turns one reply's tokens into chunks, on the engine's thread."""

    done: bool  # whether the reply ends with the last token pushed
    calls_tools: bool  # whether the reply so far has a tool call
    reasoning_tokens: int
    # Whether the reply, once a client has sent it back, may first differ inside the last token
    # pushed. That is so where a tool call, or the white space before one, may be beginning.
    at_call_boundary: bool

    @property
    def is_eventful(self) -> bool:
        """Whether a next token could complete a stop string, or set `at_call_boundary`."""

    def push(self, token: Token) -> Chunk | None:
        """Take the next token, and return a chunk if there is anything new to send."""

    def close(self, cut_short: bool) -> Chunk:
        """Return the last chunk. `cut_short` says that the reply reached its token limit."""


@dataclass(frozen=True)
class GenerationSpec:
    """What a `Generation` is to generate, and where its output goes."""

    # The `n` replies to the first prompt come first, then those to the second, and so on.
    replies: Sequence[tuple[Prompt, Sampling, OutputProcessor]]
    n: int
    caller: Caller
    deliver: Deliver
    observers: Sequence[Observer]
    started: float  # on the monotonic clock
    locate: Locate
    token_bytes: TokenBytes
    # Called with all of a reply's chunks when it ends, unless it failed or was cancelled.
    completed: Callable[[Request, Sequence[Chunk]], object] = lambda request, chunks: None
    adaptations: tuple[str, ...] = ()  # as in `Usage`


class Generation:
    """One API request while it runs. Creating it submits all its replies to the engine.

    It gives the engine a listener for each reply, and owns the one stream that their chunks are
    merged into. The stream ends with a chunk that has the usage, or with an error.
    """

    def __init__(self, engine: Engine, call: GenerationSpec) -> None:
        self._engine = engine
        self.call = call
        self._listeners: list[_ReplyListener] = []
        prompts = [prompt for prompt, _, _ in call.replies[:: call.n]]
        # Each prompt counts once, however many replies it has.
        self.prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        # One for each prompt, if the request asks for them.
        self.prompt_logprobs: list[PromptLogprobs] = []
        _, first_sampling, _ = call.replies[0]
        if first_sampling.prompt_logprobs is not None:
            check_count(self.prompt_tokens, call.n, first_sampling.prompt_logprobs)
            self.prompt_logprobs = [
                PromptLogprobs(prompt.tokens, call.token_bytes, self._deliver) for prompt in prompts
            ]
        for index, (prompt, sampling, processor) in enumerate(call.replies):
            if index % call.n > 0:
                prompt = replace(prompt, repeat=True)
                sampling = replace(sampling, prompt_logprobs=None)
            self._listeners.append(_ReplyListener(self, index, prompt, sampling, processor))
        self._failed = False
        engine.submit([listener.request for listener in self._listeners])

    def cancel(self) -> None:
        """Cancel the replies that are still running. Any thread may call this, at any time."""
        for listener in self._listeners:
            if listener.explanation is None:
                self._engine.cancel(listener.request)

    def send(self, event: Event) -> None:
        """Deliver an event. A chunk may first have to wait for its prompt's log probabilities."""
        if self.prompt_logprobs and isinstance(event, Chunk):
            self.prompt_logprobs[event.index // self.call.n].send(event)
        else:
            self._deliver(event)

    def send_last(self, chunk: Chunk) -> None:
        """Deliver one reply's last chunk. If every reply has now ended, add the usage to it."""
        explanations = [
            listener.explanation for listener in self._listeners if listener.explanation is not None
        ]
        if len(explanations) == len(self._listeners):
            chunk = replace(chunk, usage=self._usage(explanations))
        self.send(chunk)

    def _deliver(self, event: Event) -> None:
        """Deliver an event, unless an error has already ended the stream."""
        if not self._failed:
            self._failed = isinstance(event, WarmturnError)
            self.call.deliver(event)

    def _usage(self, explanations: list[Explanation]) -> Usage:
        # A prompt's first reply prefills it for the others, so only first replies count here.
        per_prompt = explanations[:: self.call.n]
        restored: Counter[str] = Counter()
        computed: Counter[str] = Counter()
        for explanation in per_prompt:
            restored += Counter(explanation.restored)
            computed += Counter(explanation.computed)
        total = Explanation(
            matched_tokens=sum(explanation.matched_tokens for explanation in per_prompt),
            restored=dict(restored),
            computed=dict(computed),
            changed=per_prompt[0].changed,
        )
        listeners = self._listeners
        return Usage(
            prompt_tokens=self.prompt_tokens,
            cached_tokens=restored.total(),
            completion_tokens=sum(len(listener.token_times) for listener in listeners),
            cache=total,
            reasoning_tokens=sum(listener.processor.reasoning_tokens for listener in listeners),
            adaptations=self.call.adaptations,
            approximations=self._approximations(),
        )

    def _approximations(self) -> tuple[str, ...]:
        is_blended = any(prompt.blend for prompt, _, _ in self.call.replies)
        return self._engine.approximations + (("blend",) if is_blended else ())


class _ReplyListener:
    """The engine's `Listener` for one reply. The engine calls it on the engine's thread.

    It owns the engine's request for the reply, the chunks sent so far, and the tokens' times.
    """

    def __init__(
        self,
        generation: Generation,
        index: int,
        prompt: Prompt,
        sampling: Sampling,
        processor: OutputProcessor,
    ) -> None:
        self._generation = generation
        self._index = index
        self.processor = processor
        self.request = Request(prompt, sampling, self, lambda: processor.is_eventful)
        self.token_times: list[float] = []  # on the monotonic clock
        self.explanation: Explanation | None = None  # set when the reply ends without an error
        self._chunks: list[Chunk] = []

    @property
    def calls_tools(self) -> bool:
        return self.processor.calls_tools

    @property
    def at_call_boundary(self) -> bool:
        return self.processor.at_call_boundary

    def scored(self, tokens: Sequence[Token]) -> None:
        generation = self._generation
        generation.prompt_logprobs[self._index // generation.call.n].add(tokens)

    def token(self, token: Token) -> bool:
        """Process the next token. Return True if the reply ends with it."""
        self.token_times.append(time.monotonic())
        if chunk := self.processor.push(token) or self._end_token_chunk(token):
            self._chunks.append(chunk)
            self._generation.send(chunk)
        return self.processor.done

    def finish(self, outcome: Outcome | WarmturnError) -> None:
        """Report the reply to the observers, and send its last chunk or its error."""
        try:
            self._finish(outcome)
        except Exception as error:
            # End the stream, or else the client would wait for a last chunk that never comes.
            self._generation.send(WarmturnError(f"the reply could not be finished: {error!r}"))
            raise

    def _end_token_chunk(self, token: Token) -> Chunk | None:
        """Return the log probability of an end token, which only a scored prompt's replies have.

        lm-eval asks for one token after the prompt, and drops the last entry of what comes back.
        Without this one, it would drop the prompt's last token.
        """
        if token.logprob is None or not self._generation.prompt_logprobs:
            return None
        token_bytes = self._generation.call.token_bytes
        top = alternatives_of(token, token_bytes)
        entry = Logprob(token.id, token_bytes(token.id), token.logprob, top)
        return Chunk(self._index, "", logprobs=(entry,))

    def _finish(self, outcome: Outcome | WarmturnError) -> None:
        generation = self._generation
        if isinstance(outcome, WarmturnError):
            self._report("error", None, Explanation())
            generation.send(outcome)
            return
        self.explanation = self._explain(outcome.reuse)
        history_id = outcome.history_id or None
        if outcome.reason == "cancelled":
            self._report("cancelled", history_id, self.explanation)
            # A client that cancels has stopped reading. So a client that does see this error had
            # its reply cancelled by a shutdown.
            generation.send(OverloadedError("the engine shut down before the reply ended"))
            return
        last_chunk = self.processor.close(cut_short=outcome.reason == "length")
        if last_chunk.finish_reason == "length":
            reached_max_tokens = len(self.token_times) == self.request.sampling.max_tokens
            last_chunk = replace(last_chunk, context_full=not reached_max_tokens)
        self._report(str(last_chunk.finish_reason), history_id, self.explanation)
        chunks = [*self._chunks, last_chunk]
        if transcript := self.request.prompt.transcript:
            # This lets the cache recognise the reply when the next turn sends it back.
            transcript.replies.append(digest_reply(chunks))
        generation.call.completed(self.request, chunks)
        generation.send_last(last_chunk)

    def _explain(self, reuse: Reuse) -> Explanation:
        """Convert the cache's account of the prompt into the form that clients see."""
        computed = {str(cause): tokens for cause, tokens in reuse.computed.items()}
        if self.request.prompt.repeat:
            return Explanation(computed=computed)
        changed = None
        if reuse.changed_at is not None:
            changed = self._generation.call.locate(reuse.changed_at, reuse.culprit)
        return Explanation(reuse.matched, reuse.restored, computed, changed)

    def _report(self, outcome: str, history_id: int | None, explanation: Explanation) -> None:
        call = self._generation.call
        times = self.token_times
        seconds = time.monotonic() - call.started
        report = Report(
            caller=call.caller,
            history_id=history_id,
            started=time.time() - seconds,
            seconds=seconds,
            outcome=outcome,
            prompt_tokens=len(self.request.prompt.tokens),
            completion_tokens=len(times),
            cache=explanation,
            first_token_seconds=times[0] - call.started if times else None,
            token_gaps=tuple(after - before for before, after in pairwise(times)),
            repeat=self.request.prompt.repeat,
            adaptations=call.adaptations,
        )
        for observer in call.observers:
            try:
                observer(report)
            except Exception:
                log.exception("an observer failed")

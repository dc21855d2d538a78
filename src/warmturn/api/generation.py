"""Carries one call through the engine, as a stream of chunks and a report on each reply."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Protocol

from warmturn.api.caller import Caller
from warmturn.api.changes import Locate
from warmturn.api.report import Observer, Report
from warmturn.api.results import Chunk, Explanation, Usage
from warmturn.api.transcripts import reply_of
from warmturn.core.request import Outcome, Prompt, Request, Reuse, Sampling, Token
from warmturn.engine import Engine
from warmturn.errors import OverloadedError, WarmturnError

log = logging.getLogger(__name__)

Event = Chunk | WarmturnError
# Called on the engine's thread, so it must not block.
Deliver = Callable[[Event], object]


class Reader(Protocol):
    """Turns one reply's tokens into chunks, on the engine's thread."""

    done: bool  # the reply ends with the last token pushed
    calls_tools: bool
    reasoning_tokens: int

    def push(self, token: Token) -> Chunk | None: ...

    def close(self, cut_short: bool) -> Chunk: ...


@dataclass(frozen=True)
class Call:
    """A call's replies, `n` to each prompt, and where its output goes."""

    replies: Sequence[tuple[Prompt, Sampling, Reader]]
    n: int
    caller: Caller
    deliver: Deliver
    observers: Sequence[Observer]
    started: float  # on the monotonic clock
    locate: Locate
    # Told of a reply that has run to its end, with all its chunks.
    completed: Callable[[Request, Sequence[Chunk]], object] = lambda request, chunks: None


class Generation:
    """The stream ends with a chunk that has the usage, or with an error."""

    def __init__(self, engine: Engine, call: Call) -> None:
        self._engine, self.call = engine, call
        self._replies = [
            _Reply(self, replace(prompt, repeat=index % call.n > 0), sampling, reader)
            for index, (prompt, sampling, reader) in enumerate(call.replies)
        ]
        self.prompt_tokens = sum(len(prompt.tokens) for prompt, _, _ in call.replies[:: call.n])
        self._failed = False
        engine.submit([reply.request for reply in self._replies])

    def cancel(self) -> None:
        """End what is still running. Any thread may call this, at any time."""
        for reply in self._replies:
            if reply.cache is None:
                self._engine.cancel(reply.request)

    def send(self, event: Event) -> None:
        if not self._failed:
            self._failed = isinstance(event, WarmturnError)
            self.call.deliver(event)

    def send_last(self, chunk: Chunk) -> None:
        caches = [reply.cache for reply in self._replies if reply.cache is not None]
        done = len(caches) == len(self._replies)
        self.send(replace(chunk, usage=self._usage(caches)) if done else chunk)

    def _usage(self, caches: list[Explanation]) -> Usage:
        # Of one prompt's replies, the first does the work for the others.
        firsts = caches[:: self.call.n]
        cache = Explanation(
            sum(each.matched_tokens for each in firsts),
            dict(sum((Counter(each.restored) for each in firsts), Counter[str]())),
            dict(sum((Counter(each.computed) for each in firsts), Counter[str]())),
            firsts[0].changed,
        )
        return Usage(
            prompt_tokens=self.prompt_tokens,
            cached_tokens=sum(cache.restored.values()),
            completion_tokens=sum(len(reply.times) for reply in self._replies),
            cache=cache,
            reasoning_tokens=sum(reader.reasoning_tokens for _, _, reader in self.call.replies),
        )


class _Reply:
    """The engine's listener for one reply."""

    def __init__(
        self, generation: Generation, prompt: Prompt, sampling: Sampling, reader: Reader
    ) -> None:
        self._generation, self._reader = generation, reader
        self.request = Request(prompt, sampling, self)
        self.times: list[float] = []  # of its tokens
        self.cache: Explanation | None = None  # once it has ended
        self._chunks: list[Chunk] = []

    @property
    def calls_tools(self) -> bool:
        return self._reader.calls_tools

    def token(self, token: Token) -> bool:
        self.times.append(time.monotonic())
        if chunk := self._reader.push(token):
            self._chunks.append(chunk)
            self._generation.send(chunk)
        return self._reader.done

    def finish(self, outcome: Outcome | WarmturnError) -> None:
        try:
            self._finish(outcome)
        except Exception as error:
            self._generation.send(WarmturnError(f"the reply could not be finished: {error!r}"))
            raise

    def _finish(self, outcome: Outcome | WarmturnError) -> None:
        generation = self._generation
        if isinstance(outcome, WarmturnError):
            self._report("error", 0, Explanation())
            generation.send(outcome)
            return
        self.cache = self._explain(outcome.reuse)
        if outcome.reason == "cancelled":
            self._report("cancelled", outcome.history_id, self.cache)
            # Whoever cancels a generation has stopped reading, so a reader sees only a shutdown.
            generation.send(OverloadedError("the engine shut down before the reply ended"))
            return
        last = self._reader.close(cut_short=outcome.reason == "length")
        self._report(str(last.finish_reason), outcome.history_id, self.cache)
        chunks = [*self._chunks, last]
        if transcript := self.request.prompt.transcript:
            transcript.replies.append(reply_of(chunks))
        generation.call.completed(self.request, chunks)
        generation.send_last(last)

    def _explain(self, reuse: Reuse) -> Explanation:
        computed = {str(cause): tokens for cause, tokens in reuse.computed.items()}
        if self.request.prompt.repeat:
            return Explanation(computed=computed)
        changed = None
        if reuse.changed_at is not None:
            changed = self._generation.call.locate(reuse.changed_at, reuse.culprit)
        return Explanation(reuse.matched, reuse.restored, computed, changed)

    def _report(self, outcome: str, history_id: int, cache: Explanation) -> None:
        call = self._generation.call
        seconds = time.monotonic() - call.started
        report = Report(
            caller=call.caller,
            history_id=history_id,
            started=time.time() - seconds,
            seconds=seconds,
            outcome=outcome,
            prompt_tokens=len(self.request.prompt.tokens),
            completion_tokens=len(self.times),
            cache=cache,
            first_token_seconds=self.times[0] - call.started if self.times else None,
            token_gaps=tuple(after - before for before, after in pairwise(self.times)),
            repeat=self.request.prompt.repeat,
        )
        for observer in call.observers:
            try:
                observer(report)
            except Exception:
                log.exception("an observer failed")

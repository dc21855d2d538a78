"""Turns the engine's tokens for one call into a stream of chunks."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from warmturn.api.options import Options
from warmturn.api.results import Chunk, Logprob, Usage
from warmturn.chat.text import Detokenizer, StopStrings
from warmturn.chat.tokenizer import Tokenizer
from warmturn.engine import Engine
from warmturn.errors import OverloadedError, WarmturnError
from warmturn.request import Outcome, Prompt, Request, Sampling, Token

Event = Chunk | WarmturnError
# Called on the engine's thread, so it must not block.
Deliver = Callable[[Event], object]


class Generation:
    """The `n` replies to each of a call's prompts, numbered prompt by prompt.

    The stream ends with a chunk that has the usage, or with an error. A reply that `continues` its
    prompt's text is decoded as part of that text.
    """

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        defaults: Sampling,
        prompts: Sequence[Prompt],
        options: Options,
        deliver: Deliver,
        continues: bool,
    ) -> None:
        self._engine = engine
        self._deliver = deliver
        self._prompts = prompts
        self._n = options.n
        self._replies: list[_Reply] = []
        self._requests: list[Request] = []
        self._cached: dict[int, int] = {}  # by finished reply
        self._failed = False
        for prompt in prompts:
            context = prompt.tokens[-4:].tolist() if continues else []
            for number in range(options.n):
                text = Detokenizer(tokenizer, context)
                stops = StopStrings(options.stop)
                index = len(self._replies)
                reply = _Reply(self, index, tokenizer, text, stops, defaults.stop_tokens)
                self._replies.append(reply)
                self._requests.append(Request(prompt, options.sampling(defaults, number), reply))
        engine.submit(self._requests)

    def cancel(self) -> None:
        """End what is still running. Any thread may call this, at any time."""
        for index, request in enumerate(self._requests):
            if index not in self._cached:
                self._engine.cancel(request)

    def send(self, event: Event) -> None:
        if not self._failed:
            self._failed = isinstance(event, WarmturnError)
            self._deliver(event)

    def send_last(self, chunk: Chunk, outcome: Outcome) -> None:
        self._cached[chunk.index] = outcome.reuse.cached_tokens
        done = len(self._cached) == len(self._replies)
        self.send(replace(chunk, usage=self._usage()) if done else chunk)

    def _usage(self) -> Usage:
        # Of one prompt's replies, the one with the smallest hit did the work for the others.
        cached = [self._cached[index] for index in range(len(self._replies))]
        return Usage(
            prompt_tokens=sum(len(prompt.tokens) for prompt in self._prompts),
            cached_tokens=sum(min(cached[i : i + self._n]) for i in range(0, len(cached), self._n)),
            completion_tokens=sum(reply.tokens for reply in self._replies),
        )


class _Reply:
    """The engine's listener for one reply."""

    def __init__(
        self,
        generation: Generation,
        index: int,
        tokenizer: Tokenizer,
        text: Detokenizer,
        stops: StopStrings,
        end_tokens: frozenset[int],
    ) -> None:
        self._generation = generation
        self._index = index
        self._bytes = tokenizer.token_bytes
        self._text = text
        self._stops = stops
        self._end_tokens = end_tokens
        self.tokens = 0

    @property
    def calls_tools(self) -> bool:
        return False

    def token(self, token: Token) -> bool:
        self.tokens += 1
        if token.id in self._end_tokens:
            return True
        text = self._stops.push(self._text.push(token.id))
        logprobs: tuple[Logprob, ...] = ()
        if token.logprob is not None:
            top = tuple(Logprob(other, self._bytes(other), value) for other, value in token.top)
            logprobs = (Logprob(token.id, self._bytes(token.id), token.logprob, top),)
        if text or logprobs:
            self._generation.send(Chunk(self._index, text, logprobs))
        return self._stops.found

    def finish(self, outcome: Outcome | WarmturnError) -> None:
        if isinstance(outcome, WarmturnError):
            self._generation.send(outcome)
        elif outcome.reason == "cancelled":
            # Whoever cancels a generation has stopped reading, so a reader sees only a shutdown.
            self._generation.send(OverloadedError("the engine shut down before the reply ended"))
        else:
            text = self._stops.push(self._text.flush()) + self._stops.flush()
            reason = "stop" if self._stops.found else outcome.reason
            self._generation.send_last(Chunk(self._index, text, (), reason), outcome)

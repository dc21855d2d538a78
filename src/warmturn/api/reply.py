"""Turns one reply's tokens into chunks."""

from collections.abc import Sequence

from warmturn.api.results import Chunk, Logprob
from warmturn.chat.conversation import Conversation
from warmturn.chat.template import Template
from warmturn.chat.text import Detokenizer, StopStrings
from warmturn.chat.tokenizer import Encoded, Tokenizer
from warmturn.request import Sampling, Token


class Reader:
    """Runs on the engine's thread. `context` is the end of a prompt whose text the reply goes on."""

    def __init__(
        self,
        index: int,
        tokenizer: Tokenizer,
        end_tokens: frozenset[int],
        stops: Sequence[str],
        context: Sequence[int] = (),
    ) -> None:
        self._index, self._end_tokens = index, end_tokens
        self._bytes = tokenizer.token_bytes
        self._text, self._stops = Detokenizer(tokenizer, list(context)), StopStrings(list(stops))
        self.done = False  # the reply ends with the last token pushed
        self.calls_tools = False
        self.reasoning_tokens = 0

    def push(self, token: Token) -> Chunk | None:
        if token.id in self._end_tokens:
            self.done = True
            return None
        text = self._stops.push(self._text.push(token.id))
        self.done = bool(self._stops.found)
        logprobs: tuple[Logprob, ...] = ()
        if token.logprob is not None:
            top = tuple(Logprob(other, self._bytes(other), value) for other, value in token.top)
            logprobs = (Logprob(token.id, self._bytes(token.id), token.logprob, top),)
        return Chunk(self._index, text, logprobs) if text or logprobs else None

    def close(self, cut_short: bool) -> Chunk:
        """The last chunk. A reply is cut short by its token limit."""
        text = self._stops.push(self._text.flush()) + self._stops.flush()
        return Chunk(
            self._index, text, (), "length" if cut_short and not self._stops.found else "stop"
        )


class Replies:
    """Knows how one model writes its replies."""

    def __init__(
        self, tokenizer: Tokenizer, template: Template, vocab_size: int, end_tokens: frozenset[int]
    ) -> None:
        self._tokenizer, self._end_tokens = tokenizer, end_tokens

    def raw(self, index: int, stops: Sequence[str], context: Sequence[int]) -> Reader:
        return Reader(index, self._tokenizer, self._end_tokens, stops, context)

    def chat(
        self,
        conversation: Conversation,
        prompt: Encoded,
        stops: Sequence[str],
        samplings: Sequence[Sampling],
    ) -> list[tuple[Sampling, Reader]]:
        """For each reply to an adapted conversation: how to sample it, and its reader."""
        return [(each, self.raw(index, stops, ())) for index, each in enumerate(samplings)]

"""Gathers a prompt's log probabilities, and puts them on the first chunk of each of its replies."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from warmturn.api.results import Chunk, Logprob, PromptLogprob
from warmturn.core.request import Token
from warmturn.core.spec import Tokens
from warmturn.errors import RequestError

# In all the replies to one request, counting each token's alternatives. They are held in memory.
MAX_PROMPT_LOGPROBS = 2**20

TokenBytes = Callable[[int], bytes]


def check_count(prompt_tokens: int, replies: int, alternatives: int) -> None:
    """Raise RequestError if a request asks for too many log probabilities of its prompts."""
    count = prompt_tokens * replies * (1 + alternatives)
    if count > MAX_PROMPT_LOGPROBS:
        raise RequestError(
            f"the request asks for {count} log probabilities of prompt tokens, and the limit is "
            f"{MAX_PROMPT_LOGPROBS}: ask for fewer alternatives, or send fewer prompts",
            "prompt_logprobs",
        )


def alternatives_of(token: Token, token_bytes: TokenBytes) -> tuple[Logprob, ...]:
    return tuple(Logprob(other, token_bytes(other), logprob) for other, logprob in token.top)


class PromptLogprobs:
    """Owns one prompt's log probabilities, and the chunks that wait until it has them all.

    Only the prompt's first reply computes them. Its other replies can hit the cache, and so may
    have chunks sooner.
    """

    def __init__(
        self, prompt: Tokens, token_bytes: TokenBytes, send: Callable[[Chunk], object]
    ) -> None:
        self._length = len(prompt)
        self._token_bytes = token_bytes
        self._send = send
        self._entries = [PromptLogprob(first, token_bytes(first)) for first in prompt[:1].tolist()]
        self._waiting: list[Chunk] = []
        self._begun: set[int] = set()  # the replies whose first chunk has been sent

    def add(self, tokens: Sequence[Token]) -> None:
        """Take the prompt's next tokens, as the engine has scored them."""
        for token in tokens:
            utf8 = self._token_bytes(token.id)
            top = alternatives_of(token, self._token_bytes)
            self._entries.append(PromptLogprob(token.id, utf8, token.logprob, token.rank, top))
        self._send_waiting()

    def send(self, chunk: Chunk) -> None:
        """Pass on a chunk of one of the prompt's replies, now or once the prompt is scored."""
        self._waiting.append(chunk)
        self._send_waiting()

    def _send_waiting(self) -> None:
        if len(self._entries) < self._length:
            return
        for chunk in self._waiting:
            if chunk.index not in self._begun:
                self._begun.add(chunk.index)
                chunk = replace(chunk, prompt_logprobs=tuple(self._entries))
            self._send(chunk)
        self._waiting.clear()

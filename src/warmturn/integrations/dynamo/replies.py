"""Writes replies in Dynamo's format. They carry token ids, which its front end turns into text."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from warmturn.api.results import Chunk, Logprob, PromptLogprob, Usage
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.core.request import Token
from warmturn.integrations.dynamo.fields import Body


class Reasoning:
    """Follows one reply into and out of its reasoning, for a `ReasoningBudget`."""

    def __init__(self, markers: tuple[str, str], thinking: bool, may_open: bool) -> None:
        self._opening, self._closing = (marker.encode() for marker in markers)
        self._may_open = may_open
        self._unmatched = b""  # the end of the reply, which may be the beginning of a marker
        self.thinking = thinking
        self.reasoning_tokens = 0

    def push(self, token: bytes) -> None:
        text = self._unmatched + token
        if self.thinking:
            self.reasoning_tokens += 1
            self.thinking = self._closing not in text
            self._unmatched = text[-len(self._closing) :]
        elif self._may_open:
            text = text.lstrip()
            self.thinking = text.startswith(self._opening)
            self._may_open = not self.thinking and self._opening.startswith(text)
            self._unmatched = text.removeprefix(self._opening)


class TokenIdOutputProcessor:
    """The reader of one reply, which decodes no text and parses nothing.

    A `Chunk` has no field for token ids, so each token is passed on as a chunk's only `Logprob`.
    The reader's only state is whether the reply has begun a tool call, and any `Reasoning`.
    """

    done = False
    reasoning_tokens = 0

    def __init__(
        self,
        index: int,
        tokenizer: Tokenizer,
        call_tokens: frozenset[int],
        reasoning: Reasoning | None,
    ) -> None:
        self._reasoning = reasoning
        self._index = index
        self._token_bytes = tokenizer.token_bytes
        self._call_tokens = call_tokens
        self.calls_tools = False
        self.at_call_boundary = False

    @property
    def is_eventful(self) -> bool:
        return bool(self._call_tokens) and not self.calls_tools

    def push(self, token: Token) -> Chunk:
        if self._reasoning:
            self._reasoning.push(self._token_bytes(token.id))
        self.at_call_boundary = token.id in self._call_tokens and not self.calls_tools
        if token.id in self._call_tokens:
            self.calls_tools = True
        top = tuple(
            Logprob(token_id, self._token_bytes(token_id), logprob)
            for token_id, logprob in token.top
        )
        sampled = Logprob(token.id, b"", token.logprob or 0.0, top)
        return Chunk(self._index, "", logprobs=(sampled,))

    def close(self, cut_short: bool) -> Chunk:
        return Chunk(self._index, "", finish_reason="length" if cut_short else "stop")


class OutputWriter:
    """Writes one request's outputs. It owns the prompt's log probabilities until they are sent."""

    def __init__(self, request: Body, worker_id: int) -> None:
        options = request.get("output_options") or {}
        self._with_logprobs = options.get("logprobs") is not None
        self._names_by_id = bool(options.get("return_tokens_as_token_ids"))
        self._worker_id = worker_id
        self._prompt_logprobs: Sequence[PromptLogprob] = ()

    def write(self, chunks: list[Chunk]) -> dict[str, Any]:
        """Join consecutive chunks of one reply into one of Dynamo's outputs."""
        last = chunks[-1]
        self._prompt_logprobs = chunks[0].prompt_logprobs or self._prompt_logprobs
        tokens = [token for chunk in chunks for token in chunk.logprobs]
        output: dict[str, Any] = {"index": last.index, "token_ids": [token.id for token in tokens]}
        if self._with_logprobs and tokens:
            output["log_probs"] = [token.logprob for token in tokens]
            if tokens[0].top:
                output["top_logprobs"] = [self._top_logprobs(token) for token in tokens]
        if last.finish_reason:
            output["finish_reason"] = last.finish_reason
        if usage := last.usage:
            output["completion_usage"] = {
                "prompt_tokens": usage.prompt_tokens,
                "completion_tokens": usage.completion_tokens,
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
                "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            }
            output["engine_data"] = self._engine_data(usage)
        return output

    def _engine_data(self, usage: Usage) -> dict[str, Any]:
        data: dict[str, Any] = {"cache": asdict(usage.cache), "worker_id": self._worker_id}
        if usage.approximations:
            data["approximations"] = list(usage.approximations)
        if self._prompt_logprobs:
            data["prompt_logprobs"] = [_scores(token) for token in self._prompt_logprobs]
        return data

    def _top_logprobs(self, token: Logprob) -> list[dict[str, Any]]:
        entries = []
        for rank, candidate in enumerate(token.top, 1):
            utf8 = f"token_id:{candidate.id}".encode() if self._names_by_id else candidate.utf8
            entry = {
                "rank": rank,
                "token_id": candidate.id,
                "token": utf8.decode(errors="replace"),
                "logprob": candidate.logprob,
                "bytes": list(utf8),
            }
            entries.append(entry)
        return entries


def _scores(token: PromptLogprob) -> dict[str, Any] | None:
    """Return the entries of a prompt's token and its alternatives, by id. The first has none."""
    if token.logprob is None:
        return None
    ranked: list[tuple[int | None, Logprob | PromptLogprob]] = [
        (token.rank, token),
        *enumerate(token.top, 1),
    ]
    return {
        str(each.id): {"logprob": each.logprob, "rank": rank, "decoded_token": each.text}
        for rank, each in ranked
    }

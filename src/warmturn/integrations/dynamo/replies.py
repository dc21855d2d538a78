"""Writes replies in Dynamo's format. They carry token ids, which its front end turns into text."""

from dataclasses import asdict
from typing import Any

from warmturn.api.results import Chunk, Logprob
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.core.request import Token


class TokenIdOutputProcessor:
    """The reader of one reply, which decodes no text and parses nothing.

    A `Chunk` has no field for token ids, so each token is passed on as a chunk's only `Logprob`.
    The reader's only state is whether the reply has begun a tool call.
    """

    done = False
    reasoning_tokens = 0

    def __init__(self, index: int, tokenizer: Tokenizer, call_tokens: frozenset[int]) -> None:
        self._index = index
        self._token_bytes = tokenizer.token_bytes
        self._call_tokens = call_tokens
        self.calls_tools = False
        self.at_call_boundary = False

    def push(self, token: Token) -> Chunk:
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


def dynamo_output(chunks: list[Chunk], with_logprobs: bool) -> dict[str, Any]:
    """Join consecutive chunks of one reply into one of Dynamo's outputs."""
    last = chunks[-1]
    tokens = [token for chunk in chunks for token in chunk.logprobs]
    output: dict[str, Any] = {"index": last.index, "token_ids": [token.id for token in tokens]}
    if with_logprobs and tokens:
        output["log_probs"] = [token.logprob for token in tokens]
        if tokens[0].top:
            output["top_logprobs"] = [_top_logprobs(token) for token in tokens]
    if last.finish_reason:
        output["finish_reason"] = last.finish_reason
    if usage := last.usage:
        output["completion_usage"] = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        output["engine_data"] = {"cache": asdict(usage.cache)}
        if usage.approximations:
            output["engine_data"]["approximations"] = list(usage.approximations)
    return output


def _top_logprobs(token: Logprob) -> list[dict[str, Any]]:
    return [
        {
            "rank": rank,
            "token_id": candidate.id,
            "token": candidate.text,
            "logprob": candidate.logprob,
            "bytes": list(candidate.utf8),
        }
        for rank, candidate in enumerate(token.top, 1)
    ]

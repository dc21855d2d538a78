"""Writes replies as Dynamo takes them: token ids, which its front end turns into text."""

from dataclasses import asdict
from typing import Any

from warmturn.api.results import Chunk, Logprob
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.core.request import Token


class IdReader:
    """Passes each token on as a chunk's one `Logprob`."""

    done = False
    reasoning_tokens = 0

    def __init__(self, index: int, tokenizer: Tokenizer, call_tokens: frozenset[int]) -> None:
        self._index, self._bytes, self._call_tokens = index, tokenizer.token_bytes, call_tokens
        self.calls_tools = False

    def push(self, token: Token) -> Chunk:
        self.calls_tools |= token.id in self._call_tokens
        top = tuple(Logprob(other, self._bytes(other), value) for other, value in token.top)
        logprob = Logprob(token.id, b"", token.logprob or 0.0, top)
        return Chunk(self._index, "", logprobs=(logprob,))

    def close(self, cut_short: bool) -> Chunk:
        return Chunk(self._index, "", finish_reason="length" if cut_short else "stop")


def output(chunks: list[Chunk], logprobs: bool) -> dict[str, Any]:
    """Join consecutive chunks of one reply."""
    last, tokens = chunks[-1], [token for chunk in chunks for token in chunk.logprobs]
    out: dict[str, Any] = {"index": last.index, "token_ids": [token.id for token in tokens]}
    if logprobs and tokens:
        out["log_probs"] = [token.logprob for token in tokens]
        if tokens[0].top:
            out["top_logprobs"] = [_alternatives(token) for token in tokens]
    if last.finish_reason:
        out["finish_reason"] = last.finish_reason
    if usage := last.usage:
        out["completion_usage"] = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        out["engine_data"] = {"cache": asdict(usage.cache)}
    return out


def _alternatives(token: Logprob) -> list[dict[str, Any]]:
    return [
        {
            "rank": rank,
            "token_id": other.id,
            "token": other.text,
            "logprob": other.logprob,
            "bytes": list(other.utf8),
        }
        for rank, other in enumerate(token.top, 1)
    ]

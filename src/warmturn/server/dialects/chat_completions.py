"""OpenAI Chat Completions."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from pydantic import Field

from warmturn.api.caller import Caller
from warmturn.api.generation import Deliver, Generation
from warmturn.api.messages import History
from warmturn.api.options import Options, TopLogprobs, validate
from warmturn.api.reply import needs_grammar
from warmturn.api.results import Chunk, Logprob, ToolCall
from warmturn.errors import RequestError
from warmturn.server.dialects.base import Json, Site, unsupported
from warmturn.server.dialects.openai import OpenAIExchange, Streaming, finite
from warmturn.server.dialects.sizes import within_limits


class _Body(Streaming):
    """The fields that only this dialect has."""

    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    modalities: list[str] = Field(["text"], fail_fast=True)
    functions: Any = None

    def check(self) -> None:
        if set(self.modalities) - {"text"}:
            raise unsupported("modalities", "output other than text")
        if self.functions:
            raise unsupported("functions", "functions, the older form of tools,")
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")


class ChatCompletion(OpenAIExchange):
    fields = (History, Options, _Body)
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, site: Site, data: Any) -> None:
        body = validate(_Body, data)
        body.check()
        super().__init__(site.name, body)
        renamed = {
            "max_tokens": body.max_completion_tokens or data.get("max_tokens"),
            "logprobs": body.top_logprobs if body.logprobs else None,
        }
        self._service = site.service
        self._options = validate(Options, data | renamed)
        self._conversation = within_limits(validate(History, data).conversation())
        self.needs_grammar = needs_grammar(self._conversation)
        self._calls: Counter[int] = Counter()  # streamed so far, by choice

    def start(self, deliver: Deliver, caller: Caller) -> Generation:
        return self._service.chat(self._conversation, self._options, deliver, caller)

    def opening(self) -> Iterator[str]:
        delta = {"role": "assistant", "content": ""}
        for index in range(self._options.n):
            choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            yield self.event([choice])

    def choice(self, chunk: Chunk) -> Json:
        logprobs = None
        if self._options.logprobs is not None:
            content = [
                {**_logprob(token), "top_logprobs": [_logprob(other) for other in token.top]}
                for token in chunk.logprobs
            ]
            logprobs = {"content": content, "refusal": None}
        calls = [_call(call) for call in chunk.tool_calls]
        if self.streamed:
            calls = [{"index": i, **call} for i, call in enumerate(calls, self._calls[chunk.index])]
            self._calls[chunk.index] += len(calls)
        parts = {
            "content": chunk.text,
            "reasoning_content": chunk.reasoning,
            "reasoning": chunk.reasoning,
            "tool_calls": calls,
        }
        present = {name: part for name, part in parts.items() if part}
        if self.streamed:
            return {"delta": present, "logprobs": logprobs}
        message = {"role": "assistant", "content": None if calls else "", "refusal": None}
        return {"message": message | present, "logprobs": logprobs}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _logprob(token: Logprob) -> Json:
    return {"token": token.text, "logprob": finite(token), "bytes": list(token.utf8)}

"""OpenAI's Chat Completions API. `warmturn.api.messages` reads its messages and tools."""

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
from warmturn.server.dialects.base import Json, ServedModel, unsupported
from warmturn.server.dialects.openai import ChoicesTranslator, Streaming, finite_logprob
from warmturn.server.dialects.sizes import check_sizes


class _Body(Streaming):
    """The fields that only this dialect has."""

    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    modalities: list[str] = Field(["text"], fail_fast=True)
    functions: Any = None

    def check(self) -> None:
        """Raise RequestError if the request asks for something that is not served."""
        if set(self.modalities) - {"text"}:
            raise unsupported("modalities", "output other than text")
        if self.functions:
            raise unsupported("functions", "functions, the older form of tools,")
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")


class ChatCompletion(ChoicesTranslator):
    """Owns the conversation and its options, and counts each choice's streamed tool calls."""

    body_models = (History, Options, _Body)
    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, data: Any) -> None:
        body = validate(_Body, data)
        body.check()
        super().__init__(model.name, body)
        # `Options` has these two in the form that the older Completions API gives them.
        translated = {
            "max_tokens": body.max_completion_tokens or data.get("max_tokens"),
            "logprobs": body.top_logprobs if body.logprobs else None,
        }
        self._service = model.service
        self._options = validate(Options, data | translated)
        self._conversation = validate(History, data).conversation()
        check_sizes(self._conversation)
        self.needs_grammar = needs_grammar(self._conversation)
        self._calls_streamed: Counter[int] = Counter()  # by the choice's index

    def start(self, deliver: Deliver, caller: Caller) -> Generation:
        return self._service.chat(self._conversation, self._options, deliver, caller)

    def opening_events(self) -> Iterator[str]:
        delta = {"role": "assistant", "content": ""}
        for index in range(self._options.n):
            choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            yield self.event([choice])

    def choice_fields(self, chunk: Chunk) -> Json:
        logprobs = None
        if self._options.logprobs is not None:
            content = [
                {**_logprob(token), "top_logprobs": [_logprob(other) for other in token.top]}
                for token in chunk.logprobs
            ]
            logprobs = {"content": content, "refusal": None}
        calls = [_tool_call(call) for call in chunk.tool_calls]
        if self.streamed:
            first_index = self._calls_streamed[chunk.index]
            calls = [{"index": index, **call} for index, call in enumerate(calls, first_index)]
            self._calls_streamed[chunk.index] += len(calls)
        parts = {
            "content": chunk.text,
            # Clients differ in which of these two names they read.
            "reasoning_content": chunk.reasoning,
            "reasoning": chunk.reasoning,
            "tool_calls": calls,
        }
        present = {name: part for name, part in parts.items() if part}
        if self.streamed:
            return {"delta": present, "logprobs": logprobs}
        message = {"role": "assistant", "content": None if calls else "", "refusal": None}
        return {"message": message | present, "logprobs": logprobs}


def _tool_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _logprob(token: Logprob) -> Json:
    return {"token": token.text, "logprob": finite_logprob(token), "bytes": list(token.utf8)}

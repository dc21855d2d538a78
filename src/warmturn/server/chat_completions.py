"""OpenAI Chat Completions."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pydantic import Field

from warmturn.api.generation import Deliver, Generation
from warmturn.api.messages import History
from warmturn.api.options import Options, TopLogprobs, validate
from warmturn.api.results import Chunk, Logprob
from warmturn.api.service import Service
from warmturn.chat.conversation import Conversation
from warmturn.errors import RequestError
from warmturn.server.openai import Json, OpenAIExchange, Streaming, finite, unsupported


class _Body(Streaming):
    """The fields that only this dialect has."""

    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    reasoning_effort: str | None = None
    tool_choice: Any = "auto"
    response_format: dict[str, Any] = Field({"type": "text"})
    modalities: list[str] = Field(["text"], fail_fast=True)
    functions: Any = None

    def check(self) -> None:
        if self.tool_choice not in ("auto", "none"):
            raise unsupported("tool_choice", 'a tool_choice other than "auto" or "none"')
        if self.response_format.get("type") != "text":
            raise unsupported("response_format", 'a response_format other than "text"')
        if set(self.modalities) - {"text"}:
            raise unsupported("modalities", "output other than text")
        if self.functions:
            raise unsupported("functions", "functions, the older form of tools,")
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")

    def apply(self, conversation: Conversation) -> Conversation:
        if self.reasoning_effort:
            variables = {"reasoning_effort": self.reasoning_effort, **conversation.variables}
            conversation = replace(conversation, variables=variables)
        return replace(conversation, tools=()) if self.tool_choice == "none" else conversation


class ChatCompletion(OpenAIExchange):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, model: str, data: Any) -> None:
        body = validate(_Body, data)
        body.check()
        super().__init__(model, body)
        renamed = {
            "max_tokens": body.max_completion_tokens or data.get("max_tokens"),
            "logprobs": body.top_logprobs if body.logprobs else None,
        }
        self._service = service
        self._options = validate(Options, data | renamed)
        self._conversation = body.apply(validate(History, data).conversation())

    def start(self, deliver: Deliver) -> Generation:
        return self._service.chat(self._conversation, self._options, deliver)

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
        if self.streamed:
            return {"delta": {"content": chunk.text} if chunk.text else {}, "logprobs": logprobs}
        message = {"role": "assistant", "content": chunk.text, "refusal": None}
        return {"message": message, "logprobs": logprobs}


def _logprob(token: Logprob) -> Json:
    return {"token": token.text, "logprob": finite(token), "bytes": list(token.utf8)}

"""OpenAI's Chat Completions API. `warmturn.api.messages` reads its messages and tools."""

from collections.abc import Iterator
from typing import Any

from pydantic import Field

from warmturn.api.caller import DEFAULT_CALLER, Caller
from warmturn.api.entries import validate_history
from warmturn.api.generation import Deliver, Generation
from warmturn.api.messages import History
from warmturn.api.options import Options, TopLogprobs, validate
from warmturn.api.reply import needs_grammar
from warmturn.api.results import Chunk, Logprob, Result
from warmturn.api.surrogates import mend
from warmturn.api.tools import custom_input
from warmturn.errors import RequestError
from warmturn.server.dialects.base import (
    Json,
    ServedModel,
    TemplateFields,
    refuse_if_asked,
    unsupported,
)
from warmturn.server.dialects.call_stream import CallPiece, CallStream
from warmturn.server.dialects.openai import ChoicesTranslator, Streaming, finite_logprob
from warmturn.server.dialects.prompt_logprobs import prompt_logprobs_field
from warmturn.server.dialects.sizes import check_sizes

_REASONING_IN_TEXT = ("none", "deepseek-legacy")  # the values of `reasoning_format` that ask for it


class _Body(Streaming, TemplateFields):
    """The fields that only this dialect has."""

    max_completion_tokens: int | None = Field(None, ge=-1)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    # vLLM's extensions.
    echo: bool = False
    include_reasoning: bool = True
    # The rest are refused if they ask for anything.
    modalities: list[str] = Field(["text"], fail_fast=True)
    audio: Any = None
    functions: Any = None
    function_call: Any = None
    web_search_options: Any = None
    moderation: Any = None
    add_special_tokens: bool = False
    return_prompt_text: bool = False
    reasoning_format: str = ""  # llama.cpp's
    reasoning_budget_message: str = ""  # llama.cpp's
    separate_reasoning: bool = True  # SGLang's

    def check(self) -> None:
        """Raise RequestError if the request asks for something that is not served."""
        forces_function = self.function_call not in (None, "none", "auto")
        wants_reasoning_in_text = self.reasoning_format in _REASONING_IN_TEXT
        read_reasoning = "read the reply's reasoning_content"
        refuse_if_asked(
            ("modalities", set(self.modalities) - {"text"}, "ask for text only"),
            ("audio", self.audio, "ask for text only"),
            ("functions", self.functions, "use tools"),
            ("function_call", forces_function, "use tool_choice"),
            ("web_search_options", self.web_search_options is not None, "add a tool that searches"),
            ("moderation", self.moderation, "leave it out"),
            *self.template_refusals(),
            ("add_special_tokens", self.add_special_tokens, "the chat template adds them"),
            ("return_prompt_text", self.return_prompt_text, "use /tokenize and /detokenize"),
            ("reasoning_format", wants_reasoning_in_text, read_reasoning),
            ("separate_reasoning", not self.separate_reasoning, read_reasoning),
            ("reasoning_budget_message", self.reasoning_budget_message, "leave it out"),
        )
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")


class ChatCompletion(ChoicesTranslator):
    """Owns the conversation and its options, and follows each choice's streamed tool calls."""

    body_models = (History, Options, _Body)
    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, data: Any, caller: Caller = DEFAULT_CALLER) -> None:
        body = validate(_Body, data)
        body.check()
        super().__init__(model.name, body)
        # `Options` takes these in the form that Completions gives them, where `echo` differs too.
        translated = {"logprobs": body.top_logprobs if body.logprobs else None, "echo": None}
        if body.max_completion_tokens is not None:
            translated["max_tokens"] = body.max_completion_tokens
        self._service = model.service
        self._options = validate(Options, data | translated)
        if self.streamed and self._options.prompt_logprobs is not None:
            raise unsupported("prompt_logprobs", "prompt_logprobs in a stream", "turn stream off")
        history = validate_history(History, data, "messages", model.memo(caller))
        self._conversation = history.conversation()
        check_sizes(self._conversation)
        self.needs_grammar = needs_grammar(self._conversation)
        self._include_reasoning = body.include_reasoning
        last = self._conversation.messages[-1]
        self._echo = mend("".join(last.parts)) if body.echo and last.role == "assistant" else ""
        self._custom_tools = {tool.details.name for tool in history.tools if tool.type == "custom"}
        # These two are by the choice's index. A custom call's input is not JSON, so a client could
        # not tell a part of it from the whole. It is therefore sent whole.
        self._call_streams = [CallStream(self._custom_tools) for _ in range(self._options.n)]
        self._calls_begun = [0] * self._options.n

    def start(self, deliver: Deliver, caller: Caller) -> Generation:
        return self._service.chat(self._conversation, self._options, deliver, caller)

    def response_body(self, result: Result) -> Json:
        body = super().response_body(result)
        if self._options.prompt_logprobs is not None:
            body |= prompt_logprobs_field(result.choices[0].prompt_logprobs)
        return body

    def opening_events(self) -> Iterator[str]:
        delta = {"role": "assistant", "content": self._echo}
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
        pieces = self._call_streams[chunk.index].pieces(chunk)
        if self.streamed:
            calls = [self._call_delta(chunk.index, piece) for piece in pieces]
        else:
            calls = [self._tool_call(piece) for piece in pieces]
        reasoning = chunk.reasoning if self._include_reasoning else ""
        parts = {
            "content": chunk.text if self.streamed else self._echo + chunk.text,
            # Clients differ in which of these two names they read.
            "reasoning_content": reasoning,
            "reasoning": reasoning,
            "tool_calls": calls,
        }
        present = {name: part for name, part in parts.items() if part}
        if self.streamed:
            return {"delta": present, "logprobs": logprobs}
        message = {"role": "assistant", "content": None if calls else "", "refusal": None}
        return {"message": message | present, "logprobs": logprobs}

    def _call_delta(self, choice: int, piece: CallPiece) -> Json:
        """Format a piece of a call. Clients join strings, so only the first has the id and name.

        A call that the model abandons keeps its index, and its arguments never parse.
        """
        if piece.first:
            self._calls_begun[choice] += 1
            delta = self._tool_call(piece)
        else:
            delta = {"function": {"arguments": piece.arguments}}
        return {"index": self._calls_begun[choice] - 1, **delta}

    def _tool_call(self, call: CallPiece) -> Json:
        if call.name in self._custom_tools:
            custom = {"name": call.name, "input": custom_input(call.arguments)}
            return {"id": call.id, "type": "custom", "custom": custom}
        function = {"name": call.name, "arguments": call.arguments}
        return {"id": call.id, "type": "function", "function": function}


def _logprob(token: Logprob) -> Json:
    return {"token": token.text, "logprob": finite_logprob(token), "bytes": list(token.utf8)}

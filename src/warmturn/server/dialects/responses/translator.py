"""Starts a Responses request, and formats the response object and the events about it."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from warmturn.api.caller import DEFAULT_CALLER, Caller
from warmturn.api.entries import validate_history
from warmturn.api.generation import Deliver, Generation
from warmturn.api.options import Options, validate
from warmturn.api.reply import needs_grammar
from warmturn.api.results import Chunk, Result, Usage
from warmturn.errors import ContextOverflowError, RequestError, WarmturnError
from warmturn.server.dialects.base import (
    ErrorInfo,
    Json,
    ServedModel,
    Translator,
    cache_explanation,
    choice_as_chunk,
    new_id,
)
from warmturn.server.dialects.responses.output import OutputWriter
from warmturn.server.dialects.responses.request import Body, State
from warmturn.server.dialects.responses.tools import ToolAdapter


class FailedStream(WarmturnError):
    """A refusal that the client must receive as a stream with status 200, not as an HTTP error."""

    def __init__(self, message: str, events: str) -> None:
        super().__init__(message)
        self.events = events  # the text of the whole stream


class Responses(Translator):
    """Owns the conversation, and the response object, which grows as chunks arrive."""

    body_models = (Options, State, Body)

    def __init__(self, model: ServedModel, data: Any, caller: Caller = DEFAULT_CALLER) -> None:
        validate(State, data).check()
        body = validate_history(Body, data, "input", model.memo(caller))
        body.check()
        tools = ToolAdapter(model, body.tools)
        self.streamed = body.stream
        self._service = model.service
        self._options = body.options(data)
        self._conversation = body.conversation(tools)
        self.needs_grammar = needs_grammar(self._conversation)
        self._compact_threshold = body.compact_threshold
        self._prewarms = body.prompt_cache_options.prewarm
        self._include_reasoning = body.include_reasoning
        packs_reasoning = "reasoning.encrypted_content" in body.include
        self._output = OutputWriter(tools, packs_reasoning, body.max_tool_calls)
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "status": "in_progress",
            "output": self._output.items,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            # SDKs need this field. It stays empty, or several events would repeat every definition.
            "tools": [],
            **body.model_dump(include={"tool_choice", "parallel_tool_calls"}, exclude_none=True),
        }

    def start(self, deliver: Deliver, caller: Caller) -> Generation:
        try:
            self._refuse_to_compact(caller)
            return self._service.chat(self._conversation, self._options, deliver, caller)
        except ContextOverflowError as error:
            if not self.streamed:
                raise
            # Codex compacts its history only if it learns of the overflow from an event.
            events = list(self.opening_events())
            events.append(self.error_event(ErrorInfo.from_exception(error, healthy=True)))
            raise FailedStream(str(error), "".join(events)) from None

    def response_body(self, result: Result) -> Json:
        # Making the events fills in the response, so make them for the whole reply and drop them.
        whole_reply = replace(choice_as_chunk(0, result.choices[0]), usage=result.usage)
        for _ in self.chunk_events(whole_reply):
            pass
        return self._response

    def opening_events(self) -> Iterator[str]:
        yield self._output.event("created", response=self._response)
        yield self._output.event("in_progress", response=self._response)

    def chunk_events(self, chunk: Chunk) -> Iterator[str]:
        if not self._include_reasoning:
            chunk = replace(chunk, reasoning="")
        yield from self._output.write(chunk)
        if chunk.usage:
            if chunk.finish_reason == "length" and not self._prewarms:
                status = "incomplete"
                details = {"reason": "max_output_tokens"}
            else:
                status = "completed"
                details = None
            yield from self._output.end_open_item(status)
            usage = _usage(chunk.usage)
            self._response.update(status=status, incomplete_details=details, usage=usage)
            yield self._output.event(status, response=self._response)

    def keep_alive_event(self) -> str:
        return self._output.event("in_progress", response=self._response)

    def error_event(self, error: ErrorInfo) -> str:
        details = {"code": _error_code(error), "message": error.message}
        failed = self._response | {"status": "failed", "error": details}
        return self._output.event("failed", response=failed)

    def _refuse_to_compact(self, caller: Caller) -> None:
        """Raise RequestError if `context_management` asks for this history to be compacted."""
        if self._compact_threshold is None:
            return
        tokens = self._service.count_tokens(self._conversation, caller)
        if tokens > self._compact_threshold:
            raise RequestError(
                f"the prompt has {tokens} tokens, which is past compact_threshold, and this server "
                "does not compact: shorten the history, or leave context_management out",
                "context_management",
            )


def _error_code(error: ErrorInfo) -> str:
    """Return the code of a failed response. By it, Codex chooses to compact, give up or retry."""
    if error.code == "context_length_exceeded":
        return error.code
    if error.code == "overloaded":
        return "rate_limit_exceeded"
    return "invalid_prompt" if error.status == 400 else "server_error"


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        **cache_explanation(usage),
    }

"""The Python API: `LLM` runs a model in the caller's process."""

import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from os import PathLike, fspath
from queue import SimpleQueue
from typing import Any, Literal, Self, overload

from pydantic import ConfigDict

from warmturn.api.caller import Caller
from warmturn.api.generation import Deliver, Event, Generation
from warmturn.api.image_errors import ImageError
from warmturn.api.keywords import read_settings
from warmturn.api.messages import History
from warmturn.api.options import Options, validate
from warmturn.api.raw_guides import RawGuides
from warmturn.api.results import Chunk, Result, collect
from warmturn.api.service import Service, split_prompts
from warmturn.errors import ModelError, WarmturnError

Stream = Generator[Chunk, None, None]
_Messages = Sequence[Mapping[str, Any]]
_Prompts = str | Sequence[int] | Sequence[str | Sequence[int]]


class _StrictOptions(Options):
    """Unlike the HTTP APIs, the Python API refuses an option that it does not know."""

    model_config = ConfigDict(extra="forbid")

    cache_store: bool = True


class LLM:
    """A model served in this process, with the same cache as `warmturn serve`.

    `model` is a Hugging Face id, a folder or a GGUF file. `settings` are that command's engine
    flags, such as `dtype="float32"` or `disk_cache="4GiB"`. Calls from several threads are batched
    together.
    """

    def __init__(self, model: str | PathLike[str], **settings: Any) -> None:
        if not isinstance(model, str | PathLike):
            raise ModelError(f"model must be a Hugging Face id or a path, not {model!r}")
        self._service = Service(fspath(model), read_settings(settings))
        # The service also closes when this object is collected, or when the interpreter exits.
        self._close = weakref.finalize(self, self._service.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the running requests and write the cache to disk."""
        self._close()

    @overload
    def chat(
        self, messages: _Messages, *, stream: Literal[False] = False, **options: Any
    ) -> Result: ...
    @overload
    def chat(self, messages: _Messages, *, stream: Literal[True], **options: Any) -> Stream: ...
    def chat(self, messages: _Messages, *, stream: bool = False, **options: Any) -> Result | Stream:
        """Reply to messages in OpenAI's form.

        An image may also be a Pillow image or a file's bytes, as `{"type": "image", "image": ...}`.

        `options` are `tools`, `tool_choice`, `parallel_tool_calls`, `response_format`,
        `reasoning_effort`, `chat_template_kwargs`, `continue_final_message`,
        `add_generation_prompt` and those of `complete`.
        """
        chat_fields = {name: options.pop(name, None) for name in History.model_fields}
        conversation = validate(History, chat_fields | {"messages": messages}).conversation()
        validated = validate(_StrictOptions, options)
        caller = Caller(cacheable=validated.cache_store)
        start = partial(self._service.chat, conversation, validated, caller=caller)
        try:
            return self._run(start, stream)
        except ImageError as error:
            raise error.with_field({"messages": messages}) from None

    @overload
    def complete(
        self, prompt: _Prompts, *, stream: Literal[False] = False, **options: Any
    ) -> Result: ...
    @overload
    def complete(self, prompt: _Prompts, *, stream: Literal[True], **options: Any) -> Stream: ...
    def complete(
        self, prompt: _Prompts, *, stream: bool = False, **options: Any
    ) -> Result | Stream:
        """Continue a prompt, which is a text or a list of token ids, or each prompt in a list.

        `options` are the sampling fields of the Completions API, such as `max_tokens`, `stop` and
        `temperature`; `logprobs` and `prompt_logprobs` (how many alternatives to report);
        `response_format` or a guide, such as `guided_choice`; `cache_salt`, `cache_store` and
        `blend`.
        """
        guide_fields = {name: options.pop(name, None) for name in RawGuides.model_fields}
        guides = validate(RawGuides, guide_fields)
        validated = validate(_StrictOptions, options)
        caller = Caller(cacheable=validated.cache_store)
        prompts = split_prompts(prompt)
        start = partial(self._service.complete, prompts, validated, caller=caller, guides=guides)
        return self._run(start, stream)

    def _run(self, start: Callable[[Deliver], Generation], stream: bool) -> Result | Stream:
        chunks = self._stream(start)
        # Run the generator up to its placeholder chunk. Bad input then raises here and not at the
        # first read, and closing a stream that was never read still cancels the generation.
        next(chunks)
        if stream:
            return chunks
        try:
            return collect(chunks)
        finally:
            chunks.close()

    def _stream(self, start: Callable[[Deliver], Generation]) -> Stream:
        """Start a generation, yield a placeholder for `_run` to drop, and then yield its chunks."""
        events: SimpleQueue[Event] = SimpleQueue()
        generation = start(events.put)
        try:
            yield Chunk(0, "")
            while True:
                event = events.get()
                if isinstance(event, WarmturnError):
                    raise event
                yield event
                if event.usage:
                    return
        finally:
            generation.cancel()

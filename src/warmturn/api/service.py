"""A loaded model: conversations and raw prompts go in, and chunks come out."""

import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from warmturn.api.caller import Caller
from warmturn.api.changes import locate_in_conversation, locate_in_raw_prompt
from warmturn.api.generation import Call, Deliver, Generation
from warmturn.api.lookahead import Lookahead
from warmturn.api.options import MAX_REPLIES, Options
from warmturn.api.prompts import render
from warmturn.api.reply import Reader, Replies
from warmturn.api.report import Observer
from warmturn.api.transcripts import transcribe
from warmturn.chat.conversation import Conversation
from warmturn.chat.pacing import LockShare, Pacer, SharingPacer
from warmturn.chat.prompt.defaults import default_sampling
from warmturn.chat.prompt.template import Template
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.core.request import Hints, Mark, Prompt, Sampling
from warmturn.core.spec import Tokens
from warmturn.engine import Engine
from warmturn.errors import ContextOverflowError, RequestError
from warmturn.models import find_model
from warmturn.settings import Settings

_ANYONE = Caller()


class Service:
    """Any thread may call this. Tokenising takes a while, so keep it off an event loop."""

    def __init__(self, model: str | Path, settings: Settings) -> None:
        folder = find_model(str(model))
        self.settings = settings
        self.observers: list[Observer] = []
        self.tokenizer = Tokenizer(folder)
        self._template = Template(
            folder,
            self.tokenizer,
            settings.system_in_place,
            settings.drop_attribution,
            settings.markers_as_text,
        )
        self._defaults = default_sampling(folder, self.tokenizer)
        self.engine = Engine.open(folder, settings)
        end_tokens = self._defaults.stop_tokens
        self._replies = Replies(self.tokenizer, self._template, self.engine.vocab_size, end_tokens)
        self._share = LockShare(lambda: self.engine.has_requests)
        # Counts have an account of their own, so that no prompt rests for their work.
        self._counting_share = LockShare(lambda: self.engine.has_requests)
        self._lookahead = Lookahead(self._template, self.tokenizer, self.engine, self._share)
        self._closing = threading.Lock()
        self._closed = False

    @property
    def healthy(self) -> bool:
        return not self._closed and self.engine.healthy

    @property
    def failure(self) -> str | None:
        """Why the engine can never answer again, once that is so."""
        return self.engine.failure

    def drain(self, seconds: float) -> None:
        """Refuse new work, and wait up to `seconds` for what is running. `close` ends the wait."""
        self.engine.drain(seconds)

    def close(self) -> None:
        """End what is running and write the cache to disk. Later calls wait for the first."""
        with self._closing:
            if not self._closed:
                self._closed = True
                self.engine.close()
                self._lookahead.close()
                self._replies.close()

    def count_tokens(self, conversation: Conversation, caller: Caller = _ANYONE) -> int:
        """Past twice the context, the count is an estimate."""
        pacer = SharingPacer(self._counting_share, caller.check_present, caller.hung_up.wait)
        adapted = self._template.adapt(conversation, pacer)
        try:
            text = self._template.render(adapted, pacer, self._longest_prompt)
            return self.tokenizer.count(text, self._longest_prompt, pacer)
        except ContextOverflowError as error:
            pacer.pause()  # an estimate has its cost too
            return error.tokens

    def chat(
        self,
        conversation: Conversation,
        options: Options,
        deliver: Deliver,
        caller: Caller = _ANYONE,
    ) -> Generation:
        started = time.monotonic()
        pacer = self._pacer(caller)
        rendered = render(self._template, self.tokenizer, conversation, self._longest_prompt, pacer)
        prompt = _prompt(rendered.encoded.tokens, rendered.marks, options, caller)
        prompt = replace(prompt, transcript=transcribe(self._template, rendered, pacer))
        samplings = [options.sampling(self._defaults, number) for number in range(options.n)]
        readers = self._replies.chat(
            rendered.conversation, rendered.encoded, options.stop, samplings, caller, pacer
        )
        replies = [(prompt, sampling, reader) for sampling, reader in readers]
        locate = partial(locate_in_conversation, conversation, rendered)
        call = Call(replies, options.n, caller, deliver, self.observers, started, locate)
        if self.settings.idle_prefill and caller.cacheable and options.n == 1:
            call = replace(call, completed=partial(self._lookahead.completed, rendered))
        return Generation(self.engine, call)

    def complete(
        self, prompts: Sequence[Any], options: Options, deliver: Deliver, caller: Caller = _ANYONE
    ) -> Generation:
        """Continue each prompt: a text, or a list of token ids."""
        started = time.monotonic()
        if len(prompts) * options.n > MAX_REPLIES:
            raise RequestError(
                f"{len(prompts)} prompts with n = {options.n} ask for more than the limit of "
                f"{MAX_REPLIES} replies",
                "prompt",
            )
        replies: list[tuple[Prompt, Sampling, Reader]] = []
        pacer = self._pacer(caller)
        for raw in prompts:
            pacer.pause()
            prompt = _prompt(self._raw_tokens(raw, pacer), (), options, caller)
            for number in range(options.n):
                reader = self._replies.raw(len(replies), options.stop, prompt.tokens[-4:].tolist())
                replies.append((prompt, options.sampling(self._defaults, number), reader))
        locate = locate_in_raw_prompt
        call = Call(replies, options.n, caller, deliver, self.observers, started, locate)
        return Generation(self.engine, call)

    @property
    def _longest_prompt(self) -> int:
        return self.engine.context_length - 1

    def _pacer(self, caller: Caller) -> Pacer:
        return SharingPacer(self._share, caller.check_present, caller.hung_up.wait)

    def _raw_tokens(self, prompt: Any, pacer: Pacer) -> Tokens:
        if isinstance(prompt, str):
            return self.tokenizer.encode_raw(prompt, self._longest_prompt, pacer)
        if len(prompt) > self._longest_prompt:
            raise ContextOverflowError(len(prompt), self._longest_prompt)
        size = self.engine.vocab_size
        if not all(type(token) is int and 0 <= token < size for token in prompt):
            raise RequestError(f"token ids must be whole numbers from 0 to {size - 1}", "prompt")
        return np.array(prompt, np.int32)


def _prompt(tokens: Tokens, marks: tuple[Mark, ...], options: Options, caller: Caller) -> Prompt:
    hints = Hints(caller.session, caller.subagent)
    return Prompt(tokens, marks, options.cache_salt, hints, caller.tenant, caller.cacheable)


def split_prompts(prompt: Any) -> list[Any]:
    """List the prompts in a text, a list of token ids, or a list of either."""
    if isinstance(prompt, str):
        return [prompt]
    if isinstance(prompt, list | tuple) and prompt:
        if not isinstance(prompt[0], str | list | tuple):
            return [prompt]
        if all(isinstance(one, str | list | tuple) for one in prompt):
            return list(prompt)
    raise RequestError("prompt must be a text, a list of token ids or a list of those", "prompt")

"""A loaded model. It turns a conversation or a raw prompt into a running `Generation`."""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from warmturn.api.blending import mark_chunks
from warmturn.api.caller import DEFAULT_CALLER, Caller
from warmturn.api.changes import locate_in_conversation, locate_in_raw_prompt
from warmturn.api.generation import Deliver, Generation, GenerationSpec, OutputProcessor
from warmturn.api.guides import Guides
from warmturn.api.image_loader import ImageLoader
from warmturn.api.next_turn import NextTurnPredictor
from warmturn.api.options import MAX_REPLIES, Options
from warmturn.api.prompts import place_images, render, render_text
from warmturn.api.reply import OutputProcessorFactory
from warmturn.api.report import Observer
from warmturn.api.transcripts import transcribe
from warmturn.chat.conversation import Conversation
from warmturn.chat.memo import Memo, MemoStore
from warmturn.chat.pacing import GilShare, Pacer, SharingPacer
from warmturn.chat.prompt.images import ImageTokens
from warmturn.chat.prompt.sampling_defaults import default_sampling
from warmturn.chat.prompt.template import Template
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.core.request import Hints, Mark, Prompt, Sampling
from warmturn.core.spec import Tokens
from warmturn.engine import Engine
from warmturn.errors import ContextOverflowError, RequestError
from warmturn.runner.loading import find
from warmturn.settings import Settings

log = logging.getLogger(__name__)

_NO_GUIDES = Guides()
_TEMPLATE_HAS_NO_IMAGES = (
    "Images will be replaced by placeholders, since the chat template does not write the token %s "
    "for one. Give --chat-template one that does"
)


class Service:
    """Owns one model's engine, tokenizer and chat template, and the observers of its replies.

    Any thread may call it. The methods that take a prompt render and tokenise on the calling
    thread, which takes a while, so do not call them on an event loop.
    """

    def __init__(self, model: str | Path, settings: Settings) -> None:
        path = find(str(model), settings)
        self.settings = settings
        self.observers: list[Observer] = []
        self.tokenizer = Tokenizer(path)
        make_template = partial(
            Template,
            path,
            self.tokenizer,
            settings.system_in_place,
            settings.drop_attribution,
            settings.markers_as_text,
            settings.chat_template,
            settings.stable_prompts,
        )
        self._template = make_template()  # a bad template is reported before the model is loaded
        # The template's source: a text, several of them by name, or None.
        self.chat_template = self._template.source
        self._default_sampling = default_sampling(path, self.tokenizer)
        self.engine = Engine.open(path, settings)
        self.images: ImageLoader | None = None  # None unless the model is shown images
        if image_format := self.engine.image_format:
            feature = self.tokenizer.token_bytes(image_format.token_id).decode()
            tokens = ImageTokens(image_format.marker, feature, image_format.token_id)
            self._template = make_template(image_tokens=tokens)
            if self._template.shows_images:
                self.images = ImageLoader(image_format, settings)
            else:
                log.warning(_TEMPLATE_HAS_NO_IMAGES, image_format.marker)
        end_tokens = self._default_sampling.stop_tokens
        self._replies = OutputProcessorFactory(
            self.tokenizer, self._template, self.engine.vocab_size, end_tokens
        )
        # These limit how long rendering may hold the GIL while the engine is busy. Token counting
        # has a separate account, so that it never makes a real prompt wait.
        self._prompt_account = GilShare(lambda: self.engine.has_requests)
        self._counting_account = GilShare(lambda: self.engine.has_requests)
        self._memos = MemoStore()
        self._next_turn = NextTurnPredictor(
            self._template, self.tokenizer, self.engine, self._prompt_account
        )
        self._close_lock = threading.Lock()
        self._closed = False

    @property
    def healthy(self) -> bool:
        return not self._closed and self.engine.healthy

    @property
    def failure(self) -> str | None:
        """Why the engine has stopped for good, or None while it works."""
        return self.engine.failure

    def drain(self, seconds: float) -> None:
        """Refuse new requests, and wait up to `seconds` for running ones. `close` ends the wait."""
        self.engine.drain(seconds)

    def close(self) -> None:
        """End the running requests and write the cache to disk. Later calls wait for the first."""
        with self._close_lock:
            if not self._closed:
                self._closed = True
                self.engine.close()
                self._next_turn.close()
                self._replies.close()
                if self.images:
                    self.images.fetcher.close()

    def memo(self, caller: Caller, salt: str) -> Memo:
        """Return the work on earlier prompts that a request may reuse."""
        return self._memos.memo(caller.tenant, salt, caller.cacheable)

    def count_tokens(self, conversation: Conversation, caller: Caller = DEFAULT_CALLER) -> int:
        """Return the length of a conversation's prompt. Past twice the context, it is estimated."""
        pacer = self._counting_pacer(caller)
        memo = self.memo(caller, caller.salt)
        try:
            conversation = self._load_images(
                conversation, self._longest_prompt, caller, pacer, memo
            )
            text = render_text(self._template, conversation, self._longest_prompt, pacer, memo)
            return self.tokenizer.count(text, self._longest_prompt, pacer, memo)
        except ContextOverflowError as error:
            pacer.pause()  # charge the account for the work that the estimate took
            return error.tokens

    def tokenize_conversation(
        self, conversation: Conversation, limit: int, caller: Caller = DEFAULT_CALLER
    ) -> list[int]:
        """Return the prompt that `chat` would use. Past `limit`, raise ContextOverflowError."""
        pacer = self._counting_pacer(caller)
        memo = self.memo(caller, caller.salt)
        conversation = self._load_images(conversation, limit, caller, pacer, memo)
        text = render_text(self._template, conversation, limit, pacer, memo)
        tokens: list[int] = self.tokenizer.encode(text, limit, pacer, memo).tokens.tolist()
        return tokens

    def tokenize_text(
        self, text: str, add_special_tokens: bool, limit: int, caller: Caller = DEFAULT_CALLER
    ) -> list[int]:
        """Return the prompt that `complete` would use. Past `limit`, raise ContextOverflowError."""
        pacer = self._counting_pacer(caller)
        memo = self.memo(caller, caller.salt)
        tokens: list[int] = self._encode_raw(text, add_special_tokens, limit, pacer, memo).tolist()
        return tokens

    def check_token_ids(self, tokens: Sequence[Any], param: str) -> None:
        """Raise RequestError, naming the field `param`, unless all are in the vocabulary."""
        vocab_size = self.engine.vocab_size
        if not all(type(token) is int and 0 <= token < vocab_size for token in tokens):
            raise RequestError(f"token ids must be whole numbers from 0 to {vocab_size - 1}", param)

    def chat(
        self,
        conversation: Conversation,
        options: Options,
        deliver: Deliver,
        caller: Caller = DEFAULT_CALLER,
    ) -> Generation:
        """Start `options.n` replies to a conversation. `deliver` receives their chunks."""
        started = time.monotonic()
        if options.add_special_tokens:
            raise RequestError(
                "add_special_tokens is not supported for a conversation, whose chat template adds "
                "them: leave it out",
                "add_special_tokens",
            )
        pacer = self._pacer(caller)
        memo = self.memo(caller, options.cache_salt)
        limit = self._longest_prompt
        conversation = self._load_images(conversation, limit, caller, pacer, memo)
        rendered = render(self._template, self.tokenizer, conversation, limit, pacer, memo)
        prompt = _engine_prompt(rendered.encoded.tokens, rendered.marks, options, caller)
        prompt = replace(
            prompt,
            transcript=transcribe(self._template, rendered, pacer),
            images=place_images(rendered.encoded, self.engine.image_format),
        )
        [prompt] = self._with_chunks([prompt], options, pacer)
        samplings = [
            options.sampling(self._default_sampling, number) for number in range(options.n)
        ]
        prepared = self._replies.chat(
            rendered.conversation, rendered.encoded, options.stop, samplings, caller, pacer
        )
        replies = [(prompt, sampling, processor) for sampling, processor in prepared]
        locate = partial(locate_in_conversation, rendered)
        token_bytes = self.tokenizer.token_bytes
        call = GenerationSpec(
            replies, options.n, caller, deliver, self.observers, started, locate, token_bytes
        )
        call = replace(call, adaptations=rendered.conversation.adaptations)
        has_one_reply = options.n == 1 and options.max_tokens != 0
        # The next prompt's chunks are not known, so a blended one's state cannot be prepared.
        is_predictable = has_one_reply and prompt.blend is None
        if self.settings.idle_prefill and caller.cacheable and is_predictable:
            call = replace(call, completed=partial(self._next_turn.on_reply_completed, rendered))
        return Generation(self.engine, call)

    def complete(
        self,
        prompts: Sequence[Any],
        options: Options,
        deliver: Deliver,
        caller: Caller = DEFAULT_CALLER,
        guides: Guides = _NO_GUIDES,
    ) -> Generation:
        """Start `options.n` continuations of each prompt, which is a text or a list of token ids.

        `deliver` receives their chunks. With `guides`, this waits until their grammar is compiled.
        """
        started = time.monotonic()
        if len(prompts) * options.n > MAX_REPLIES:
            raise RequestError(
                f"{len(prompts)} prompts with n = {options.n} ask for more than the limit of "
                f"{MAX_REPLIES} replies",
                "prompt",
            )
        memo = self.memo(caller, options.cache_salt)
        add_special_tokens = options.add_special_tokens is not False
        replies: list[tuple[Prompt, Sampling, OutputProcessor]] = []
        pacer = self._pacer(caller)
        constraint = self._replies.raw_constraint(guides, caller, pacer)
        engine_prompts = []
        for raw_prompt in prompts:
            pacer.pause()
            tokens = self._raw_tokens(raw_prompt, add_special_tokens, pacer, memo)
            engine_prompts.append(_engine_prompt(tokens, (), options, caller))
        for prompt in self._with_chunks(engine_prompts, options, pacer):
            for number in range(options.n):
                sampling = options.sampling(self._default_sampling, number)
                sampling = replace(sampling, constraint=constraint)
                processor = self._replies.raw(len(replies), options.stop, prompt.tokens, sampling)
                replies.append((prompt, sampling, processor))
        locate = locate_in_raw_prompt
        token_bytes = self.tokenizer.token_bytes
        call = GenerationSpec(
            replies, options.n, caller, deliver, self.observers, started, locate, token_bytes
        )
        return Generation(self.engine, call)

    @property
    def _longest_prompt(self) -> int:
        """The most tokens that a prompt may have and still leave room to generate one."""
        return self.engine.context_length - 1

    def _load_images(
        self, conversation: Conversation, limit: int, caller: Caller, pacer: Pacer, memo: Memo
    ) -> Conversation:
        """Return the conversation with its images, if the model sees. If not, they stay unread."""
        if self.images is None:
            return conversation
        return self.images.load(conversation, limit, caller, pacer, memo)

    def _with_chunks(self, prompts: list[Prompt], options: Options, pacer: Pacer) -> list[Prompt]:
        """Return the prompts with the chunks that the request marks for blending, if any."""
        if options.blend is None:
            return prompts
        if reason := self.engine.blend_refusal:
            raise RequestError(f"blend cannot be used, since {reason}: leave it out", "blend")
        if options.prompt_logprobs is not None:
            raise RequestError(
                "blend skips tokens, so it cannot give the prompt's log probabilities: ask for "
                "only one of the two",
                "blend",
            )
        return mark_chunks(prompts, options.blend, self.tokenizer.token_bytes, pacer)

    def _pacer(self, caller: Caller) -> Pacer:
        return SharingPacer(self._prompt_account, caller.raise_if_hung_up, caller.hung_up.wait)

    def _counting_pacer(self, caller: Caller) -> Pacer:
        return SharingPacer(self._counting_account, caller.raise_if_hung_up, caller.hung_up.wait)

    def _encode_raw(
        self, text: str, add_special_tokens: bool, limit: int, pacer: Pacer, memo: Memo
    ) -> Tokens:
        if add_special_tokens:
            return self.tokenizer.encode_raw(text, limit, pacer, memo)
        return self.tokenizer.encode(text, limit, pacer, memo).tokens

    def _raw_tokens(
        self, prompt: Any, add_special_tokens: bool, pacer: Pacer, memo: Memo
    ) -> Tokens:
        """Tokenise a text, or check a list of token ids."""
        if isinstance(prompt, str):
            return self._encode_raw(prompt, add_special_tokens, self._longest_prompt, pacer, memo)
        if len(prompt) > self._longest_prompt:
            raise ContextOverflowError(len(prompt), self._longest_prompt)
        self.check_token_ids(prompt, "prompt")
        return np.array(prompt, np.int32)


def _engine_prompt(
    tokens: Tokens, marks: tuple[Mark, ...], options: Options, caller: Caller
) -> Prompt:
    hints = Hints(caller.session, caller.subagent)
    return Prompt(tokens, marks, options.cache_salt, hints, caller.tenant, caller.cacheable)


def split_prompts(prompt: Any) -> list[Any]:
    """Return a list of prompts, given one prompt (a text or token ids) or a list of them."""
    if isinstance(prompt, str):
        return [prompt]
    if isinstance(prompt, list | tuple) and prompt:
        if not isinstance(prompt[0], str | list | tuple):
            return [prompt]
        if all(isinstance(entry, str | list | tuple) for entry in prompt):
            return list(prompt)
    raise RequestError("prompt must be a text, a list of token ids or a list of those", "prompt")

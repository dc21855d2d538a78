"""A loaded model: conversations and raw prompts go in, and chunks come out."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from warmturn.api.generation import Deliver, Generation
from warmturn.api.options import MAX_REPLIES, Options
from warmturn.chat.conversation import Conversation
from warmturn.chat.defaults import default_sampling
from warmturn.chat.marks import find_marks
from warmturn.chat.template import Template
from warmturn.chat.tokenizer import Tokenizer
from warmturn.engine import Engine
from warmturn.errors import ContextOverflowError, RequestError
from warmturn.models import find_model
from warmturn.request import Prompt
from warmturn.settings import Settings
from warmturn.spec import Tokens


class Service:
    """Any thread may call this. Tokenising takes a while, so keep it off an event loop."""

    def __init__(self, model: str | Path, settings: Settings) -> None:
        folder = find_model(str(model))
        self.tokenizer = Tokenizer(folder)
        self._template = Template(folder, self.tokenizer)
        self._defaults = default_sampling(folder, self.tokenizer)
        self.engine = Engine.open(folder, settings)
        self._closing = threading.Lock()
        self._closed = False

    @property
    def healthy(self) -> bool:
        return not self._closed and self.engine.healthy

    def close(self) -> None:
        """End what is running and write the cache to disk. Later calls wait for the first."""
        with self._closing:
            if not self._closed:
                self._closed = True
                self.engine.close()

    def chat(self, conversation: Conversation, options: Options, deliver: Deliver) -> Generation:
        conversation = self._template.adapt(conversation)
        encoded = self.tokenizer.encode(self._template.render(conversation), self._longest_prompt)
        marks = find_marks(self._template, self.tokenizer, conversation, encoded)
        prompt = Prompt(encoded.tokens, marks, options.cache_salt)
        return self._start([prompt], options, deliver, continues=False)

    def complete(self, prompts: Sequence[Any], options: Options, deliver: Deliver) -> Generation:
        """Continue each prompt: a text, or a list of token ids."""
        if len(prompts) * options.n > MAX_REPLIES:
            raise RequestError(
                f"{len(prompts)} prompts with n = {options.n} ask for more than the limit of "
                f"{MAX_REPLIES} replies",
                "prompt",
            )
        encoded = [Prompt(self._raw_tokens(prompt), salt=options.cache_salt) for prompt in prompts]
        return self._start(encoded, options, deliver, continues=True)

    @property
    def _longest_prompt(self) -> int:
        return self.engine.context_length - 1

    def _raw_tokens(self, prompt: Any) -> Tokens:
        if isinstance(prompt, str):
            return self.tokenizer.encode_raw(prompt, self._longest_prompt)
        if len(prompt) > self._longest_prompt:
            raise ContextOverflowError(len(prompt), self._longest_prompt)
        size = self.engine.vocab_size
        if not all(type(token) is int and 0 <= token < size for token in prompt):
            raise RequestError(f"token ids must be whole numbers from 0 to {size - 1}", "prompt")
        return np.array(prompt, np.int32)

    def _start(
        self, prompts: list[Prompt], options: Options, deliver: Deliver, continues: bool
    ) -> Generation:
        return Generation(
            self.engine, self.tokenizer, self._defaults, prompts, options, deliver, continues
        )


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

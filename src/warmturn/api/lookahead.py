"""Prepares the next prompt's history, where the template will write it unlike it was computed."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from threading import BoundedSemaphore

from warmturn.api.caller import Caller
from warmturn.api.prompts import Rendered, render
from warmturn.api.results import Chunk
from warmturn.chat.conversation import Message
from warmturn.chat.pacing import LockShare, SharingPacer
from warmturn.chat.prompt.template import Template
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.core.request import Request
from warmturn.engine import Engine
from warmturn.errors import RequestError

log = logging.getLogger(__name__)

_BACKLOG = 16  # histories that may wait to be rendered


class Lookahead:
    """After a finished answer comes a user message, at which many templates drop all reasoning."""

    def __init__(
        self, template: Template, tokenizer: Tokenizer, engine: Engine, share: LockShare
    ) -> None:
        self._template, self._tokenizer, self._engine = template, tokenizer, engine
        self._share = share
        self._caller = Caller()  # hangs up at `close`
        self._worker = ThreadPoolExecutor(1, "warmturn-lookahead")
        self._room = BoundedSemaphore(_BACKLOG)

    def completed(self, rendered: Rendered, request: Request, chunks: Sequence[Chunk]) -> None:
        if chunks[-1].finish_reason == "stop" and self._room.acquire(blocking=False):
            with suppress(RuntimeError):  # it has been closed
                self._worker.submit(self._prepare, rendered, request, chunks)

    def close(self) -> None:
        self._caller.hung_up.set()
        self._worker.shutdown(cancel_futures=True)

    def _prepare(self, rendered: Rendered, request: Request, chunks: Sequence[Chunk]) -> None:
        try:
            self._warm(rendered, request, chunks)
        except RequestError:
            pass  # the next prompt will be refused too, and its sender told why
        except Exception:
            log.exception("the next prompt could not be foreseen")
        finally:
            self._room.release()

    def _warm(self, rendered: Rendered, request: Request, chunks: Sequence[Chunk]) -> None:
        text = "".join(chunk.text for chunk in chunks)
        reasoning = "".join(chunk.reasoning for chunk in chunks)
        answer, question = Message("assistant", (text,), reasoning or None), Message("user", ("?",))
        before = rendered.conversation
        after = replace(before, messages=(*before.messages, answer, question))
        pacer = SharingPacer(self._share, self._caller.check_present, self._caller.hung_up.wait)
        written = self._template.render(self._template.adapt(after, pacer), pacer)
        prompt = rendered.encoded.text
        if written.startswith(prompt) and written.find(reasoning.strip(), len(prompt)) >= 0:
            return  # the history stays as it was computed
        limit = self._engine.context_length - 1
        later = render(self._template, self._tokenizer, after, limit, pacer)
        start = later.outline.starts.get(len(later.conversation.messages) - 1)
        if start is None:
            return
        marks = [mark for mark in later.marks if mark.position <= later.encoded.count(start)]
        if marks:
            tokens = later.encoded.tokens[: marks[-1].position]
            self._engine.warm(
                replace(request.prompt, tokens=tokens, marks=tuple(marks[:-1])), request
            )

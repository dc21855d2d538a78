"""Predicts how a conversation's next prompt will begin, so that an idle engine can prefill it.

A finished answer is followed by a user message, and at that point many chat templates drop the
reasoning from all earlier replies. The next prompt then differs from the tokens that were just
computed, and would miss the cache.
"""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from threading import BoundedSemaphore

from warmturn.api.caller import Caller
from warmturn.api.prompts import RenderedPrompt, place_images, render, render_text
from warmturn.api.results import Chunk
from warmturn.chat.conversation import Message
from warmturn.chat.pacing import GilShare, SharingPacer
from warmturn.chat.prompt.image_tags import count_tags
from warmturn.chat.prompt.template import Template
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.core.request import Request
from warmturn.engine import Engine
from warmturn.errors import RequestError

log = logging.getLogger(__name__)

_MAX_PENDING = 16  # conversations that may wait to be rendered. Any more are skipped


class NextTurnPredictor:
    """Owns the thread that renders predicted prompts, and the limit on its queue."""

    def __init__(
        self, template: Template, tokenizer: Tokenizer, engine: Engine, gil_account: GilShare
    ) -> None:
        self._template = template
        self._tokenizer = tokenizer
        self._engine = engine
        self._gil_account = gil_account
        self._caller = Caller()  # `close` makes it hang up, which interrupts a rendering
        self._worker = ThreadPoolExecutor(1, "warmturn-lookahead")
        self._free_places = BoundedSemaphore(_MAX_PENDING)

    def on_reply_completed(
        self, rendered: RenderedPrompt, request: Request, chunks: Sequence[Chunk]
    ) -> None:
        """Queue a prediction if the reply is a finished answer. This never blocks."""
        if chunks[-1].finish_reason == "stop" and self._free_places.acquire(blocking=False):
            with suppress(RuntimeError):  # the worker has been shut down
                self._worker.submit(self._run_job, rendered, request, chunks)

    def close(self) -> None:
        self._caller.hung_up.set()
        self._worker.shutdown(cancel_futures=True)

    def _run_job(self, rendered: RenderedPrompt, request: Request, chunks: Sequence[Chunk]) -> None:
        try:
            self._predict(rendered, request, chunks)
        except RequestError:
            pass  # the real next prompt will be refused too, and its client will be told why
        except Exception:
            log.exception("the next prompt could not be foreseen")
        finally:
            self._free_places.release()

    def _predict(self, rendered: RenderedPrompt, request: Request, chunks: Sequence[Chunk]) -> None:
        """Render the next turn with a placeholder question, and offer its prefix to the engine."""
        text = "".join(chunk.text for chunk in chunks)
        reasoning = "".join(chunk.reasoning for chunk in chunks)
        this_turn = rendered.original
        history = this_turn.messages
        answer = Message("assistant", (text,), reasoning or None)
        if this_turn.continue_final_message:
            begun = rendered.conversation.sent[-1]
            if count_tags(begun.parts[0]):
                return  # its images have become tags, which cannot be adapted again
            whole_reasoning = (begun.reasoning or "") + reasoning
            answer = replace(
                begun, parts=(begun.parts[0] + text,), reasoning=whole_reasoning or None
            )
            history = history[:-1]
        elif not this_turn.add_generation_prompt:
            return  # the reply is not an assistant's turn
        next_turn = replace(
            this_turn,
            messages=(*history, answer, Message("user", ("?",))),
            continue_final_message=False,
            add_generation_prompt=True,
        )

        caller = self._caller
        pacer = SharingPacer(self._gil_account, caller.raise_if_hung_up, caller.hung_up.wait)
        this_text = rendered.encoded.text
        next_text = render_text(self._template, next_turn, None, pacer, rendered.memo)
        keeps_prompt = next_text.startswith(this_text)
        if keeps_prompt and next_text.find(reasoning.strip(), len(this_text)) >= 0:
            return  # the template keeps the reasoning too, so the next turn will hit as it is

        limit = self._engine.context_length - 1
        predicted = render(self._template, self._tokenizer, next_turn, limit, pacer, rendered.memo)
        question_start = predicted.outline.starts.get(len(next_turn.messages) - 1)
        if question_start is None:
            return
        # The real question is not known, so prefill only up to the last mark before it.
        known_tokens = predicted.encoded.count(question_start)
        marks = [mark for mark in predicted.marks if mark.position <= known_tokens]
        if not marks:
            return
        tokens = predicted.encoded.tokens[: marks[-1].position]
        # Without the earlier reasoning, the images have moved.
        images = place_images(predicted.encoded, self._engine.image_format)
        prompt = replace(request.prompt, tokens=tokens, marks=tuple(marks[:-1]), images=images)
        self._engine.prefill_when_idle(prompt, request)

"""Finds the chunks that a request marks among its prompt's tokens."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from warmturn.api.options import BlendOptions
from warmturn.api.prompt_logprobs import TokenBytes
from warmturn.chat.pacing import Pacer
from warmturn.core.blend import HEAD_TOKENS, Blend
from warmturn.core.request import Prompt
from warmturn.errors import RequestError

MAX_OCCURRENCES = 1024  # of all the chunks, in all of a request's prompts

# A chunk's first and last words may form tokens with the text beside them, which differs from one
# prompt to the next. So they are left out, if they end within this many bytes.
_LONGEST_WORD = 32
_WHITE_SPACE = re.compile(rb"\s+")


def mark_chunks(
    prompts: Sequence[Prompt], options: BlendOptions, token_bytes: TokenBytes, pacer: Pacer
) -> list[Prompt]:
    """Return the prompts with their chunks marked. Each chunk must occur in at least one."""
    texts = [_PromptText(prompt, token_bytes) for prompt in prompts]
    # A chunk's text may also occur inside a longer chunk, which then takes that place.
    chunks = [chunk.strip() for chunk in options.chunks]
    occurrences = 0
    for chunk in sorted(dict.fromkeys(chunks), key=len, reverse=True):
        pacer.pause()
        spellings = _spellings(chunk)
        before = occurrences
        for text, spelling in product(texts, spellings):
            occurrences += text.take(spelling, most=MAX_OCCURRENCES - occurrences)
        if occurrences == before:
            param = f"blend.chunks.{chunks.index(chunk)}"
            if any(spelling in text.utf8 for text in texts for spelling in spellings):
                reason = "overlaps another chunk: mark each part of the prompt only once"
            else:
                reason = "is not in the prompt: give its text exactly as the prompt has it"
            raise RequestError(f"{param}: the chunk {reason}", param)
    marked = []
    for prompt, text in zip(prompts, texts, strict=True):
        positions = tuple(text.chunks())
        blend = Blend(positions, options.recompute) if positions else None
        marked.append(replace(prompt, blend=blend))
    return marked


def _spellings(chunk: str) -> list[bytes]:
    """Return the ways in which a prompt may have a text.

    Some templates print a tool's result as a JSON string, and some tokenizers compose accents.
    """
    forms = [chunk, unicodedata.normalize("NFC", chunk)]
    forms += [json.dumps(form, ensure_ascii=False)[1:-1] for form in forms]
    return [form.encode(errors="replace") for form in dict.fromkeys(forms)]


class _PromptText:
    """A prompt as its tokens spell it. It owns the places that chunks have taken."""

    def __init__(self, prompt: Prompt, token_bytes: TokenBytes) -> None:
        ids, indices = np.unique(prompt.tokens, return_inverse=True)
        spellings = np.array([token_bytes(token) for token in ids.tolist()], object)
        self.utf8 = b"".join(spellings[indices].tolist())
        sizes = np.array([len(spelling) for spelling in spellings], np.int64)[indices]
        self._ends = sizes.cumsum()
        self._starts = self._ends - sizes
        self._free = [(0, len(self.utf8))]  # the ranges of bytes that no chunk has taken
        self._taken: list[tuple[int, int]] = []

    def take(self, chunk: bytes, most: int) -> int:
        """Take every free place that has this text. Return how many, or raise past `most`."""
        before = len(self._taken)
        free = []
        for start, end in self._free:
            position = start
            while (found := self.utf8.find(chunk, position, end)) >= 0:
                if len(self._taken) - before == most:
                    raise RequestError(
                        f"blend.chunks: the chunks occur more than {MAX_OCCURRENCES} times: "
                        "mark fewer and longer texts",
                        "blend.chunks",
                    )
                free.append((position, found))
                position = found + len(chunk)
                self._taken.append((found, position))
            free.append((position, end))
        self._free = free
        return len(self._taken) - before

    def chunks(self) -> Iterator[range]:
        """Yield the positions of each chunk's tokens, unless it has too few to reuse any."""
        for start, end in sorted(self._taken):
            inner_start, inner_end = self._without_outer_words(start, end)
            first = int(self._starts.searchsorted(inner_start))
            stop = int(self._ends.searchsorted(inner_end, side="right"))
            stop = min(stop, len(self._ends) - 1)  # the last token's logits are needed
            if stop - first > HEAD_TOKENS:
                yield range(first, stop)

    def _without_outer_words(self, start: int, end: int) -> tuple[int, int]:
        first_gap = _WHITE_SPACE.search(self.utf8, start, min(start + _LONGEST_WORD, end))
        last_gaps = list(_WHITE_SPACE.finditer(self.utf8, max(start, end - _LONGEST_WORD), end))
        inner_start = first_gap.start() if first_gap else start
        inner_end = last_gaps[-1].start() if last_gaps else end
        return inner_start, inner_end

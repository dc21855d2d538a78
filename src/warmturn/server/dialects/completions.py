"""OpenAI's Completions API, which continues raw prompts with no chat template."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import SkipValidation

from warmturn.api.caller import DEFAULT_CALLER, Caller
from warmturn.api.extensions import REASONING_BUDGETS
from warmturn.api.generation import Deliver, Generation
from warmturn.api.options import Options, validate
from warmturn.api.raw_guides import RawGuides
from warmturn.api.results import Chunk, Logprob, PromptLogprob
from warmturn.api.service import split_prompts
from warmturn.errors import RequestError
from warmturn.server.dialects.base import Json, ServedModel
from warmturn.server.dialects.openai import ChoicesTranslator, Streaming, finite_logprob
from warmturn.server.dialects.prompt_logprobs import as_logprob, prompt_logprobs_field

MAX_ECHO = 2**24  # characters or token ids that `echo` may repeat, in all replies together

_DEFAULT_MAX_TOKENS = 16
# In UTF-8, any byte outside this range begins a character.
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class _Body(Streaming):
    """The fields that only this dialect has."""

    prompt: Annotated[str | list[int] | list[str | list[int]], SkipValidation]
    echo: bool = False


class Completion(ChoicesTranslator):
    """Owns the prompts and their options, and how far each choice's text has got."""

    body_models = (Options, RawGuides, _Body)
    takes_token_ids = True
    id_prefix = "cmpl-"
    response_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, model: ServedModel, data: Any, caller: Caller = DEFAULT_CALLER) -> None:
        body = validate(_Body, data)
        super().__init__(model.name, body)
        self._service = model.service
        self._options = _read_options(data)
        self._guides = validate(RawGuides, data)
        self.needs_grammar = self._guides.form() is not None
        self._prompts = split_prompts(body.prompt)
        self._echo = body.echo
        if body.echo and self._options.n * sum(map(len, self._prompts)) > MAX_ECHO:
            raise RequestError(
                f"echo would repeat more than the limit of {MAX_ECHO} characters or tokens", "echo"
            )
        self._prompt_texts: list[str] = []  # filled by `start`
        # For each choice that has begun, the character at which its next token will start.
        self._next_offsets: dict[int, int] = {}

    def start(self, deliver: Deliver, caller: Caller) -> Generation:
        options = self._options
        if self._echo and options.logprobs is not None:
            alternatives = max(options.logprobs, options.prompt_logprobs or 0)
            options = options.model_copy(update={"prompt_logprobs": alternatives})
        generation = self._service.complete(self._prompts, options, deliver, caller, self._guides)
        # Decoding comes second, because the service is what checks the token ids.
        self._prompt_texts = [self._prompt_text(prompt) for prompt in self._prompts]
        return generation

    def choice_fields(self, chunk: Chunk) -> Json:
        prompt = self._prompt_texts[chunk.index // self._options.n]
        text = chunk.text
        is_first_chunk = chunk.index not in self._next_offsets
        if self._echo and is_first_chunk:
            text = prompt + text

        offsets = []
        offset = self._next_offsets.get(chunk.index, len(prompt))
        for token in chunk.logprobs:
            offsets.append(offset)
            offset += _characters_begun(token.utf8)
        self._next_offsets[chunk.index] = offset

        fields = {"text": text, "logprobs": self._logprobs(chunk, prompt, offsets)}
        if self._options.prompt_logprobs is not None:
            fields |= prompt_logprobs_field(chunk.prompt_logprobs, self._options.prompt_logprobs)
        return fields

    def _logprobs(self, chunk: Chunk, prompt: str, offsets: list[int]) -> Json | None:
        """Return a choice's `logprobs`. With `echo`, the prompt's tokens come first."""
        alternatives = self._options.logprobs
        if alternatives is None:
            return None
        echoed = chunk.prompt_logprobs if self._echo else ()
        spellings = [token.utf8 for token in echoed] + [token.utf8 for token in chunk.logprobs]
        tokens = [*map(as_logprob, echoed), *chunk.logprobs]
        return {
            "tokens": [_token_name(utf8) for utf8 in spellings],
            "token_logprobs": [token and finite_logprob(token) for token in tokens],
            "top_logprobs": [token and _top_logprobs(token, alternatives) for token in tokens],
            "text_offset": self._prompt_offsets(prompt, echoed) + offsets,
        }

    def _prompt_offsets(self, prompt: str, tokens: Sequence[PromptLogprob]) -> list[int]:
        """Return the character of `prompt` at which each of its tokens starts."""
        offsets = []
        offset = 0
        for token in tokens:
            offsets.append(offset)
            length = _characters_begun(token.utf8)
            if token.id in self._service.tokenizer.special_tokens:
                if not prompt.startswith(token.text, offset):
                    length = 0  # the tokenizer added it, or decoding left it out
            elif token.utf8.startswith(b" ") and not prompt.startswith(" ", offset):
                length -= 1  # SentencePiece puts a space before the first word
            offset = min(offset + length, len(prompt))
        return offsets

    def _prompt_text(self, prompt: str | list[int]) -> str:
        """Return a prompt as text. Token ids are decoded only if `echo` or the offsets need it."""
        if isinstance(prompt, str):
            return prompt
        if self._echo or self._options.logprobs is not None:
            return self._service.tokenizer.decode(prompt)
        return ""


def _read_options(data: Json) -> Options:
    for name in REASONING_BUDGETS:  # a raw completion's text is never read as reasoning
        if data.get(name) not in (None, -1):
            raise RequestError(f"{name} is not supported for a raw prompt: leave it out", name)
    options = validate(Options, data | {"echo": None})
    if options.max_tokens is None:
        return options.model_copy(update={"max_tokens": _DEFAULT_MAX_TOKENS})
    return options


def _characters_begun(utf8: bytes) -> int:
    """Return how many characters begin in a token. One character may span several tokens."""
    return len(utf8.translate(None, _CONTINUATION_BYTES))


def _top_logprobs(chosen: Logprob, alternatives: int) -> dict[str, float]:
    """Return the likeliest tokens and the chosen one. Of two with one name, the likelier stays."""
    by_name: dict[str, float] = {}
    for token in (*chosen.top[:alternatives], chosen):
        by_name.setdefault(_token_name(token.utf8), finite_logprob(token))
    return by_name


def _token_name(utf8: bytes) -> str:
    """Return a token's text, or its escaped bytes if it holds only part of a character.

    These names are keys in `top_logprobs`, so such tokens must not all become U+FFFD.
    """
    try:
        return utf8.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in utf8)

"""OpenAI's Completions API, which continues raw prompts with no chat template."""

from typing import Annotated, Any

from pydantic import Field, SkipValidation

from warmturn.api.caller import Caller
from warmturn.api.generation import Deliver, Generation
from warmturn.api.options import Options, validate
from warmturn.api.results import Chunk, Logprob
from warmturn.api.service import split_prompts
from warmturn.errors import RequestError
from warmturn.server.dialects.base import Json, ServedModel, unsupported
from warmturn.server.dialects.openai import ChoicesTranslator, Streaming, finite_logprob

MAX_ECHO = 2**24  # characters or token ids that `echo` may repeat, in all replies together

# In UTF-8, any byte outside this range begins a character.
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class _Body(Streaming):
    """The fields that only this dialect has."""

    prompt: Annotated[str | list[int] | list[str | list[int]], SkipValidation]
    max_tokens: int = 16
    echo: bool = False
    best_of: int = 1
    suffix: str = ""
    response_format: dict[str, Any] = Field({"type": "text"})

    def check(self, options: Options) -> None:
        """Raise RequestError if the request asks for something that is not served."""
        if self.echo and options.logprobs is not None:
            raise unsupported("echo", "echo with logprobs")
        if self.best_of not in (1, options.n):
            raise unsupported("best_of", "a best_of other than n")
        if self.suffix:
            raise unsupported("suffix", "suffix")
        if self.response_format.get("type") != "text":
            raise unsupported("response_format", 'a response_format other than "text"')


class Completion(ChoicesTranslator):
    """Owns the prompts and their options, and how far each choice's text has got."""

    body_models = (Options, _Body)
    takes_token_ids = True
    id_prefix = "cmpl-"
    response_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, model: ServedModel, data: Any) -> None:
        body = validate(_Body, data)
        super().__init__(model.name, body)
        self._service = model.service
        self._options = validate(Options, data | {"max_tokens": body.max_tokens})
        body.check(self._options)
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
        generation = self._service.complete(self._prompts, self._options, deliver, caller)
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
            offset += _characters_begun(token)
        self._next_offsets[chunk.index] = offset

        if self._options.logprobs is None:
            return {"text": text, "logprobs": None}
        logprobs = {
            "tokens": [_token_name(token) for token in chunk.logprobs],
            "token_logprobs": [finite_logprob(token) for token in chunk.logprobs],
            "top_logprobs": [_top_logprobs(token) for token in chunk.logprobs],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _prompt_text(self, prompt: str | list[int]) -> str:
        """Return a prompt as text. Token ids are decoded only if `echo` or the offsets need it."""
        if isinstance(prompt, str):
            return prompt
        if self._echo or self._options.logprobs is not None:
            return self._service.tokenizer.decode(prompt)
        return ""


def _characters_begun(token: Logprob) -> int:
    """Return how many characters begin in a token. One character may span several tokens."""
    return len(token.utf8.translate(None, _CONTINUATION_BYTES))


def _top_logprobs(chosen: Logprob) -> dict[str, float]:
    return {_token_name(token): finite_logprob(token) for token in (*chosen.top, chosen)}


def _token_name(token: Logprob) -> str:
    """Return a token's text, or its escaped bytes if it holds only part of a character.

    These names are keys in `top_logprobs`, so such tokens must not all become U+FFFD.
    """
    try:
        return token.utf8.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.utf8)

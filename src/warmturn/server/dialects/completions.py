"""OpenAI Completions."""

from typing import Annotated, Any

from pydantic import Field, SkipValidation

from warmturn.api.caller import Caller
from warmturn.api.generation import Deliver, Generation
from warmturn.api.options import Options, validate
from warmturn.api.results import Chunk, Logprob
from warmturn.api.service import split_prompts
from warmturn.errors import RequestError
from warmturn.server.dialects.base import Json, Site, unsupported
from warmturn.server.dialects.openai import OpenAIExchange, Streaming, finite

# Every other byte of UTF-8 begins a character.
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
MAX_ECHO = 2**24  # characters or token ids, in all replies together


class _Body(Streaming):
    """The fields that only this dialect has."""

    prompt: Annotated[str | list[int] | list[str | list[int]], SkipValidation]
    max_tokens: int = 16
    echo: bool = False
    best_of: int = 1
    suffix: str = ""
    response_format: dict[str, Any] = Field({"type": "text"})

    def check(self, options: Options) -> None:
        if self.echo and options.logprobs is not None:
            raise unsupported("echo", "echo with logprobs")
        if self.best_of not in (1, options.n):
            raise unsupported("best_of", "a best_of other than n")
        if self.suffix:
            raise unsupported("suffix", "suffix")
        if self.response_format.get("type") != "text":
            raise unsupported("response_format", 'a response_format other than "text"')


class Completion(OpenAIExchange):
    fields = (Options, _Body)
    takes_token_ids = True
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, site: Site, data: Any) -> None:
        body = validate(_Body, data)
        super().__init__(site.name, body)
        self._service = site.service
        self._options = validate(Options, data | {"max_tokens": body.max_tokens})
        body.check(self._options)
        self._prompts = split_prompts(body.prompt)
        self._echo = body.echo
        if body.echo and self._options.n * sum(map(len, self._prompts)) > MAX_ECHO:
            raise RequestError(
                f"echo would repeat more than the limit of {MAX_ECHO} characters or tokens", "echo"
            )
        self._texts: list[str] = []
        self._offsets: dict[int, int] = {}  # of the next token, for each choice that has begun

    def start(self, deliver: Deliver, caller: Caller) -> Generation:
        generation = self._service.complete(self._prompts, self._options, deliver, caller)
        needed = self._echo or self._options.logprobs is not None
        decode = self._service.tokenizer.decode
        self._texts = [
            prompt if isinstance(prompt, str) else decode(prompt) if needed else ""
            for prompt in self._prompts
        ]
        return generation

    def choice(self, chunk: Chunk) -> Json:
        prompt = self._texts[chunk.index // self._options.n]
        echo = prompt if self._echo and chunk.index not in self._offsets else ""
        offsets = [self._offsets.get(chunk.index, len(prompt))]
        for token in chunk.logprobs:
            offsets.append(offsets[-1] + len(token.utf8.translate(None, _CONTINUATION_BYTES)))
        self._offsets[chunk.index] = offsets.pop()
        logprobs = {
            "tokens": [_name(token) for token in chunk.logprobs],
            "token_logprobs": [finite(token) for token in chunk.logprobs],
            "top_logprobs": [
                {_name(other): finite(other) for other in (*token.top, token)}
                for token in chunk.logprobs
            ],
            "text_offset": offsets,
        }
        wanted = self._options.logprobs is not None
        return {"text": echo + chunk.text, "logprobs": logprobs if wanted else None}


def _name(token: Logprob) -> str:
    """Tokens are keys here, so parts of characters must not all become one replacement mark."""
    try:
        return token.utf8.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.utf8)

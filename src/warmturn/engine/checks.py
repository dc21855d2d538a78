"""Refuses a request that the engine could not serve, before it is queued."""

from collections.abc import Callable

from warmturn.cache import CacheManager
from warmturn.core.images import check_images
from warmturn.core.request import Prompt, Request, Sampling
from warmturn.errors import ContextOverflowError, RequestError
from warmturn.models import Model
from warmturn.models.blending import blend_refusal
from warmturn.runner.speculation.paired import Paired
from warmturn.scheduler.blending import longest_sequence

# By field of `Sampling`: the allowed values in words, and a test for them.
_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "max_tokens": ("at least 0, or -1 for no limit", lambda x: x >= 0),
    "min_tokens": ("at least 0", lambda x: x >= 0),
    "temperature": ("from 0 to 100", lambda x: 0 <= x <= 100),
    "top_p": ("from 0 to 1", lambda x: 0 <= x <= 1),
    "top_k": ("at least 0", lambda x: x >= 0),
    "min_p": ("from 0 to 1", lambda x: 0 <= x <= 1),
    "presence_penalty": ("from -2 to 2", lambda x: -2 <= x <= 2),
    "frequency_penalty": ("from -2 to 2", lambda x: -2 <= x <= 2),
    "repetition_penalty": ("from 0.01 to 100", lambda x: 0.01 <= x <= 100),
    "logprobs": ("at least 0", lambda x: x >= 0),
}


def check_request(request: Request, vocab_size: int, context_length: int) -> None:
    tokens = request.prompt.tokens
    if not len(tokens):
        raise RequestError("the prompt is empty", "prompt")
    if len(tokens) >= context_length:
        raise ContextOverflowError(len(tokens), context_length - 1)
    if tokens.min() < 0 or tokens.max() >= vocab_size:
        raise RequestError(f"token ids must be from 0 to {vocab_size - 1}", "prompt")
    if request.sampling.min_tokens >= context_length:
        raise RequestError(
            f"min_tokens must be less than the context length, {context_length}", "min_tokens"
        )
    check_sampling(request.sampling, vocab_size)


def check_prompt_images(prompt: Prompt, refusal: str | None) -> None:
    """`refusal` says why the engine takes no images, if it takes none."""
    if not prompt.images:
        return
    if refusal:
        raise RequestError(f"images are not accepted: {refusal}", "prompt")
    if prompt.blend is not None:
        raise RequestError("blend: a prompt with images cannot be blended", "blend")
    check_images(prompt.images, len(prompt.tokens))


def check_room_to_blend(prompt: Prompt, cache: CacheManager) -> None:
    """Refuse a blended prompt that the device cannot hold beside its longest chunk."""
    if prompt.blend is not None and len(prompt.tokens) >= longest_sequence(prompt.blend, cache):
        raise RequestError(
            "blend: the device cache cannot hold both the prompt and its longest chunk: mark "
            "shorter chunks, or raise --device-cache",
            "blend",
        )


def blend_refusal_of(model: Model | Paired) -> str | None:
    """Return why an engine with this model cannot blend, or None if it can."""
    if isinstance(model, Paired):
        return "the server speculates with a draft network, which must read every token"
    return blend_refusal(model)


def check_sampling(sampling: Sampling, vocab_size: int) -> None:
    """Raise RequestError, naming the field, if any value is out of its range."""
    for name, (wanted, allowed) in _RANGES.items():
        value = getattr(sampling, name)
        if value is not None and not allowed(value):
            raise RequestError(f"{name} must be {wanted}, not {value}", name)
    if sampling.max_tokens is not None and sampling.min_tokens > sampling.max_tokens:
        raise RequestError(
            f"min_tokens is {sampling.min_tokens}, but max_tokens is only {sampling.max_tokens}: "
            "raise max_tokens, or lower min_tokens",
            "min_tokens",
        )
    for token, bias in sampling.logit_bias.items():
        if not 0 <= token < vocab_size:
            raise RequestError(
                f"logit_bias names token {token}, but ids run from 0 to {vocab_size - 1}",
                "logit_bias",
            )
        if not -100 <= bias <= 100:
            raise RequestError(f"a logit_bias must be from -100 to 100, not {bias}", "logit_bias")

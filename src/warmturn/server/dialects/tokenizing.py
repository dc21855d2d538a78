"""vLLM's /tokenize, /detokenize and /tokenizer_info, for clients that have no tokenizer."""

from typing import Annotated, Any

from pydantic import SkipValidation

from warmturn.api.caller import Caller
from warmturn.api.entries import validate_history
from warmturn.api.messages import History
from warmturn.api.options import Fields, validate
from warmturn.api.service import Service
from warmturn.errors import ContextOverflowError, RequestError
from warmturn.server.dialects.base import Json, unsupported
from warmturn.server.dialects.sizes import check_sizes

# The most tokens in one request, unless the context is longer. A text may be longer than the
# context, because clients tokenise in order to find that out, or to cut the text up.
MAX_TOKENS = 2**20


class TokenizeFields(Fields):
    """A request has either `prompt`, or `messages` and the other fields of `History`."""

    prompt: Annotated[str | None, SkipValidation] = None  # pydantic refuses a lone surrogate
    add_special_tokens: bool | None = None  # true for a prompt, and false for messages
    return_token_strs: bool = False


class DetokenizeFields(Fields):
    tokens: Annotated[list[int], SkipValidation]


def tokenize(service: Service, data: Any, caller: Caller) -> Json:
    """Return the tokens that Completions would make of a prompt, or a chat of its messages."""
    body = validate(TokenizeFields, data)
    limit = _limit(service)
    try:
        if data.get("messages") is None:
            tokens = _prompt_tokens(service, body, limit, caller)
        else:
            tokens = _message_tokens(service, body, data, limit, caller)
    except ContextOverflowError as error:
        raise _too_many(error.tokens, limit) from None
    names = None
    if body.return_token_strs:
        names = service.tokenizer.token_names(tokens)
    return {
        "count": len(tokens),
        "max_model_len": service.engine.context_length,
        "tokens": tokens,
        "token_strs": names,
    }


def detokenize(service: Service, data: Any, caller: Caller) -> Json:
    """Return the text of some token ids, special tokens included."""
    tokens = validate(DetokenizeFields, data).tokens
    if not isinstance(tokens, list):
        raise RequestError("tokens must be a list of token ids", "tokens")
    if len(tokens) > _limit(service):
        raise _too_many(len(tokens), _limit(service))
    service.check_token_ids(tokens, "tokens")
    return {"prompt": service.tokenizer.spell(tokens)}


def tokenizer_info(service: Service) -> Json:
    """Return the main fields of a tokenizer_config.json. lm-eval reads them."""
    hf_tokenizer = service.tokenizer.hf_tokenizer
    return {
        "tokenizer_class": type(hf_tokenizer).__name__,
        **hf_tokenizer.special_tokens_map,
        "chat_template": service.chat_template,
    }


def _prompt_tokens(service: Service, body: TokenizeFields, limit: int, caller: Caller) -> list[int]:
    if not isinstance(body.prompt, str):
        raise RequestError("give either prompt, which must be a text, or messages", "prompt")
    add_special_tokens = body.add_special_tokens is not False
    return service.tokenize_text(body.prompt, add_special_tokens, limit, caller)


def _message_tokens(
    service: Service, body: TokenizeFields, data: Json, limit: int, caller: Caller
) -> list[int]:
    if body.prompt is not None:
        raise RequestError("give either prompt or messages, and not both", "prompt")
    if data.get("chat_template"):
        raise unsupported("chat_template", "a chat_template in the request (use --chat-template)")
    memo = service.memo(caller, caller.salt)
    conversation = validate_history(History, data, "messages", memo).conversation()
    check_sizes(conversation)
    tokens = service.tokenize_conversation(conversation, limit, caller)
    return service.tokenizer.add_special_tokens(tokens) if body.add_special_tokens else tokens


def _limit(service: Service) -> int:
    return max(MAX_TOKENS, service.engine.context_length)


def _too_many(count: int, limit: int) -> RequestError:
    return RequestError(
        f"the request has {count} tokens, and the limit is {limit}: send it in parts"
    )

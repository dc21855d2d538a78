"""vLLM's `prompt_logprobs` field, which both Completions and Chat Completions can return."""

from collections.abc import Sequence

from warmturn.api.results import Logprob, PromptLogprob
from warmturn.server.dialects.base import Json
from warmturn.server.dialects.openai import finite_logprob


def prompt_logprobs_field(tokens: Sequence[PromptLogprob], alternatives: int | None = None) -> Json:
    """Return the field to merge into a choice or a response. With no tokens, there is no field.

    `alternatives` limits how many of each token's are shown.
    """
    if not tokens:
        return {}
    return {"prompt_logprobs": [_candidates(token, alternatives) for token in tokens]}


def as_logprob(token: PromptLogprob) -> Logprob | None:
    """Return a prompt's token in the form of a reply's, or None for the prompt's first token."""
    if token.logprob is None:
        return None
    return Logprob(token.id, token.utf8, token.logprob, token.top)


def _candidates(token: PromptLogprob, alternatives: int | None) -> Json | None:
    """Return the prompt's own token and then the likeliest others, by token id."""
    own = as_logprob(token)
    if own is None:
        return None
    candidates = {str(own.id): _candidate(own, token.rank)}
    for rank, other in enumerate(own.top[:alternatives], 1):
        candidates[str(other.id)] = _candidate(other, rank)
    return candidates


def _candidate(token: Logprob, rank: int | None) -> Json:
    return {"logprob": finite_logprob(token), "rank": rank, "decoded_token": token.text}

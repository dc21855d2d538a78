"""A history's next turn reuses the work on its prompt, and is answered as a fresh one would be."""

import pytest
from reuse import CountingBackend
from serving import TOOLS

from warmturn.api.entries import validate_history
from warmturn.api.messages import History
from warmturn.chat.memo import MemoStore
from warmturn.errors import RequestError


@pytest.fixture
def tokenised(live, monkeypatch):
    """Returns how many characters were tokenised since it was last called."""
    tokenizer = live.service.tokenizer
    monkeypatch.setattr(tokenizer, "_backend", tokenizer._backend)  # so that it is put back
    backend = CountingBackend(tokenizer)

    def take():
        characters, backend.characters = backend.characters, 0
        return characters

    return take


def long_history(write, words=130):
    messages = [write.say(role, words) for role in ["user", "assistant"] * 6]
    return [*messages, write.say("user")]


def test_a_next_turn_hits_and_is_tokenised_only_at_its_end(api, script, write, tokenised):
    messages = long_history(write)
    first = api.ask(messages, TOOLS)
    whole = tokenised()
    messages += [write.say("assistant"), write.say("user")]
    second = api.ask(messages, TOOLS)
    assert tokenised() < 0.7 * whole  # idle prefill's share is among these
    assert second.cached > first.prompt - 20
    reused = script.check()

    api.ask(messages, TOOLS, extra_body={"cache_salt": "another", "cache_store": False})
    assert tokenised() > 0.6 * whole
    assert script.seen[-1].ids == reused


def test_counting_and_tokenising_share_the_work_within_a_salt(live, write, tokenised):
    def post(path, **body):
        response = live.http.post(path, json={"model": "any", "messages": messages, **body})
        return response.raise_for_status().json(), tokenised()

    count = "/v1/messages/count_tokens"
    messages = long_history(write, 400)
    held = live.service._memos.nbytes
    _, whole = post(count, cache_store=False)
    assert live.service._memos.nbytes <= held
    assert post(count, cache_salt="one")[1] >= whole
    messages += [write.say("assistant"), write.say("user")]
    counted, characters = post(count, cache_salt="one")
    assert characters < whole / 4
    # The edit makes the server count the prompt once more, before it has any options.
    edits = {"edits": [{"type": "compact_20260112"}]}
    assert post(count, cache_salt="one", context_management=edits) == (counted, 0)
    assert post(count, cache_salt="two", context_management=edits)[1] >= whole
    reused, characters = post("/tokenize", cache_salt="one")
    assert characters == 0
    assert reused["count"] == counted["input_tokens"]
    assert post("/tokenize", cache_salt="three")[0] == reused


def test_only_new_entries_are_validated_and_an_error_names_its_place(write):
    memo = MemoStore().memo("", "")
    messages = long_history(write, 3)
    first = validate_history(History, {"messages": messages}, "messages", memo)
    body = {"messages": [*messages, messages[1], write.say("user")]}
    second = validate_history(History, body, "messages", memo)
    assert second.messages[3] is first.messages[3]
    assert second.conversation() == History.model_validate(body).conversation()
    with pytest.raises(RequestError, match=r"messages\.13\.role"):
        validate_history(History, {"messages": [*messages, {"role": "x"}]}, "messages", memo)

"""A reply says beforehand whether its next token may end it, or be a call boundary."""

import pytest

from warmturn.chat.conversation import Message, ToolCall
from warmturn.core.request import Token


@pytest.mark.parametrize("name", ["qwen3_5_think", "gptoss"])
def test_every_boundary_is_foreseen_and_none_inside_a_call(model_for, name):
    model = model_for(name)
    call = ToolCall("edit", {"text": "a long text " * 20}, "call12345")
    text = model.written(Message("assistant", ("one\ntwo",), "Hm", (call,)))
    _, reader = model.start()
    warnings, boundaries = [], []
    for position, token in enumerate(model.tokenizer.encode(text).tokens.tolist()):
        warnings.append(reader.is_eventful)
        reader.push(Token(token))
        if reader.at_call_boundary:
            boundaries.append(position)
    assert boundaries and all(warnings[position] for position in boundaries)
    assert not any(warnings[-40:])


def test_any_token_may_complete_a_stop_string(model_for):
    model = model_for("qwen2_5")
    assert model.start(stops=["x"], tools=())[1].is_eventful
    assert not model.start(tools=())[1].is_eventful

"""How a reply's chunks come out: streamed calls, stop strings, and replies that go on from text."""

import json
import random

import pytest
from replies import ASK, calls_of

from warmturn.chat.conversation import Message, ToolCall
from warmturn.core.request import Token

LONG = 'def f():\n    return "é\\n" + <b>\n' * 30
NAMES = ["qwen3_coder", "qwen2_5", "glm4_7", "lfm2_v2", "gemma4_v5", "gptoss", "llama3_1"]


def written(model, preamble="", **arguments):
    calls = (ToolCall("edit", arguments, "call12345"),)
    return model.written(Message("assistant", (preamble,), "Hm", calls))


@pytest.mark.parametrize("name", [*NAMES, "deepseekv4_1_flash", "mistral_large_4"])
def test_a_long_call_is_streamed_as_it_is_written(model_for, name):
    model = model_for(name)
    text = LONG.replace("\\", "") if name == "lfm2_v2" else LONG  # its template escapes nothing
    arguments = {"from": 1, "text": text}
    for rng in (None, random.Random(name)):
        (call,) = model.read(written(model, **arguments), rng).tool_calls
        assert json.loads(call.arguments) == arguments
        assert list(model.streamed) == [call.id]
        assert len(model.streamed[call.id]) > len(call.arguments) - 10
        assert sum(bool(chunk and chunk.partial_call) for chunk in model.chunks) > 200


@pytest.mark.parametrize("name", NAMES)
def test_what_was_streamed_of_an_unfinished_call_is_not_json(model_for, name):
    model = model_for(name)
    whole = written(model, text=LONG)
    choice = model.read(whole[: whole.rindex("<b>")], cut=True)
    assert (choice.tool_calls, choice.finish_reason) == ((), "length")
    (streamed,) = model.streamed.values()
    with pytest.raises(ValueError, match="Unterminated"):
        json.loads(streamed)


@pytest.mark.parametrize(
    ("text", "stop", "wanted"),
    [
        ("Hm\n</think>\n\nOne<|im_start|>two", "<|im_start|>", ("Hm", "One")),
        ("Hm\n</think>\n\nOne<|im_start|>user two", "<|im_start|>user", ("Hm", "One")),
        ("Hm\n</think>\n\nOne<|im_start|>two", "<|im_start|>user", ("Hm", "Onetwo")),
        ("Hm</think>\n\nOne", "</think>", ("Hm", "")),
        ("Hm\n</think>\n\nOne<tool_call>\n<function=edit>", "<tool_call>", ("Hm", "One")),
        ("H\n\nm\n</think>\n\nOne\n\n<tool_call>\n<function=edit>\n", "\n\n", ("H\n\nm", "One")),
    ],
)
def test_a_stop_string_with_a_marker_applies_to_all_that_is_written(model_for, text, stop, wanted):
    choice = model_for("qwen3_5_think").read(text, stops=[stop])
    assert (choice.reasoning, choice.text) == wanted
    assert choice.stop_string == (stop if stop in text else None)


def test_a_stop_string_may_end_a_reply_after_its_first_call(model_for):
    model = model_for("qwen3_coder")
    choice = model.read(written(model, text="a") * 2, stops=["</tool_call>"])
    assert (calls_of(choice), choice.finish_reason) == ([("edit", {"text": "a"})], "tool_calls")


@pytest.mark.parametrize(
    ("sampling", "wanted"),
    [
        ({}, "file"),
        ({"include_stop_str_in_output": True}, "file test"),
        ({"min_tokens": 4}, "file test line"),
        ({"min_tokens": 4, "skip_special_tokens": False}, "file test<|im_start|> line"),
    ],
)
def test_the_fields_that_shape_the_text(model_for, sampling, wanted):
    text = "file test<|im_start|> line test path"
    assert model_for("qwen2_5").read(text, stops=[" test"], sampling=sampling).text == wanted


@pytest.mark.parametrize("name", ["qwen3_5_think", "gptoss"])
def test_a_reply_goes_on_from_the_assistants_last_message(model_for, name):
    model = model_for(name)
    to_text = "\n</think>\n\n"
    if name == "gptoss":
        to_text = "<|end|><|start|>assistant<|channel|>final<|message|>"
    for final, text, wanted in (
        (Message("assistant", ("It is",)), "\n\n file", ("", "\n\n file")),
        (Message("assistant", ("",), "I think"), f" so{to_text}Yes", (" so", "Yes")),
    ):
        choice = model.read(text, messages=(*ASK.messages, final), continue_final_message=True)
        assert (choice.reasoning, choice.text) == wanted


def test_the_last_boundary_is_where_the_white_space_before_a_call_begins(model_for):
    model = model_for("qwen3_5_think")
    text = written(model, "line one\nline two", **{"from": 1})
    _, reader = model.start()
    ids = model.tokenizer.encode(text).tokens.tolist()
    boundaries = []
    for position, token in enumerate(ids):
        reader.push(Token(token))
        if reader.at_call_boundary:
            boundaries.append(position)
    assert model.tokenizer.decode(ids[: boundaries[-1]]).endswith("line two")
    assert model.tokenizer.decode(ids[: boundaries[0]]) == "Hm"

"""What a request may demand besides a schema: strict tools, guides, and a limit on reasoning."""

import re

import pytest
from masks import allows_text, random_reply
from replies import ASK, calls_of

from warmturn.chat.conversation import Guide, Message, ToolCall
from warmturn.core.request import Token
from warmturn.errors import RequestError

STYLES = ["qwen3", "qwen3_5_think", "glm4_7", "olmo3_instruct", "gemma4_v5", "gptoss", "llama3_1"]


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {
        "type": "function",
        "function": {"name": name, "description": "", "parameters": parameters},
    }


def call(model, name, text="", thought="Hm", **arguments):
    calls = (ToolCall(name, arguments, "call12345"),)
    return model.written(Message("assistant", (text,), thought, calls))


@pytest.mark.parametrize("name", STYLES)
def test_a_strict_tool_is_enforced_and_everything_else_is_free(model_for, name):
    model = model_for(name)
    tools = (tool("count", n={"type": "integer"}), tool("loose", n={"not": {}}))
    fields = {"tools": tools, "strict_tools": frozenset(["count"])}
    sampling, _ = model.start(**fields)
    answer = model.written(Message("assistant", ('Just {"n": "text"}.',), "Hm"))
    assert allows_text(model, sampling, answer.partition("<|end|><|start|>user")[0])
    assert allows_text(model, sampling, call(model, "loose", other="x"))
    assert not allows_text(model, sampling, call(model, "count", n="x"))
    assert not allows_text(model, sampling, call(model, "count"))
    good = call(model, "count", n=1)
    assert allows_text(model, sampling, good)
    assert calls_of(model.read(good, **fields)) == [("count", {"n": 1})]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
def test_strictness_leaves_reasoning_and_text_before_a_call_free(model_for, name):
    model = model_for(name)
    tools = (tool("count", n={"type": "integer"}),)
    sampling, _ = model.start(tools=tools, strict_tools=frozenset(["count"]))
    thought = "I use <tool_call> for that"
    assert allows_text(model, sampling, call(model, "count", "Counting.", thought, n=1))
    assert not allows_text(model, sampling, call(model, "count", "Counting.", thought, n="x"))


def test_a_slip_does_not_get_a_strict_tool_past_its_grammar(model_for):
    model = model_for("qwen3_5_think")
    fields = {
        "tools": (tool("count", n={"type": "integer"}),),
        "strict_tools": frozenset(["count"]),
    }
    bad = call(model, "count", n="x")
    for text in (bad.replace("<tool_call>\n", ""), bad.replace("</think>", "") + "</think>"):
        assert model.read(text, **fields).tool_calls == ()
        assert model.read(text, tools=fields["tools"]).tool_calls


@pytest.mark.parametrize("name", STYLES)
def test_a_forced_call_is_enforced_as_far_as_its_schema_can_be(model_for, name):
    model = model_for(name)
    awkward = tool(
        "f",
        env={"type": "object", "propertyNames": {"pattern": "^[A-Z]+$"}},
        file={"type": "string", "format": "path"},
        word={"type": "string", "pattern": r"^(?!x(y))\b[a-z]+$"},
    )
    good = {"env": {"A": 1}, "file": "a/b", "word": "abc"}
    sampling, _ = model.start(tools=(awkward,), required_tool="f")
    assert allows_text(model, sampling, call(model, "f", **good))
    for bad in ({"word": "123"}, {"env": "x"}):
        assert not allows_text(model, sampling, call(model, "f", **good | bad))
    # This pattern is JavaScript's, and llguidance cannot read it.
    foreign = tool("f", n={"type": "integer"}, word={"type": "string", "pattern": r"^[^]\cA$"})
    sampling, _ = model.start(tools=(foreign,), required_tool="f")
    assert allows_text(model, sampling, call(model, "f", n=1, word="a"))
    assert not allows_text(model, sampling, call(model, "f", n="x", word="a"))


@pytest.mark.parametrize("name", ["qwen3_5_think", "gptoss", "smollm2"])
@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("choice", ("yes", "yes é/", '"no"\n'), 'yes|yes é/|"no"\n'),
        ("regex", r"\d{3}/[a-c]", r"\d{3}/[a-c]"),
        ("grammar", 'root ::= "a" item{1,3}\nitem ::= [0-9] | "<think>"', r"a(\d|<think>){1,3}"),
        ("grammar", 'start: "b" N\nN: /[0-9]{2}/', r"b\d\d"),
    ],
)
def test_a_guide_decides_the_text(model_for, name, kind, value, pattern):
    model = model_for(name)
    fields = {"guide": Guide(kind, value, "guided"), "tools": ()}
    sampling, _ = model.start(**fields)
    texts = {model.read(random_reply(model, sampling, seed), **fields).text for seed in range(4)}
    assert len(texts) > 1
    assert all(re.fullmatch(pattern, text) for text in texts), texts


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("regex", "(", "unclosed"),
        ("grammar", "root ::= missing", "missing"),
        ("grammar", "root ::= " + "(" * 5000, "cannot be read"),
        ("grammar", "#" * 200_001, "longer than"),
        ("choice", ("a" * 20_001,), "more than"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_faulty_guide_is_refused_by_its_cause(model_for, kind, value, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        model_for("smollm2").start(guide=Guide(kind, value, "guided"))
    assert caught.value.param == "guided"


def test_a_schema_cannot_apply_to_a_reply_that_has_begun(model_for):
    messages = (*ASK.messages, Message("assistant", ("{",)))
    with pytest.raises(RequestError, match="whole reply"):
        model_for("qwen3").start(messages=messages, continue_final_message=True, response_schema={})


@pytest.mark.parametrize(
    ("name", "opening"),
    [("qwen3_5_think", ""), ("qwen3", "<think>\n"), ("gptoss", "<|channel|>analysis<|message|>")],
)
@pytest.mark.parametrize("fields", [{}, {"response_schema": {"const": 1}}], ids=["free", "json"])
def test_reasoning_ends_at_its_budget(model_for, name, opening, fields):
    model = model_for(name)
    sampling, reader = model.start(reasoning_budget=10, tools=(), **fields)
    constraint = sampling.constraint()
    wanted = model.tokenizer.encode(opening + "file" + " file" * 30).tokens.tolist()
    reasoning = ""
    for token in wanted:
        mask = int.from_bytes(constraint.mask(), "little")
        if not mask >> token & 1:
            if mask.bit_count() > 1 or not reader.thinking:
                break
            token = mask.bit_length() - 1
        constraint.accept(token)
        chunk = reader.push(Token(token))
        reasoning += chunk.reasoning if chunk else ""
    assert not reader.thinking
    assert 8 <= len(reasoning.split()) <= 10
    assert set(reasoning.split()) == {"file"}

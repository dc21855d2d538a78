import json
import queue
import random
from contextlib import closing
from dataclasses import replace

import pytest
from jsonschema import validate
from masks import allows, allows_text, random_reply
from replies import ASK, calls_of
from serving import save_model

from warmturn.api.options import Options
from warmturn.api.results import collect
from warmturn.api.service import Service
from warmturn.chat.conversation import Conversation, Message, ToolCall
from warmturn.chat.tools.json_types import member_schema, types_of
from warmturn.core.request import Sampling
from warmturn.engine.drafting.pacing import DraftPacer
from warmturn.errors import RequestError
from warmturn.settings import Settings

POINT = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 2}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 6},
        "mode": {"enum": ["a", "a b", None]},
        "code": {"type": "string", "pattern": r"^[a-c/]\d$"},
        "at": {"$ref": "#/$defs/point"},
        "dry-run": {"type": ["boolean", "null"]},
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
    },
    "required": ["mode", "at"],
    "additionalProperties": False,
    "$defs": {"point": POINT},
}
SETTINGS = Settings(device="cpu", dtype="float32", device_cache=64 << 20, disk_cache=0)
PARAMETERS = {"edit": SCHEMA, "edit_all": None}
NOTATIONS = ["qwen3_5_think", "qwen3", "qwen3_coder", "lfm2_2_5_v3", "gptoss", "llama3_1"]
NOTATIONS += ["gemma4_v5", "glm4_7", "deepseekv4_1_flash", "mistral_large_4"]
WITHOUT_REASONING = ("qwen3_coder", "llama3_1")


def tools(**parameters):
    functions = [{"name": k, "description": "", "parameters": v} for k, v in parameters.items()]
    return tuple({"type": "function", "function": function} for function in functions)


TOOLS = tools(edit=SCHEMA, edit_all={})


def start(model, **fields):
    """Return a request's sampling and its reader. The prompt is the same whatever the tools are."""
    prompt = model.tokenizer.encode(model.render(ASK))
    return model.replies.chat(
        replace(ASK, **fields), prompt, (), [Sampling(stop_tokens=model.end_tokens)]
    )[0]


def sampled(model, seeds, **fields):
    sampling, _ = start(model, **fields)
    for seed in range(seeds):
        yield model.read(random_reply(model, sampling, seed), **fields)


def check_calls(choice):
    assert (choice.text, choice.finish_reason) == ("", "tool_calls")
    for name, arguments in calls_of(choice):
        validate(arguments, PARAMETERS[name] or {"maxProperties": 0})
    return [call.name for call in choice.tool_calls]


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.slow
def test_required_calls_are_made_and_fit_their_schemas(model_for, name):
    model = model_for(name)
    replies = list(sampled(model, 8, tools=TOOLS, tool_choice="required"))
    assert {name for choice in replies for name in check_calls(choice)} == set(PARAMETERS)
    assert any(choice.reasoning for choice in replies) == (name not in WITHOUT_REASONING)
    for choice in sampled(model, 4, tools=TOOLS, required_tool="edit"):
        assert check_calls(choice) == ["edit"]
    fields = {"tool_choice": "required", "parallel_tool_calls": False}
    assert all(len(check_calls(one)) == 1 for one in sampled(model, 3, tools=TOOLS, **fields))


@pytest.mark.parametrize("name", [*NOTATIONS, "smollm2"])
@pytest.mark.slow
def test_a_schema_leaves_the_choice_of_a_call_unless_tools_are_off(model_for, name):
    model = model_for(name)
    answer = '{"mode": "a", "at": []}'
    written_answer = (
        model.written(Message("assistant", (answer,), "Hm")).partition(answer)[0] + answer
    )
    written_call = model.written(Message("assistant", ("",), "Hm", (ToolCall("edit_all", {}),)))
    for tool_choice in ("auto", "none"):
        fields = {"tools": TOOLS, "tool_choice": tool_choice, "response_schema": SCHEMA}
        may_call = tool_choice == "auto" and name != "smollm2"
        for choice in sampled(model, 4, **fields):
            if choice.tool_calls:
                assert may_call and check_calls(choice)
            else:
                validate(json.loads(choice.text), SCHEMA)
        sampling, _ = start(model, **fields)
        assert allows_text(model, sampling, written_answer)
        assert model.read(written_answer, **fields).text == answer
        assert allows_text(model, sampling, written_call) == may_call
        assert bool(model.read(written_call, **fields).tool_calls) == may_call


@pytest.mark.parametrize("name", [*NOTATIONS, "nemotron_3_nano", "qwen3_6"])
def test_the_grammar_allows_what_the_template_writes(model_for, name):
    model = model_for(name)
    text = "it's\n</tool_call>é"
    if name == "gptoss":
        text += "<|end|>"
    arguments = {"text": text, "from": 3, "dry-run": True, "ratio": None}
    count = 1 if name in ("gptoss", "llama3_1") else 2
    sampling, _ = start(model, tool_choice="required")
    for call, allowed in ((arguments, True), ({"from": "x"}, False)):
        written = model.written(
            Message("assistant", ("",), "Hm", (ToolCall("edit", call),) * count)
        )
        assert allows(sampling, model.tokenizer.encode(written).tokens.tolist()) == allowed


def test_a_long_limit_on_a_string_without_quotes_is_followed(model_for):
    model = model_for("qwen3_coder")
    parameters = {"properties": {"text": {"type": "string", "minLength": 1, "maxLength": 4000}}}
    sampling, _ = start(model, tools=tools(edit=parameters), required_tool="edit")
    for text, allowed in (("a </parameter> " * 30, True), ("", False), ("a\n</parameter>b", False)):
        call = ToolCall("edit", {"text": text})
        written = model.written(Message("assistant", ("",), tool_calls=(call,)))
        assert allows(sampling, model.tokenizer.encode(written).tokens.tolist()) == allowed


@pytest.mark.parametrize(
    ("parameter", "fits", "misfits"),
    [
        ({"type": "integer", "enum": ["a", 1]}, 1, "a"),
        ({"const": "a", "enum": ["a", "b"]}, "a", "b"),
        ({"anyOf": [False, {"type": "integer"}]}, 1, "a"),
        ({"maxLength": 5, "$ref": "#/$defs/short"}, "ab", "abc"),
        ({"type": ["string", "null"], "anyOf": [{"type": "null"}]}, None, "a"),
        ({"$ref": "#/$defs/either/anyOf/1"}, 1, "a"),
        ({"maxLength": 1, "anyOf": [{}] * 300}, "a", "ab"),
        ({"const": {"$ref": "#"}}, {"$ref": "#"}, {"$ref": "#/$defs/root"}),
    ],
)
def test_a_parameter_without_quotes_follows_all_of_its_schema(model_for, parameter, fits, misfits):
    model = model_for("qwen3_coder")
    definitions = {"short": {"maxLength": 2}, "either": {"anyOf": [{}, {"type": "integer"}]}}
    sampling, _ = start(model, **forced(parameter, **definitions))
    for value, allowed in ((fits, True), (misfits, False)):
        call = ToolCall("f", {"a": value})
        written = model.written(Message("assistant", ("",), tool_calls=(call,)))
        assert allows(sampling, model.tokenizer.encode(written).tokens.tolist()) == allowed


def test_a_tool_has_the_parameters_of_the_schema_that_it_extends(model_for):
    model = model_for("qwen3_coder")
    base = {"properties": {"a": {"type": "integer"}}, "required": ["a"]}
    extended = {"properties": {"b": {"type": "string"}}, "required": ["b"], "allOf": [base]}
    sampling, _ = start(model, tools=tools(f=extended), required_tool="f")
    for arguments, allowed in (({"a": 1, "b": "x"}, True), ({"b": "x"}, False)):
        call = ToolCall("f", arguments)
        written = model.written(Message("assistant", ("",), tool_calls=(call,)))
        assert allows(sampling, model.tokenizer.encode(written).tokens.tolist()) == allowed


def test_a_parameters_types_are_found_in_bounded_work_however_large_its_tool_is():
    class Counted(dict):
        copies = 0

        def keys(self):
            Counted.copies += 1
            return super().keys()

        def __iter__(self):  # without this, Python copies a dict without asking it
            return super().__iter__()

    wide = {f"x{i}": 0 for i in range(300)} | {"anyOf": [Counted() for _ in range(5000)]}
    tool = {"properties": {"a": wide}}
    assert types_of(member_schema(tool, tool, "a"), tool) == set()
    assert Counted.copies < 500


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def forced(parameter, **definitions):
    """Return the fields of a request that force a call with this one parameter."""
    schema = {"properties": {"a": parameter}, "required": ["a"], "$defs": definitions}
    return {"required_tool": "f", "tools": tools(f=schema)}


def strict(fields):
    return fields | {"strict_tools": frozenset(["f"])}


def refer(name):
    return {"$ref": f"#/$defs/{name}"}


LINKS = {str(i): {"type": "object", "properties": {"a": refer(i + 1)}} for i in range(16_000)}
CHAIN = LINKS | {"16000": {}}
# Small to send, and large once each parameter has its own copy.
WIDE = {
    "properties": {f"p{i}": refer("a") for i in range(3000)},
    "$defs": {"a": {"enum": [str(i) for i in range(9000)]}},
}


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("smollm2", {"tool_choice": "required"}, "no notation"),
        ("qwen3", {"required_tool": "absent"}, "not listed"),
        ("qwen3", {"response_schema": {"type": "thing"}}, "thing"),
        ("qwen3", {"response_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ("qwen3", {"response_schema": {"$ref": "#/$defs/absent"}}, "absent"),
        ("qwen3", {"response_schema": {"type": "string", "pattern": "("}}, "unclosed"),
        ("qwen3", {"response_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ("qwen3", {"response_schema": nested(64)}, "deeper than 64"),
        ("qwen3", {"response_schema": {"enum": list(range(100_001))}}, "100000 values"),
        ("qwen3", {"response_schema": {"const": "a" * 2_000_001}}, "2000000 characters"),
        ("qwen3", {"required_tool": "f", "tools": tools(f={"type": "array"})}, "an object"),
        ("qwen3_coder", strict({"tools": tools(f={"not": {}})}), "not at an object of f"),
        ("qwen3", forced(refer(0), **CHAIN), "nested too deeply"),
        ("qwen3", {"response_schema": {"enum": {1, 2}}}, "set, which is not JSON"),
        ("qwen3", {"response_schema": {"minimum": 10**5000}}, "out of range"),
        ("qwen3_coder", {"required_tool": "f", "tools": tools(f=WIDE)}, "500000 values"),
        ("qwen3_coder", forced(False), "no value can fit"),
        ("qwen3_coder", forced({"enum": []}), "no value can fit"),
        (
            "qwen3_coder",
            strict(forced({"pattern": "a", **refer("b")}, b={"pattern": "b"})),
            "allOf",
        ),
        ("qwen3", strict(forced({"type": "string", "pattern": "^(?!a)"})), "look-"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_its_cause(model_for, name, fields, cause):
    with pytest.raises(RequestError, match=cause):
        start(model_for(name), **fields)


@pytest.mark.parametrize("name", ["qwen3_coder", "lfm2_2_5_v3", "llama3_1"])
def test_a_nonsensical_schema_compiles_or_is_refused(model_for, name):
    rng = random.Random(0)
    keys = [
        "type",
        "enum",
        "const",
        "$ref",
        "anyOf",
        "allOf",
        "properties",
        "required",
        "maxLength",
        "pattern",
        "a",
    ]
    leaves = ["string", "null", ["string", "null"], "#", "#/properties/a", "\\", "\ud800", 1, True]

    def junk(depth):
        if depth and rng.random() < 0.5:
            return {rng.choice(keys): junk(depth - 1) for _ in range(rng.randrange(3))}
        return rng.choice([*leaves, None, [], [{}], [junk(depth - 1)] if depth else -1.5])

    outcomes = set()
    for _ in range(60):
        parameters = rng.choice([junk(3), {"properties": {"a": junk(3)}}])
        try:
            start(model_for(name), tools=tools(f=parameters), tool_choice="required")
            outcomes.add("compiled")
        except RequestError:
            outcomes.add("refused")
    assert len(outcomes) == 2


def ask(service, conversation, **options):
    events = queue.SimpleQueue()
    chunks = []
    service.chat(conversation, Options(max_tokens=300, **options), events.put)
    while not chunks or not chunks[-1].usage:
        chunks.append(events.get(timeout=60))
    return collect(chunks).choices


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.slow
def test_the_engine_enforces_each_of_several_replies(tmp_path, drafts, monkeypatch):
    monkeypatch.setattr(DraftPacer, "threshold", lambda self, batch: 0.0)
    model = save_model(tmp_path, template="qwen3_5_nothink")
    settings = replace(SETTINGS, draft_model=model.folder if drafts else None, draft_tokens=2)
    with closing(Service(model.folder, settings)) as service:
        named = replace(ASK, tools=TOOLS, required_tool="edit")
        choices = ask(service, named, n=3, seed=1, top_k=20, top_p=0.9)
        assert bool(service.engine._loop.cache.ledger.speculation.drafted) == drafts
    assert [check_calls(choice) for choice in choices] == [["edit"]] * 3
    assert len({choice.tool_calls[0].arguments for choice in choices}) > 1


@pytest.mark.slow
def test_smollm2_answers_in_json():
    fields = {"capital": {"type": "string", "maxLength": 20}}
    schema = {"properties": fields, "required": ["capital"], "additionalProperties": False}
    question = Message("user", ("What is the capital of France?",))
    conversation = Conversation((question,), response_schema={"type": "object", **schema})
    with closing(Service("HuggingFaceTB/SmolLM2-135M-Instruct", SETTINGS)) as service:
        (choice,) = ask(service, conversation, temperature=0)
    assert (json.loads(choice.text), choice.finish_reason) == ({"capital": "Paris"}, "stop")

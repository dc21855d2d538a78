import json
import random
import tracemalloc

import pytest
from replies import Model, calls_of

from warmturn.chat.conversation import Message, ToolCall
from warmturn.chat.reply.declared import DeclaredParser
from warmturn.chat.tools.calls import ReplyRules

# For each template: whether it renders reasoning, text beside a call, and several calls.
FAMILIES = {
    "qwen3_5_think": (True, True, True),
    "qwen3_5_nothink": (False, True, True),
    "qwen3_6": (True, True, True),
    "qwen3": (True, True, True),
    "qwen2_5": (False, True, True),
    "qwen3_coder": (False, True, True),
    "nemotron_3_nano": (True, True, True),
    "nemotron_3_ultra": (True, True, True),
    "lfm2_v2": (False, True, True),
    "lfm2_2_5_v3": (True, True, True),
    "gemma4_v5": (True, False, True),
    "glm4moe": (True, True, True),
    "glm4_7": (True, True, True),
    "deepseekv4_1_flash": (True, True, True),
    "mistral_large_4": (True, True, True),
    "gptoss": (True, False, False),
    "llama3_1": (False, False, False),
}
XML_CALL = (
    "<tool_call>\n<function=edit>\n<parameter=text>\n12\n</parameter>\n</function>\n</tool_call>"
)
JSON_CALL = '<tool_call>\n{"name": "edit", "arguments": {"text": "12"}}\n</tool_call>'


def random_message(rng, thinks, speaks, many):
    def words(*more):
        pool = ["a", "é😀", "<", "<tool", "</thin", "\n", "\n\n", " ", "'", '"', "\\", "{", *more]
        return "".join(rng.choices(pool, k=rng.randrange(6)))

    def call():
        closers = ("</tool_call>", "<|tool_call_end|>", "<tool_call|>", "), ")
        values = {
            "text": rng.choice(["12", "true", "[1]", "", words(*closers), words(*closers)]),
            "from": rng.randrange(-5, 99),
            "dry-run": rng.random() < 0.5,
            "ratio": rng.choice([None, 0.25, 2.0, 1e-07]),
            "items": [words(), {"k": [True, None]}],
        }
        arguments = dict(rng.sample(list(values.items()), rng.randrange(6)))
        return ToolCall(rng.choice(["edit", "mcp.run-it"]), arguments, "call12345")

    text = f"A{words()}z" if speaks and rng.random() < 0.6 else ""
    calls = tuple(call() for _ in range(rng.randint(not text, 3 if many else 1)))
    return Message("assistant", (text,), f"R{words()}z" if thinks else None, calls)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_parsed_reply_renders_to_what_the_model_wrote(model_for, name):
    model, rng = model_for(name), random.Random(name)
    for _ in range(15):
        message = random_message(rng, *FAMILIES[name])
        written = model.written(message)
        choice = model.read(written, rng)
        assert (choice.text, choice.reasoning or None) == (*message.parts, message.reasoning)
        assert calls_of(choice) == [(call.name, call.arguments) for call in message.tool_calls]
        assert choice.finish_reason == ("tool_calls" if message.tool_calls else "stop")
        assert len({call.id for call in choice.tool_calls}) == len(message.tool_calls)
        calls = tuple(ToolCall(*call, "call12345") for call in calls_of(choice))
        echo = Message("assistant", (choice.text,), choice.reasoning or None, calls)
        assert model.written(echo) == written


@pytest.mark.parametrize(
    "name", ["qwen3_5_think", "qwen3", "lfm2_v2", "gptoss", "llama3_1", "glm4_7"]
)
def test_damaged_replies_parse_alike_however_they_are_split(model_for, name):
    model, rng = model_for(name), random.Random(name)
    for _ in range(25):
        written = model.written(random_message(rng, *FAMILIES[name]))
        cut = rng.randrange(len(written))
        damaged = written[:cut] + "§" + written[cut + rng.choice([0, 1, 9, 999]) :]
        one, other = model.read(damaged), model.read(damaged, rng)
        assert (one.text, one.reasoning) == (other.text, other.reasoning)
        assert calls_of(one) == calls_of(other)
        assert "§" in one.text + one.reasoning + str(calls_of(one)) or name == "gptoss"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", "Sure.\n" + JSON_CALL[:-20]),
        ("qwen3", JSON_CALL.replace('"12"', "NaN")),
        ("qwen3", JSON_CALL.replace('"12"', '"\\ud800"')),
        ("qwen3", JSON_CALL.replace('"12"', "[" * 3000)),
        ("qwen3", JSON_CALL.replace('"12"', "[" * 64 + "]" * 64)),
        ("lfm2_v2", f"<|tool_call_start|>[edit(items={'[' * 64}{']' * 64})]<|tool_call_end|>"),
        ("qwen3", "<tool_call>[1]</tool_call> and </think> <think>\n"),
        ("qwen3_coder", XML_CALL[: XML_CALL.index("</parameter>")]),
        ("lfm2_v2", "<|tool_call_start|>[edit(text=open('x'))]<|tool_call_end|>"),
        ("llama3_1", '{"name": "Ada", "parameters": {}}'),
        ("llama3_1", '{"name": ["edit"], "parameters": {}}'),
        ("gptoss", "No header at all"),
        ("gptoss", ' to=functions.edit<|channel|>commentary json<|message|>{"text": '),
        ("smollm2", " <think>a</think>\n" + JSON_CALL),
        ("gemma3", JSON_CALL),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_not_a_call_comes_back_as_written(model_for, name, text):
    choice = model_for(name).read(text)
    assert (choice.text, choice.tool_calls) == (text, ())


def test_a_good_call_survives_a_bad_one_and_a_cut(model_for):
    bad = "<tool_call>oops</tool_call>"
    choice = model_for("qwen3").read(f"{bad}\n{JSON_CALL}<tool_call>{{", cut=True)
    assert (choice.text, choice.finish_reason) == (bad + "<tool_call>{", "length")
    assert calls_of(choice) == [("edit", {"text": "12"})]


def test_reasoning_and_text_stream_and_only_text_meets_stop_strings(model_for):
    model = model_for("qwen3_5_think")
    choice = model.read(f"file test\n</think>\n\nline test path{XML_CALL}", stops=[" test"])
    assert (choice.reasoning, choice.text, choice.tool_calls) == ("file test", "line", ())
    assert (choice.finish_reason, choice.stop_string) == ("stop", " test")
    assert [chunk.reasoning for chunk in model.chunks[:2]] == ["file", " test"]
    assert model.reader.reasoning_tokens == 4


def test_tool_choice_none_returns_a_call_as_text(model_for):
    choice = model_for("qwen3_coder").read(XML_CALL, tool_choice="none")
    assert (choice.text, choice.tool_calls, choice.finish_reason) == (XML_CALL, (), "stop")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "lfm2_v2"])
def test_without_parallel_calls_the_reply_ends_with_the_first(model_for, name):
    model = model_for(name)
    calls = (ToolCall("edit", {"text": "a), b"}), ToolCall("edit", {"text": "c"}))
    written = model.written(Message("assistant", ("",), tool_calls=calls))
    choice = model.read(written, parallel_tool_calls=False)
    assert calls_of(choice) == [("edit", {"text": "a), b"})]
    assert (choice.text, choice.finish_reason) == ("", "tool_calls")
    assert len(model.chunks) < len(model.tokenizer.encode(written).tokens)


def test_harmony_as_the_model_writes_it(model_for):
    model = model_for("gptoss")
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    choice = model.read(thought + "<|channel|>final<|message|>Hi<|return|>more")
    assert (choice.reasoning, choice.text, choice.finish_reason) == ("Hm.", "Hi", "stop")
    choice = model.read(
        f"{thought}<|channel|>commentary<|message|>Editing.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{"from":1}<|call|>'
    )
    assert (choice.text, calls_of(choice)) == ("Editing.", [("edit", {"from": 1})])


def test_the_first_lfm2_template_has_calls_although_it_renders_none(model_for):
    choice = model_for("lfm2").read('<|tool_call_start|>[edit(text="a")]<|tool_call_end|>On it.')
    assert (choice.text, calls_of(choice)) == ("On it.", [("edit", {"text": "a"})])


def test_an_unknown_notation_is_read_by_the_tokenizers_response_template(tmp_path):
    call = {"open": "[CALL]", "close": "[/CALL]", "content": "json", "repeats": True}
    fields = {
        "thinking": {"open": "<|start|>", "close": "<|end|>"},
        "tool_calls": {**call, "transform": {"type": "function", "function": "{content}"}},
        "content": {},
    }
    model = Model(tmp_path, "smollm2", {"start_anchor": "assistant\n", "fields": fields})
    good, bad = '[CALL]{"name": "edit", "arguments": {"from": 1}}[/CALL]', "[CALL]{[/CALL] b"
    for seed in range(5):
        choice = model.read(f"<|start|>Hm<|end|>a [1]{good}{bad}", random.Random(seed))
        assert (choice.reasoning, choice.text) == ("Hm", f"a [1]{bad}")
        assert calls_of(choice) == [("edit", {"from": 1})]
    assert model.read(f"a{good}", tool_choice="none").text == f"a{good}"
    assert model.read("a[CALL]{", cut=True).text == "a[CALL]{"


def test_a_response_template_does_not_copy_the_reply_for_each_character():
    call = {"open": "[CALL]", "close": "[/CALL]", "content": "json"}
    call["transform"] = {"type": "function", "function": "{content}"}
    declared = {"start_anchor": "assistant\n", "fields": {"tool_calls": call, "content": {}}}
    parser = DeclaredParser(declared, ReplyRules({"edit": {}}), "assistant\n")
    long = "a😀" * 5000
    pieces = parser.push(long + '[CALL]{"name": "edit", "arguments": {"text": "' + long)
    tracemalloc.start()
    pieces += parser.push("z")
    allocated = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    *text, found = pieces + parser.push('"}}[/CALL]', last=True)
    assert ("".join(text), json.loads(found.arguments)) == (long, {"text": long + "z"})
    assert allocated < 20_000  # the call's text takes 40,000

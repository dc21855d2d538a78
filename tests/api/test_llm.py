import json

import pytest
from scripted import qwen_reply, scripted
from serving import GREEDY, TOOLS, Writer, greedy, prompt_ids, save_model

import warmturn

SETTINGS = {"device": "cpu", "dtype": "float32", "device_cache": "64MiB"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = save_model(tmp_path_factory.mktemp("model"))
    (model.folder / "generation_config.json").write_text(json.dumps({"top_k": 1}))
    return model


@pytest.fixture(scope="module")
def llm(model):
    with warmturn.LLM(model.folder, disk_cache=0, max_running=1, **SETTINGS) as llm:
        yield llm


def test_every_export_exists():
    assert all(isinstance(getattr(warmturn, name), type) for name in warmturn.__all__)


def test_chat_plain_and_streamed(llm, model):
    messages = [Writer().say("user")]
    ids = prompt_ids(model, messages)
    tokens, logprobs = greedy(model, ids, 5)
    result = llm.chat(messages, max_tokens=5, logprobs=0, **GREEDY)
    usage = result.usage
    assert (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens) == (len(ids), 0, 5)
    assert usage.cache == warmturn.Explanation(computed={"new": len(ids)})
    assert [token.id for token in result.choices[0].logprobs] == tokens
    assert [t.logprob for t in result.choices[0].logprobs] == pytest.approx(logprobs, abs=1e-4)
    chunks = list(llm.chat(messages, max_tokens=5, stream=True, **GREEDY))
    assert "".join(chunk.reasoning for chunk in chunks) == result.choices[0].reasoning != ""
    assert chunks[-1].usage.cached_tokens >= len(ids) - 2


def test_tools_reasoning_and_a_schema(llm, model):
    messages = [Writer(1).say("user")]
    with scripted(model, qwen_reply("Hmm", "", [("read_file", {"path": "file"})])):
        (choice,) = llm.chat(messages, tools=TOOLS, cache_store=False).choices
        refrained = llm.chat(messages, tools=TOOLS, tool_choice="none", max_tokens=60)
        shape = {"type": "json_schema", "json_schema": {"schema": {"const": [1]}}}
        assert json.loads(llm.chat(messages, response_format=shape).text) == [1]
    (call,) = choice.tool_calls
    assert (choice.reasoning, choice.finish_reason) == ("Hmm", "tool_calls")
    assert (call.name, json.loads(call.arguments)) == ("read_file", {"path": "file"})
    assert not refrained.choices[0].tool_calls and refrained.usage.cached_tokens < 10


def test_omitted_options_take_the_models_defaults(llm):
    def texts(**options):
        return {c.text for c in llm.complete("file", n=3, max_tokens=4, seed=0, **options).choices}

    assert texts() == texts(temperature=0)
    assert len(texts(top_k=0)) == 3


def test_closing_a_stream_cancels_it(llm, monkeypatch):
    engine, cancelled = llm._service.engine, []
    cancel = engine.cancel
    monkeypatch.setattr(engine, "cancel", lambda r: cancelled.append(r) or cancel(r))
    llm.complete([5], stream=True, **GREEDY).close()
    assert len(cancelled) == 1
    assert llm.complete([6], max_tokens=1).usage.completion_tokens == 1


def test_mistakes_raise_at_the_call(llm, model):
    with pytest.raises(warmturn.RequestError, match="temprature"):
        llm.complete("file", temprature=0)
    with pytest.raises(warmturn.ContextOverflowError):
        llm.complete([5] * 5000, stream=True)
    for name, value in {"disk": 0, "max_running": "many", "max_queue": 0}.items():
        with pytest.raises(warmturn.ConfigError, match=name):
            warmturn.LLM(model.folder, **{name: value})


def test_a_second_instance_resumes_from_disk(model, tmp_path):
    results = []
    for _ in range(2):
        with warmturn.LLM(model.folder, cache_dir=str(tmp_path), **SETTINGS) as llm:
            results.append(llm.complete(list(range(20, 320)), max_tokens=4, **GREEDY))
    assert results[0].text == results[1].text
    assert [result.usage.cached_tokens for result in results] == [0, 299]
    with pytest.raises(warmturn.OverloadedError):
        llm.complete("file")

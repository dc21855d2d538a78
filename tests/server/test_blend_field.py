"""The `blend` field, through the official SDKs and the Python API."""

import json
import random

import numpy as np
import pytest
import torch
from blended import reference
from scripted import qwen_reply, scripted
from serving import GREEDY, TOOLS, Writer, live_server, prompt_ids, save_model

from warmturn import LLM
from warmturn.api.blending import mark_chunks
from warmturn.api.options import BlendOptions
from warmturn.chat.pacing import UNPACED
from warmturn.core.blend import Blend
from warmturn.core.request import Prompt
from warmturn.errors import RequestError

SETTINGS = {"device": "cpu", "dtype": "float32", "device_cache": 64 << 20, "disk_cache": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), "llama", num_hidden_layers=4)


@pytest.fixture(scope="module")
def live(model):
    with live_server(model.folder) as server:
        yield server


def documents(write, count=3):
    return [write.text(50) for _ in range(count)]


def chunks_in(live, ids, texts):
    prompt = Prompt(np.array(ids, np.int32))
    token_bytes = live.service.tokenizer.token_bytes
    [marked] = mark_chunks([prompt], BlendOptions(chunks=texts), token_bytes, UNPACED)
    return marked.blend.chunks if marked.blend else ()


def complete(live, prompt, chunks, **fields):
    body = {"prompt": prompt, "max_tokens": 2, "blend": {"chunks": chunks}, **GREEDY, **fields}
    return live.http.post("/v1/completions", json=body)


def test_a_tool_result_and_a_message_are_reused_in_every_dialect(api, live, model, script, write):
    a, b, c = texts = documents(write)
    marks = {"extra_body": {"blend": {"chunks": texts, "recompute": 0.2}}}
    call, result = write.tool_round()
    api.ask([{"role": "user", "content": f"{a}\n\n{b}\n\n{c}"}], TOOLS, **marks)
    messages = [{"role": "user", "content": f"<{c}> ({a})"}, call, result | {"content": b}]
    reply = api.ask(messages, TOOLS, **marks)

    seen = script.seen[-1]
    chunks = chunks_in(live, seen.ids, texts)
    reused = sum(len(chunk) - 16 for chunk in chunks)
    assert len(chunks) == 3
    assert reply.why["computed"]["blended"] == sum(round(0.2 * (len(c) - 16)) for c in chunks)
    assert reply.cached > reused - reply.why["computed"]["blended"]
    assert reply.cached + sum(reply.why["computed"].values()) == reply.prompt
    wanted = reference(model.hf_model, seen.ids, Blend(chunks, 0.2))[-1]
    torch.testing.assert_close(seen.logits, wanted, atol=2e-4, rtol=0)

    exact = api.ask(messages, TOOLS)
    assert script.check() == seen.ids
    assert exact.cached == chunks[0].start
    assert exact.why["changed"] is None


def test_the_next_turn_hits_and_the_reply_names_the_approximation(live, model, write):
    texts = documents(write, 2)
    messages = [{"role": "user", "content": " and ".join(texts)}]
    body = {"messages": messages, "tools": TOOLS, "blend": {"chunks": texts}}
    with scripted(model, qwen_reply("Hmm", calls=[("read_file", {"path": "a"})])):
        first = live.http.post("/v1/chat/completions", json=body).json()
        answer = first["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": answer["tool_calls"][0]["id"], "content": "Hi"}
        messages += [answer, result]
        usage = live.http.post("/v1/chat/completions", json=body).json()["usage"]
    assert first["usage"]["prompt_tokens"] == len(prompt_ids(model, messages[:1], TOOLS))
    assert usage["prompt_tokens_details"]["cached_tokens"] > first["usage"]["prompt_tokens"]
    assert usage["approximations"] == ["blend"]


def test_raw_prompts_of_text_and_ids_share_chunks_with_several_replies(live, model, write):
    a, b = documents(write, 2)
    complete(live, [f"First {a}", f"Second {b}"], [a, b])
    ids = model.tokenizer.encode(f"{b}\n{a}")
    reply = complete(live, ids, [a, b], n=3, guided_choice=["file", "test"]).json()
    assert {choice["text"] for choice in reply["choices"]} <= {"file", "test", "fi", "te"}
    why = reply["usage"]["cache_explanation"]
    assert why["computed"]["blended"] > 0
    assert why["restored"]["device"] + sum(why["computed"].values()) == len(ids)


@pytest.mark.parametrize("chunks", [[], ["file"]])
def test_chunks_too_short_to_reuse_leave_the_request_exact(live, chunks):
    assert "approximations" not in complete(live, "Read the file.", chunks).json()["usage"]


def test_a_chunk_has_the_same_tokens_whatever_is_beside_it(live, model):
    rng = random.Random(0)
    neighbours = ["", " ", "\n", "\n\n", "re", "(", '"', "7", ". ", "é", "<|im_end|>"]
    for seed in range(20):
        text = Writer(seed).text(30) + rng.choice(["", ".", "\n", " 日本語"])
        found = set()
        for _ in range(5):
            ids = model.tokenizer.encode(rng.choice(neighbours) + text + rng.choice(neighbours))
            [chunk] = chunks_in(live, ids, [text])
            found.add(tuple(ids[chunk.start : chunk.stop]))
        [tokens] = found
        assert model.tokenizer.decode(tokens) in text


def test_a_chunk_is_found_twice_inside_json_and_beside_a_longer_one(live, model, write):
    short = f'{write.text(20)} "quoted"\n{write.text(20)}'
    longer = f"{short} {write.text(20)}"
    ids = model.tokenizer.encode(f"{longer}; {short}; {json.dumps(short)}; {short}.")
    lengths = [len(chunk) for chunk in chunks_in(live, ids, [short, longer, short])]
    assert len(lengths) == 4
    assert lengths[0] > lengths[2] > lengths[1] == lengths[3]


@pytest.mark.parametrize(
    ("fields", "param", "said"),
    [
        ({"blend": {"chunks": ["one two", "seven"]}}, "blend.chunks.1", "not in the prompt"),
        ({"blend": {"chunks": ["one two", "two three"]}}, "blend.chunks.0", "overlaps"),
        ({"blend": {"chunks": ["one"] * 257}}, "blend.chunks", "256"),
        ({"blend": {"chunks": ["a"]}, "prompt": "a " * 1100}, "blend.chunks", "1024 times"),
        ({"blend": {"chunks": [" \n"]}}, "blend.chunks.0", "white space"),
        ({"blend": {"chunks": "one"}}, "blend.chunks", "list"),
        ({"blend": {"chunks": [], "recompute": 15}}, "blend.recompute", "equal to 1"),
        ({"blend": {"chunks": [], "recompute": -0.1}}, "blend.recompute", "equal to 0"),
        ({"blend": {"chunks": [], "ratio": 0.1}}, "blend.ratio", "not permitted"),
        ({"blend": True}, "blend", "object"),
        ({"prompt_logprobs": 1}, "blend", "log probabilities"),
        ({"echo": True, "logprobs": 1}, "blend", "log probabilities"),
    ],
)
def test_bad_input_is_refused_with_its_cause(live, fields, param, said):
    fields = {"prompt": "one two three"} | fields
    response = complete(live, chunks=["one"], **fields)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == param
    assert said in response.json()["error"]["message"]


def test_the_python_api_blends_within_the_room_that_the_device_has(model, write):
    a, b = documents(write, 2)
    with LLM(model.folder, **SETTINGS | {"device_cache": 20 * 32 * 1024}) as llm:
        llm.chat([{"role": "user", "content": a + b}], max_tokens=1, blend={"chunks": [a, b]})
        blend = {"chunks": [a, b], "recompute": 0}
        usage = llm.complete(f"{b} {a}", max_tokens=1, blend=blend).usage
        assert usage.approximations == ("blend",)
        assert usage.cached_tokens > 50
        long = write.text(400)
        with pytest.raises(RequestError, match="longest chunk"):
            llm.complete(long, blend={"chunks": [long]})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "said"), [("lara_mini", "recurrent"), ("gemma3", "window"), ("llama", "draft")]
)
def test_a_model_that_cannot_blend_says_why(tmp_path, family, said):
    folder = save_model(tmp_path, family).folder
    drafter = {"draft_model": str(folder)} if said == "draft" else {}
    with LLM(folder, **SETTINGS | drafter) as llm:
        with pytest.raises(RequestError, match=said):
            llm.complete("one two", blend={"chunks": ["one"]})
        assert llm.complete("one two", max_tokens=1).usage.completion_tokens == 1

"""Workers behind Dynamo's real front end and router. Every reply is held against the oracle."""

import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import pytest
import tiny
from dynamos import ENV, FLAGS, Client, Fleet
from rig import words
from serving import TOOLS, Writer, live_server, save_model
from stores import eventually, free_port, listening

SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": [1, 2]}},
    "required": ["a"],
    "additionalProperties": False,
}
FORM = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
FORCED_CALL = {
    "tools": [{"type": "function", "function": {**TOOLS[0]["function"], "parameters": SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "read_file"}},
}
SEEDS = count(1000)
CHAT = {"messages": [{"role": "user", "content": "file"}], "max_tokens": 200, "ignore_eos": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=8192)


@pytest.fixture(scope="module")
def local(model, tmp_path_factory):
    """The documented command. It is stopped as a user would stop it."""
    port, log = free_port(), tmp_path_factory.mktemp("local") / "log"
    command = [sys.executable, "-m", "warmturn", "fleet", model.folder, "--port", str(port), *FLAGS]
    command += ["--reasoning-parser", "qwen3"]
    with log.open("wb") as file:
        process = subprocess.Popen(command, env=os.environ | ENV, stdout=file, stderr=file)
    try:
        eventually(lambda: "Serving at" in log.read_text() or process.poll() is not None, 180)
        assert process.poll() is None, log.read_text()[-3000:]
        yield Client(model, port)
    finally:
        process.terminate()
        status = process.wait(120)
    assert status == 0 and not listening(port)


def test_forks_hit_as_well_as_on_the_single_server(local, model):
    write = Writer()
    system = write.say("system", 60)
    first = [system, write.say("user", 40), write.say("assistant", 40), write.say("user", 40)]
    prompts = [first, [*first[:3], write.say("user")], [system, write.say("user")], first]
    with live_server(model.folder, idle_prefill=False) as single:
        for number, messages in enumerate(prompts):
            body = {"messages": messages, "max_tokens": 4, "temperature": 0}
            usage = single.http.post("/v1/chat/completions", json=body).json()["usage"]
            expected = usage["prompt_tokens_details"]["cached_tokens"]
            reply = local.ask(messages)
            assert reply.cached >= expected - 4 and bool(expected) == bool(number)
            assert reply.body["usage"]["prompt_tokens_details"]["cached_tokens"] == reply.cached


def test_a_salt_keeps_a_history_apart(local):
    prompt = words(100, 1)
    assert local.ask(prompt, nvext={"cache_salt": "a"}).cached == 0
    assert local.ask(prompt, nvext={"cache_salt": "b"}).cached == 0
    eventually(lambda: local.ask(prompt, nvext={"cache_salt": "a"}).cached == 99, 10)


def test_schemas_tool_choice_logprobs_and_bad_input(local):
    fields = CHAT | {"chat_template_kwargs": {"enable_thinking": False}}
    reply = local.post("chat/completions", response_format=FORM, **fields).json()
    assert json.loads(reply["choices"][0]["message"]["content"])["a"] in (1, 2)
    assert reply["choices"][0]["finish_reason"] == "stop" and reply["nvext"]["engine_data"]["cache"]
    reply = local.post("chat/completions", **FORCED_CALL, **fields).json()
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "read_file"
    fields["max_tokens"] = 3
    reply = local.post("chat/completions", logprobs=True, top_logprobs=2, **fields).json()
    first = reply["choices"][0]["logprobs"]["content"][0]
    assert first["logprob"] == first["top_logprobs"][0]["logprob"] < 0
    reply = local.post(
        "chat/completions", n=2, temperature=1, nvext={"extra_fields": []}, **fields
    ).json()
    assert [choice["index"] for choice in reply.get("choices", ())] == [0, 1], reply
    reply = local.post("chat/completions", min_tokens=3, **fields).json()
    assert reply["usage"]["completion_tokens"] == 3
    assert local.post("completions", prompt=[5, 10**6], max_tokens=1).status_code == 400
    assert local.post("completions", prompt=[5] * 9000, max_tokens=1).status_code == 400


@pytest.mark.parametrize("demand", [{"response_format": FORM}, FORCED_CALL], ids=["schema", "call"])
def test_a_grammar_begins_after_the_reasoning_which_a_budget_ends(local, model, demand):
    reply = local.post("chat/completions", nvext={"max_thinking_tokens": 6}, **CHAT, **demand)
    assert reply.status_code == 200, reply.text
    tokens = reply.json()["nvext"]["completion_token_ids"]
    # The closing begins with a line break, and has to wait for the end of a character.
    assert 7 <= tokens.index(model.tokenizer.convert_tokens_to_ids("</think>")) <= 10
    message = reply.json()["choices"][0]["message"]
    calls = message.get("tool_calls")
    answer = calls[0]["function"]["arguments"] if "tools" in demand else message["content"]
    assert message["reasoning_content"] and json.loads(answer)["a"] in (1, 2)


def test_lists_of_tokens_steer_and_stop_a_reply(local):
    prompt = words(20, 2)
    free = local.ask(prompt, new=6).tokens

    def tokens(**fields):
        reply = local.post("completions", prompt=prompt, max_tokens=6, **fields)
        assert reply.status_code == 200, reply.text
        return reply.json()["nvext"]["completion_token_ids"]

    assert set(tokens(allowed_token_ids=[40, 41])) <= {40, 41}
    avoiding = tokens(bad_words_token_ids=[free[:2]])
    assert avoiding[0] == free[0] and avoiding[1] != free[1]
    assert free[0] not in tokens(bad_words_token_ids=[free[:1]])
    assert len(tokens(stop_token_ids=[free[2]], ignore_eos=False)) <= 3
    assert len(tokens(stop_token_ids=[free[0]], ignore_eos=False, min_tokens=4)) >= 4


def test_prompt_logprobs_are_the_models(local, model):
    prompt = words(20, 3)
    nvext = {"extra_fields": ["prompt_logprobs"]}
    reply = local.post("completions", prompt=prompt, max_tokens=2, prompt_logprobs=1, nvext=nvext)
    first, *entries = reply.json()["nvext"]["prompt_logprobs"]
    expected = tiny.oracle(model.hf_model, prompt).log_softmax(-1)
    assert first is None
    for token, entry, row in zip(prompt[1:], entries, expected[:-1], strict=True):
        assert entry[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=1e-3)
        assert entry[str(row.argmax().item())]["rank"] == 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"logprob_token_ids": [5], "logprobs": 1}, "logprob_token_ids"),
        ({"allowed_token_ids": [10**6]}, "allowed_token_ids"),
        ({"allowed_token_ids": [5], "bad_words_token_ids": [[5]]}, "no token may come next"),
        ({"nvext": {"metadata_upload": {"url": "file:///nowhere"}}}, "metadata_upload"),
    ],
)
def test_what_cannot_be_honoured_is_refused(local, fields, cause):
    reply = local.post("completions", prompt=[5, 6], max_tokens=1, **fields)
    assert reply.status_code == 400 and cause in reply.text


def branch(fleet, has_kv, has_snapshot):
    """Return a new prompt, of which one worker has most KV, and only the other a snapshot."""
    history = words(1000, next(SEEDS))  # its first snapshot is near token 500
    for length, worker in ((1000, has_kv), (200, has_snapshot)):
        assert fleet.ask(history[:length], nvext={"backend_instance_id": worker}).worker == worker
    prompt = history[:450] + words(30, next(SEEDS))
    eventually(lambda: fleet.routers_choice(prompt) == has_kv)
    return prompt


def test_a_branch_goes_to_the_worker_that_can_resume_it(local):
    has_kv, has_snapshot = local.worker_ids()
    reply = local.ask(branch(local, has_kv, has_snapshot))
    assert reply.routed_to == has_kv
    assert reply.worker == has_snapshot and reply.cache["restored"] == {"device": 199}
    # The router learns of the new home, so the next turn needs no referral.
    following = reply.history + words(40, 4)
    eventually(lambda: local.routers_choice(following) == has_snapshot, 10)


def test_turns_stay_put_and_outlive_their_workers(model, running, tmp_path):
    with Fleet(model, running("redis"), tmp_path, *[["--step-tokens", "64"]] * 3) as fleet:
        histories = [words(200, 99) + words(200, seed) for seed in range(16)]

        def turn(number):
            prompts = [h + words(40, 100 * number + i) for i, h in enumerate(histories)]
            with ThreadPoolExecutor(2) as pool:
                replies = list(pool.map(fleet.ask, prompts))
            assert not number or all(r.cached >= len(histories[0]) - 1 for r in replies)
            histories[:] = [reply.history for reply in replies]
            return replies

        def busy():
            return [w for w in alive if w.metric("warmturn_requests_running")]

        def referred():
            return sum(w.metric("warmturn_referrals_total", outcome="referred") for w in alive)

        alive = list(fleet.workers)
        homes = [reply.worker for reply in turn(0)]
        assert [reply.worker for reply in turn(1)] == homes
        assert len(set(homes)) > 1
        assert all(worker.get("health").is_success for worker in alive)

        # They stay put while their worker has a long prefill. The router may have left a session
        # alone on a worker, so take two from the fullest one.
        home = max(homes, key=homes.count)
        first = homes.index(home)
        neighbour = homes.index(home, first + 1)
        with ThreadPoolExecutor(1) as pool:
            long = pool.submit(
                fleet.post, "completions", prompt=histories[first] + words(5000, 98), max_tokens=1
            )
            eventually(busy)
            reply = fleet.post("completions", prompt=histories[neighbour], max_tokens=1).json()
            assert reply["nvext"]["worker_id"]["decode_worker_id"] == home and not long.done()
        # The long prompt has thinned out its own session's snapshots, so that one may move.
        earlier, homes = homes, [reply.worker for reply in turn(2)]
        earlier[first] = homes[first]
        assert homes == earlier

        # A client that hangs up cancels its reply, even one that has been referred.
        before = referred()
        referrer, server = fleet.worker_ids()[:2]
        stream = fleet.stream(branch(fleet, referrer, server), 7000)
        next(stream)
        [worker] = busy()
        stream.close()
        eventually(lambda: worker.metric("warmturn_replies_total", outcome="cancelled"))
        assert not worker.metric("warmturn_leases")
        assert referred() == before + 1

        # A worker is killed in mid-stream, and then another is asked to stop in mid-stream.
        for number, ending in ((3, "kill"), (4, "terminate")):
            session = homes.index(Counter(homes).most_common(1)[0][0])
            prompt = histories[session]
            if ending == "kill":  # this stream passes through another worker
                referrer = next(each for each in fleet.worker_ids() if each != homes[session])
                prompt = branch(fleet, referrer, homes[session])
            stream = fleet.stream(prompt, 300)
            chunks = list(islice(stream, 3))
            [worker] = busy()
            getattr(worker.process, ending)()
            alive.remove(worker)
            chunks += stream
            tokens = [token for chunk in chunks for token in chunk.get("completion_token_ids", ())]
            fleet.check(prompt, tokens, 300)
            assert worker.process.wait(120) == (-9 if ending == "kill" else 0)
            eventually(lambda: fleet.joined() == len(alive))
            gone, replies = homes[session], turn(number)
            for index, (home, reply) in enumerate(zip(homes, replies, strict=True)):
                assert (reply.worker == home) == (home != gone)
                assert (
                    home != gone or index == session or reply.cache["restored"].keys() == {"remote"}
                )
            homes = [reply.worker for reply in replies]

        # A worker whose engine fails leaves the fleet with an error.
        [last] = alive
        fleet.fault.touch()
        assert not fleet.post("completions", prompt=[5, 6], max_tokens=1).is_success
        assert last.process.wait(90) == 1
        eventually(lambda: fleet.joined() == 0)
        assert "warmturn: the engine has failed" in last.log.read_text()


@pytest.mark.parametrize("drafting", [False, True])
def test_prefill_and_decode_apart_give_the_single_servers_tokens(
    drafting, model, running, tmp_path
):
    flags = ["--draft-model", str(model.folder)] * drafting
    roles = (["--role", role, *flags] for role in ("prefill", "decode"))
    store, history = running("redis"), []
    store.clear()
    with Fleet(model, store, tmp_path, *roles) as fleet:
        prefill, decode = fleet.workers
        before = decode.metric("warmturn_handovers_total", outcome="received")
        for number in range(3):
            history = fleet.ask(history + words(300, number), new=24).history
        assert decode.metric("warmturn_handovers_total", outcome="received") == before + 3
        # The decode worker computed a token of each prompt, and the prefill worker no reply.
        assert decode.metric("warmturn_computed_tokens_total") <= 3 + 5
        assert prefill.metric("warmturn_computed_tokens_total") <= 900 + 2 + 5
        assert decode.metric("warmturn_migration_bytes_total", direction="received")
        assert prefill.metric("warmturn_migration_seconds_total", direction="sent")
        assert bool(decode.metric("warmturn_drafted_tokens_total")) == drafting

        store.kill()
        try:
            before = decode.metric("warmturn_handovers_total", outcome="fallback")
            fleet.ask(history + words(100, 9), new=8)
            assert decode.metric("warmturn_handovers_total", outcome="fallback") == before + 1
            assert not any(worker.metric("warmturn_leases") for worker in fleet.workers)
        finally:
            store.start()

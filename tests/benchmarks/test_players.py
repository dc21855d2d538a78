"""The players, against a real server in this process, and the process that holds a server."""

import json
import shlex
import sys
from types import SimpleNamespace

import pytest
from serving import live_server, save_model

from benchmarks.common.client import Client, Vocabulary
from benchmarks.common.servers import ServerError, serving
from benchmarks.engines.base import Settings, requests_of
from benchmarks.sessions.player import Player
from benchmarks.sessions.script import Script
from benchmarks.sessions.shapes import SHAPES, cold_fan_out
from benchmarks.workload import read_workload
from warmturn.cache import CacheConfig


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), "llama")


@pytest.fixture(scope="module")
def server(model):
    """Has the parts of `Server` that the players use. A restart keeps the cache."""
    with live_server(str(model.folder)) as live:
        yield SimpleNamespace(http=live.http, model_name="served", restart=lambda: None)


@pytest.mark.slow
def test_a_warm_cache_computes_only_what_the_sessions_need(model, server):
    player = Player(server, model.tokenizer, Script(scale=0.03), reply_tokens=1)
    for shape in SHAPES.values():
        score = player.play(shape)
        assert score.needed > 0
        if shape is cold_fan_out:
            # Its four prompts run at once. The three that wait for the system prompt do not also
            # wait for each other over a few more tokens that they happen to share.
            assert 0 <= score.avoidable < 3 * CacheConfig.near
        else:
            assert score.avoidable == 0, shape.__name__


def test_the_client_times_only_uncached_tokens(model, server):
    client = Client(server, Vocabulary(model.folder))
    prompt = client.prompt(100)
    assert client.generate(prompt, 1).computed == 100
    reply = client.generate(prompt + client.prompt(20), 6)
    assert (reply.computed, reply.tokens) == (20, 6)
    assert reply.prefill_rate > 0


def test_a_server_is_started_restarted_and_ended(tmp_path):
    (tmp_path / "health").touch()
    command = f"{shlex.quote(sys.executable)} -m http.server --bind 127.0.0.1"
    with serving(command + " --directory {model} {port}", tmp_path) as server:
        first = server.process
        server.restart()
        second = server.process
        assert not first.is_running()
        assert server.http.get("/health").is_success
        assert server.peak_memory() > 2**20
    assert not second.is_running()


def test_a_server_that_does_not_start_shows_its_log():
    command = shlex.join([sys.executable, "-c", "print('no ' + 'model')"])
    with pytest.raises(ServerError, match="no model"), serving(command, "unused"):
        pass


def test_the_engines_sessions_share_no_prefix(tmp_path):
    requests = [{"t": 0, "out": 2, "hash_ids": [1, 2]}, {"t": 9000, "out": 4, "hash_ids": [1, 3]}]
    for name in ("a.json", "b.json"):
        (tmp_path / name).write_text(json.dumps({"requests": requests}))
    workload = read_workload(tmp_path)
    short = Settings(gib=1, tuned=False, plugin=False, full_length=False)
    assert list(requests_of(workload, short, with_partial_block=False)) == [
        (0, [1010, 1002], [6]),
        (1, [1011, 1002], [6]),
        (0, [1010, 1003], [6]),
        (1, [1011, 1003], [6]),
    ]
    full = Settings(gib=1, tuned=False, plugin=False, full_length=True)
    first = next(requests_of(workload, full, with_partial_block=True))
    assert first == (0, [1010] * 64 + [1002] * 64 + [5], [6] * 3)

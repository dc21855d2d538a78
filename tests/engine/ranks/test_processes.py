"""Ranks as real processes: how they are served, where they listen, and how they end."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest
from forked_ranks import ForkedFollower, die_in_mid_pass, die_while_loading
from ranked import checkpoint, settings
from rig import Waited, words
from serving import GREEDY, greedy, save_model, wait_for

from warmturn.engine import Engine
from warmturn.engine.ranks import followers
from warmturn.engine.ranks.processes import FollowerProcess
from warmturn.engine.ranks.team import Team
from warmturn.errors import RankError

pytestmark = pytest.mark.slow
PROMPT = list(range(20, 220))
KILLED = "has died: it was killed by SIGKILL"


@contextmanager
def forked_engine(stage=None, **fields):
    """Yield an engine, and its followers' processes."""
    team = Team(checkpoint("llama"), settings(**fields), ForkedFollower)
    if stage:
        team.each(stage)
    engine = Engine(team.leader.model, settings(**fields), team)
    processes = [psutil.Process(peer.launched._process.pid) for peer in team.followers._peers]
    try:
        yield engine, processes
    finally:
        engine.close()
    wait_for(lambda: all(map(has_ended, processes)) and not team._folder.exists())


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def ask(engine, prompt, new=3):
    turn = Waited(prompt, new)
    engine.submit([turn.request])
    assert turn.ended.wait(60)
    return turn


def test_a_rank_that_is_killed_at_the_start():
    def launch(rank, connection):
        process = FollowerProcess(rank, connection)
        process.kill()
        return process

    with pytest.raises(RankError, match=f"rank 1 {KILLED}"):
        Team(checkpoint("llama"), settings(), launch)


def test_a_rank_that_is_killed_while_loading_ends_the_load_of_rank_0():
    with pytest.raises(RankError, match=f"rank 1 {KILLED}"):
        Team(checkpoint("llama"), settings(), ForkedFollower, die_while_loading)
    assert "warmturn-start" not in [thread.name for thread in threading.enumerate()]


def test_a_rank_that_is_killed_between_collectives_is_the_one_named():
    with forked_engine(die_in_mid_pass, tensor_parallel_size=4) as (engine, _):
        turn = ask(engine, words(20, 1))
        assert f"rank 3 {KILLED}" in str(turn.outcome) and not turn.reply


def test_a_collective_that_never_ends_does_not_keep_the_engine(monkeypatch):
    """That is what NCCL's does after a death. gloo's raises."""
    monkeypatch.setattr("warmturn.engine.engine._NOTICE_SECONDS", 0.2)
    released = threading.Event()
    with forked_engine() as (engine, [follower]):

        def stuck(x):
            follower.kill()
            released.wait()
            return x

        engine._team.leader.model.ranks.world.all_reduce = stuck
        try:
            turn = ask(engine, words(20, 1))
            engine.close()
        finally:
            released.set()
    assert f"rank 1 {KILLED}" in str(turn.outcome) and not turn.reply


def test_a_rank_that_is_killed_while_idle_stops_only_its_own_engine():
    with forked_engine() as (engine, [follower]), forked_engine() as (other, _):
        reply = ask(engine, words(20, 1)).reply
        follower.kill()
        wait_for(lambda: engine.failure)
        assert f"rank 1 {KILLED}" in engine.failure
        assert len(reply) == 3 and ask(other, words(20, 1)).reply == reply


def test_a_rank_that_is_paused_while_idle():
    with forked_engine() as (engine, [follower]):
        engine._team.followers.longest_silence = 1
        follower.suspend()
        wait_for(lambda: engine.failure)
        assert engine.failure == "rank 1 has hung: it has been silent for 1 seconds"


def test_a_sigterm_to_one_rank_stops_the_engine_and_keeps_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(followers, "_TERMINATION_SECONDS", 0.2)
    with forked_engine(disk_cache=2**24, cache_dir=tmp_path) as (engine, [follower]):
        history = ask(engine, words(50, 1)).history
        follower.terminate()
        wait_for(lambda: engine.failure)
        assert engine.failure == "rank 1 was told to stop, by a SIGTERM"
    with forked_engine(disk_cache=2**24, cache_dir=tmp_path) as (engine, _):
        assert ask(engine, [*history, 5]).reuse.restored == {"disk": len(history) - 1}


def test_a_worker_that_drains_late_serves_on_after_a_rank_has_had_its_sigterm(monkeypatch):
    monkeypatch.setattr(followers, "_TERMINATION_SECONDS", 0)
    with forked_engine() as (engine, [follower]):
        engine.allow_late_drain(60)
        ask(engine, words(20, 1))
        follower.terminate()
        [peer] = engine._team.followers._peers
        wait_for(lambda: peer.heartbeat.is_terminated)
        first = peer.heartbeat
        wait_for(lambda: peer.heartbeat is not first)
        assert len(ask(engine, words(20, 2)).reply) == 3
    assert engine.failure is None


@contextmanager
def started(command, **options):
    """Yield a process, and a list for its followers. None of them outlives the block."""
    ranks = []
    with subprocess.Popen(command, text=True, start_new_session=True, **options) as process:
        try:
            yield process, ranks
        finally:
            process.kill()
            for rank in ranks:
                with suppress(psutil.NoSuchProcess):
                    rank.kill()


def followers_of(process):
    children = psutil.Process(process.pid).children()
    return [child for child in children if "warmturn.engine.ranks" in child.cmdline()]


@contextmanager
def served(model, cache_dir):
    """Yield the server's process, its follower's, and a client."""
    flags = ["--port=0", "--device=cpu", "--dtype=float32", "--device-cache=16MiB", "-tp", "2"]
    command = [sys.executable, "-m", "warmturn", "serve", model.folder, f"--cache-dir={cache_dir}"]
    with started([*command, *flags], stderr=subprocess.PIPE) as (server, ranks):
        summary = next(line for line in server.stderr if "device cache" in line)
        assert "on 2 cpu ranks (tensor parallel 2)" in summary
        url = next(line for line in server.stderr if line.startswith("Serving")).split()[-1]
        ranks += followers_of(server)
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
            yield server, *ranks, http


def test_a_server_listens_on_loopback_saves_on_sigterm_and_fails_when_a_rank_dies(tmp_path):
    model = save_model(tmp_path / "model", "llama")
    body = {"prompt": PROMPT, "max_tokens": 1, "logprobs": 0, **GREEDY}
    wanted = pytest.approx(greedy(model, PROMPT, 1)[1], abs=1e-4)

    with served(model, tmp_path / "cache") as (server, follower, http):
        reply = http.post("/completions", json=body).json()
        assert reply["choices"][0]["logprobs"]["token_logprobs"] == wanted
        for process in (psutil.Process(server.pid), follower):
            sockets = process.net_connections("inet")
            assert {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        # As a service manager does it.
        follower.terminate()
        os.killpg(server.pid, signal.SIGTERM)
        assert server.wait(60) == 0 and has_ended(follower)
        assert "Traceback" not in server.stderr.read()

    with served(model, tmp_path / "cache") as (server, follower, http):
        reply = http.post("/completions", json=body).json()
        assert reply["choices"][0]["logprobs"]["token_logprobs"] == wanted
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == len(PROMPT) - 1
        endless = body | {"max_tokens": 3000, "stream": True}
        with http.stream("POST", "/completions", json=endless) as response:
            lines = filter(None, response.iter_lines())
            next(lines)
            follower.kill()
            assert f"rank 1 {KILLED}" in list(lines)[-1]
        assert server.wait(60) == 1
        assert f"rank 1 {KILLED}" in server.stderr.read().splitlines()[-1]


SCRIPT = """
import json, sys, time
import torch, torch.distributed as dist
import warmturn

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
llm = warmturn.LLM(sys.argv[1], device="cpu", layer_split=2, device_cache="16MiB", disk_cache=0)
result = llm.complete(list(range(20, 220)), max_tokens=1, logprobs=0, **json.loads(sys.argv[2]))
dist.all_reduce(torch.ones(1))
print(result.choices[0].logprobs[0].logprob, flush=True)
time.sleep(600)
"""


def test_a_script_with_no_guard_and_its_own_group_leaves_no_rank_when_it_is_killed(tmp_path):
    model = save_model(tmp_path / "model", "llama")
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    command = [sys.executable, script, model.folder, json.dumps(GREEDY)]
    loopback = next(name for name in psutil.net_if_addrs() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "TMPDIR": str(tmp_path)}
    with started(command, stdout=subprocess.PIPE, env=environment) as (process, ranks):
        logprob = next(line for line in process.stdout if line.startswith("-"))
        assert float(logprob) == pytest.approx(greedy(model, PROMPT, 1)[1][0], abs=1e-4)
        ranks += followers_of(process)
        process.kill()
        wait_for(lambda: len(ranks) == 1 and has_ended(ranks[0]))
    assert not list(tmp_path.glob("warmturn-ranks-*"))

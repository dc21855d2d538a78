"""The processes in which llguidance runs."""

import json
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psutil
import pytest
from serving import END, VOCAB, save_tokenizer

from warmturn.api.caller import Caller
from warmturn.chat.grammar.masks import Compiler
from warmturn.chat.grammar.matching.workers import Worker
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.errors import RequestError

ITEM = {"type": "object", "properties": {"path": {"type": "string", "maxLength": 9}}}
LIST = {"type": "array", "items": ITEM | {"additionalProperties": False}, "maxItems": 3}
GRAMMAR = f'start: thought %json {json.dumps(LIST)}\nthought[lazy]: /[a-z ]{{0,9}}/ "</think>"'
ENDLESS = "start: /((a{1000}){1000}){1000}/"

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux copies workers")


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    folder = tmp_path_factory.mktemp("matching")
    save_tokenizer(folder, None)
    with closing(Compiler(Tokenizer(folder), VOCAB, frozenset([END]), ())) as compiler:
        compiler.compile(GRAMMAR, "schema")
        yield compiler
        left = workers(compiler)
    assert not any(worker.is_running() for worker in left)


@pytest.fixture
def compiles(monkeypatch):
    """The grammars that workers have been asked to compile."""
    grammars = []
    call = Worker.call

    def record(worker, check_wanted, method, *arguments):
        if method == "compile":
            grammars.append(arguments[0])
        return call(worker, check_wanted, method, *arguments)

    monkeypatch.setattr(Worker, "call", record)
    return grammars


def workers(compiler):
    return set(psutil.Process(compiler._workers._supervisor.pid).children())


def allowed(mask):
    return [token for token in range(VOCAB) if mask[token // 8] >> token % 8 & 1]


def walk(make, rng):
    """Return a random reply's tokens, and the mask from which each was drawn."""
    constraint = make()
    tokens, masks = [], []
    while END not in tokens and len(tokens) < 60:
        masks.append(constraint.mask())
        tokens.append(rng.choice(allowed(masks[-1])))
        constraint.accept(tokens[-1])
    constraint.close()
    return tokens, masks


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("grammar", [GRAMMAR, 'start: a "x"\na[stop="!"]: /[a-c]{0,20}/'])
def test_masks_are_the_same_whatever_is_drafted(compiler, grammar):
    make = compiler.compile(grammar, "schema")
    rng = random.Random(0)
    for _ in range(12):
        tokens, masks = walk(make, rng)
        constraint = make()
        for index, token in enumerate(tokens):
            if rng.random() < 0.5:
                right = tokens[index : index + rng.randrange(6)]
                constraint.prepare_drafts(right + rng.choices(allowed(rng.choice(masks)), k=2))
            assert constraint.mask() == masks[index]
            constraint.accept(token)
        constraint.close()


def test_the_masks_after_drafts_are_ready_before_the_drafts_are_accepted(compiler):
    make = compiler.compile(GRAMMAR, "schema")
    tokens, _ = walk(make, random.Random(1))
    constraint = make()
    constraint.prepare_drafts(tokens[:4])
    wait_for(constraint._drafts[-1].mask.done)
    for token in tokens[:4]:
        constraint.accept(token)
        assert constraint.ready()


def test_a_reply_goes_on_when_its_worker_is_killed(compiler):
    make = compiler.compile(GRAMMAR, "schema")
    tokens, masks = walk(make, random.Random(2))
    constraint = make()
    for index, token in enumerate(tokens):
        assert constraint.mask() == masks[index]
        if index == 5:
            for worker in workers(compiler):
                with suppress(psutil.NoSuchProcess):  # the last reply's worker is ending anyway
                    worker.kill()
        constraint.accept(token)
    assert len(tokens) > 6


@linux_only
def test_concurrent_requests_and_all_their_replies_share_one_compile(compiler, compiles):
    with ThreadPoolExecutor(4) as pool:
        makers = list(pool.map(lambda _: compiler.compile(GRAMMAR, "schema", "many"), range(4)))
    replies = [make() for make in makers for _ in range(9)]
    tokens, masks = walk(makers[0], random.Random(2))
    for reply in replies:
        assert reply.mask() == masks[0]
        reply.accept(tokens[0])
    for reply in replies:
        assert reply.mask() == masks[1]
        reply.close()
    assert compiles == [GRAMMAR]


@linux_only
@pytest.mark.parametrize("victim", ["workers", "supervisor"])
def test_replies_share_one_more_compile_after_a_kill(compiler, compiles, victim):
    make = compiler.compile(GRAMMAR, "schema", victim)
    supervisor = psutil.Process(compiler._workers._supervisor.pid)
    victims = workers(compiler) if victim == "workers" else [supervisor]
    for process in victims:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_for(lambda: all(map(has_ended, victims)))
    replies = [make() for _ in range(4)]
    assert len({reply.mask() for reply in replies}) == 1
    assert compiles == [GRAMMAR] * 2


@linux_only
def test_a_forked_worker_has_the_caps_and_its_end_is_explained(compiler):
    original = compiler._workers.start()
    original.call(lambda: None, "compile", GRAMMAR)
    before = workers(compiler)
    with closing(original):
        copy = original.fork()
    (process,) = workers(compiler) - before
    assert 0 < process.rlimit(psutil.RLIMIT_AS)[0] < process.memory_info().vms + 2**30
    with pytest.raises(Exception, match="too much CPU time"):
        copy.call(lambda: None, "compile", ENDLESS)


def test_a_stalled_worker_holds_up_no_other_grammar_and_goes_with_its_reply(compiler):
    make = compiler.compile("start: /[ab]+/", "schema")
    before = workers(compiler)
    constraint = make()
    token = allowed(constraint.mask())[-1]
    (worker,) = workers(compiler) - before
    worker.suspend()
    constraint.accept(token)
    assert walk(compiler.compile("start: /[cd]{3}/", "schema"), random.Random(0))[0][-1] == END
    assert not constraint.ready()
    constraint.close()
    wait_for(lambda: not worker.is_running())


def test_compiling_ends_when_the_client_hangs_up(compiler):
    before = workers(compiler)
    caller = Caller()

    def hang_up_once_it_has_begun():
        if workers(compiler) - before:
            caller.hung_up.set()
        caller.raise_if_hung_up()

    # The long comment raises the grammar's limit on CPU time to several seconds.
    with pytest.raises(RequestError, match="closed the connection"):
        compiler.compile(f"{ENDLESS}\n// {'x' * 10**6}", "schema", "", hang_up_once_it_has_begun)
    wait_for(lambda: not workers(compiler) - before)


def test_a_grammar_that_takes_too_long_is_refused(compiler):
    with pytest.raises(RequestError, match="too much CPU time"):
        compiler.compile(ENDLESS, "schema")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can read another's limits")
def test_a_grammar_that_needs_too_much_memory_is_refused(compiler):
    before = workers(compiler)
    worker = compiler._workers.start()
    worker.call(lambda: None, "compile", GRAMMAR)
    (process,) = workers(compiler) - before
    size = process.memory_info().vms
    assert process.rlimit(psutil.RLIMIT_AS)[0] < size + 2**30
    process.rlimit(psutil.RLIMIT_AS, (size + 2**22,) * 2)  # so that the test need not fill it
    with pytest.raises(Exception, match="MiB of memory"):
        worker.call(lambda: None, "compile", ENDLESS)


def test_tenants_share_no_worker_and_few_are_kept(compiler):
    compiler.compile(GRAMMAR, "schema")
    before = workers(compiler)
    compiler.compile(GRAMMAR, "schema")
    assert workers(compiler) <= before
    for tenant in range(36):
        compiler.compile(GRAMMAR, "schema", str(tenant))
    wait_for(lambda: len(workers(compiler) - before) == 32)


SCRIPT = """
import os, sys, time, tokenizers
from warmturn.chat.grammar.matching.vocabulary import Vocabulary
from warmturn.chat.grammar.matching.workers import Workers

print("started", flush=True)
plain = {byte: bytes([byte]) for byte in range(256)}
empty = tokenizers.Tokenizer(tokenizers.models.BPE()).to_str()
workers = Workers(lambda: Vocabulary(257, frozenset([256]), plain, empty))
worker = workers.start()
worker.call(lambda: None, "compile", 'start: "a"')
copy = worker.fork() if worker.can_fork else workers.start()
copy.call(lambda: None, "compile", 'start: "b"')
if not os.fork():  # this holds the sockets open for as long as the test likes
    sys.stdin.read()
    os._exit(0)
print(workers._supervisor.pid, flush=True)
time.sleep(60)
"""


@pytest.mark.slow
def test_no_process_outlives_a_killed_program_or_runs_its_script_again(tmp_path):
    script = tmp_path / "no_main_guard.py"
    script.write_text(SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, script], **pipes) as program:
        assert program.stdout.readline() == "started\n"
        supervisor = psutil.Process(int(program.stdout.readline()))
        family = [supervisor, *supervisor.children()]
        assert len(family) == 3
        if sys.platform == "linux":
            assert not any("torch" in mapped.path for mapped in supervisor.memory_maps())
        program.kill()
        wait_for(lambda: all(map(has_ended, family)))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True

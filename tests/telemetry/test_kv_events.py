"""KV events, read over ZMQ as a router reads them."""

import random
from collections import defaultdict

import msgspec
import pytest
import seeing
import zmq
from rig import Rig, words

from warmturn.errors import ConfigError
from warmturn.telemetry.kv_events import BLOCK_TOKENS

MEDIA = {"GPU": 0, "STORAGE": 1}


class Router:
    """Keeps, by tier and group, the prefixes that have been announced."""

    def __init__(self, endpoint):
        self.socket = zmq.Context.instance().socket(zmq.SUB)
        self.socket.subscribe(b"")
        self.socket.connect(endpoint)
        self.held, self.prefixes, self.numbers = defaultdict(set), {None: ()}, []
        self.salts = defaultdict(set)

    def catch_up(self, rig):
        """Read until the announcements are the cache's own whole points."""
        rig.settle()
        rig.step()
        while not self.numbers or self.view() != truth(rig):
            assert self.socket.poll(30_000), (self.view(), truth(rig))
            _, number, batch = self.socket.recv_multipart()
            self.numbers.append(int.from_bytes(number, "big"))
            for event in msgspec.msgpack.decode(batch)[1]:
                self._take(event)

    def view(self):
        return {key: {self.prefixes[h] for h in held} for key, held in self.held.items() if held}

    def _take(self, event):
        if event["type"] == "AllBlocksCleared":
            self.held.clear()
            return
        held = self.held[MEDIA[event["medium"]], event["group_idx"]]
        if event["type"] == "BlockRemoved":
            assert held.issuperset(event["block_hashes"])
            held.difference_update(event["block_hashes"])
            return
        parent, tokens = event["parent_block_hash"], event["token_ids"]
        assert event["group_idx"] or parent is None or parent in held
        self.salts[event["medium"]].update(keys[0] for keys in event.get("extra_keys", ()) if keys)
        for index, key in enumerate(event["block_hashes"]):
            block = tuple(tokens[index * BLOCK_TOKENS :][:BLOCK_TOKENS])
            self.prefixes[key], parent = self.prefixes[parent] + block, key
            held.add(key)


def truth(rig):
    found = defaultdict(set)
    for tier in range(len(rig.cache.config.tier_names)):
        for point in rig.points(tier):
            tokens = tuple(int(token) for node in point.node.path() for token in node.tokens)
            ends = range(BLOCK_TOKENS, point.position + 1, BLOCK_TOKENS)
            for group, kept in ((0, ends), (1, ends[-1:]), (2, ends[-1:])):
                found[tier, group].update(tokens[:end] for end in kept)
    absent = () if rig.layout.spec.window else (1,)
    return {key: prefixes for key, prefixes in found.items() if prefixes and key[1] not in absent}


@pytest.fixture
def endpoint(tmp_path_factory):
    return f"ipc://{tmp_path_factory.mktemp('e')}/s"


def test_kv_without_its_snapshot_is_not_announced(endpoint):
    rig, router = Rig(kv_events=endpoint, interval=1000), Router(endpoint)
    prompt = rig.ask(words(140, 1), new=1, marks=[70], salt="pepper").prompt
    router.catch_up(rig)
    assert max(map(len, router.view()[0, 0])) == 128 and router.salts["GPU"] == {"pepper"}
    for point in rig.points():
        if point.position > 70:
            rig.cache._residency.drop_snapshot(point, 0)
    router.catch_up(rig)
    assert max(map(len, router.view()[0, 0])) == 64
    assert rig.ask(prompt, salt="pepper").cached == 70
    rig.close()


@pytest.mark.slow
def test_two_images_with_the_same_tokens_are_announced_apart(endpoint):
    rig, router = seeing.Rig(kv_events=endpoint), Router(endpoint)
    for seed in range(2):
        turn = rig.ask([*seeing.words(40, 1), seeing.picture(seed), *seeing.words(20, 2)])
    router.catch_up(rig)
    first, second = (tokens for tokens in router.view()[0, 0] if len(tokens) == 64)
    start = turn.images[0].start
    assert [i for i in range(64) if first[i] != second[i]] == list(range(start, start + 5))
    assert first[start + 5 :] == tuple(turn.prompt[start + 5 : 64])
    rig.close()


def test_events_follow_forks_evictions_and_a_restart(endpoint, tmp_path):
    rng, rig = random.Random(0), Rig(folder=tmp_path, kv_events=endpoint, pages=330, save_delay=0)
    router, histories = Router(endpoint), [[]]
    for seed in range(14):
        old = rng.choice(histories)
        prompt = old[: rng.choice([len(old), rng.randint(0, len(old))])][:130] + words(50, seed)
        histories.append(rig.ask(prompt).history)
        router.catch_up(rig)
    assert router.numbers == list(range(len(router.numbers))) and rig.ledger.restored["disk"]
    Router(endpoint).catch_up(rig)  # one that joins late
    rig.restart()
    (router := Router(endpoint)).catch_up(rig)
    assert {tier for tier, _ in router.view()} == {1}
    rig.close()


def test_a_salt_is_announced_again_with_its_first_turn_after_a_restart(endpoint, tmp_path):
    rig = Rig(folder=tmp_path, kv_events=endpoint, save_delay=0)
    history = rig.ask(words(70, 1), salt="pepper").history
    rig.restart()
    assert rig.ask(history + words(40, 2), salt="pepper").cached >= 69
    (router := Router(endpoint)).catch_up(rig)
    assert "pepper" in router.salts["STORAGE"]
    rig.close()


def test_a_bad_endpoint_is_refused():
    with pytest.raises(ConfigError, match="cannot publish KV events at nowhere"):
        Rig(kv_events="nowhere")

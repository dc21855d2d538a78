"""The work on a prompt follows its size. It is counted in calls and characters, never timed."""

import cProfile
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from marked import Marked, byte_level, sentencepiece, unigram
from serving import TOOLS, WORDS, Writer, save_model
from tokenizers import Regex, normalizers, pre_tokenizers, processors

from warmturn.api.caller import Caller
from warmturn.api.messages import History
from warmturn.api.options import Options, validate
from warmturn.api.service import Service
from warmturn.chat import pacing
from warmturn.errors import ContextOverflowError, RequestError
from warmturn.settings import Settings

USER = {"role": "user", "content": "Hi"}


def python_calls(work):
    with cProfile.Profile() as profile:
        work()
    return sum(entry.callcount for entry in profile.getstats())


def rounds(count):
    write = Writer()
    return [USER, *(message for _ in range(count) for message in write.tool_round())]


def conversation(messages):
    return validate(History, {"messages": messages}).conversation()


class Watched:
    """Wraps a tokenizer's backend, and notes the length of what it encodes."""

    def __init__(self, backend):
        self.backend = backend
        self.lengths = []
        self.after = lambda: None

    def encode_batch(self, texts, **options):
        self.lengths.append(sum(map(len, texts)))
        self.after()
        return self.backend.encode_batch(texts, **options)

    def __getattr__(self, name):
        return getattr(self.backend, name)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    save_model(folder, "llama", "qwen3", max_position_embeddings=1 << 17)
    service = Service(folder, Settings(device="cpu", device_cache=128 << 20, disk_cache=0))
    yield service
    service.close()


@pytest.fixture
def watched(service, monkeypatch):
    watched = Watched(service.tokenizer._backend)
    monkeypatch.setattr(service.tokenizer, "_backend", watched)
    return watched


@pytest.mark.parametrize(("template", "few"), [("gptoss", 60), ("gemma4", 15), ("gemma4_v10", 15)])
def test_work_grows_in_proportion_to_the_history(tmp_path, template, few):
    chat = Marked(tmp_path, template)
    short, long = (python_calls(lambda n=n: chat.ids(rounds(n), TOOLS)) for n in (few, 4 * few))
    assert long < 4.2 * short
    # Answers among the calls are what these templates look ahead for.
    write = Writer()
    mixed = [*rounds(2), write.say("assistant"), *rounds(3), write.say("assistant"), *rounds(2)]
    for end in range(5, len(mixed) + 1, 2):
        assert chat.ids(mixed[:end], TOOLS) == chat.hf_ids(mixed[:end], TOOLS)


def test_a_template_that_runs_away_is_stopped(tmp_path):
    source = "{% for a in messages %}{% for b in messages %}{% endfor %}{{ a.content }}{% endfor %}"
    chat = Marked(tmp_path, source)
    assert chat.spelled(chat.ids([USER] * 200)) == "Hi" * 200
    with pytest.raises(RequestError, match=r"limit of \d+ steps"):
        chat.ids([USER] * 2000)


def test_unused_variables_cost_nothing(tmp_path):
    chat = Marked(tmp_path, "qwen3")
    unused = [[0]] * 20_000
    without = python_calls(lambda: chat.ids([USER]))
    assert python_calls(lambda: chat.ids([USER], unused=unused)) < 2 * without


@pytest.mark.parametrize("template", ["qwen3", "gptoss"])
def test_rendering_stops_once_the_text_cannot_fit(tmp_path, template):
    chat = Marked(tmp_path, template)

    def calls_to_refuse(properties):
        fields = {f"key{i}": {"type": "string", "description": "A key."} for i in range(properties)}
        tools = [
            {"function": {"name": "f", "description": "", "parameters": {"properties": fields}}}
        ]
        messages = [{"role": "user", "content": "file " * 20}] * 8192

        def refuse():
            with pytest.raises(ContextOverflowError):
                chat.ids(messages if template == "qwen3" else [USER], tools, limit=256)

        return python_calls(refuse)

    # Reading the request takes some 50 calls for each message or property, and rendering 100 more.
    assert calls_to_refuse(8192 if template == "gptoss" else 1) < 8192 * 90


@pytest.mark.parametrize("character", [" ", "a"])
def test_megabytes_are_refused_from_a_sample(service, watched, character):
    text = character * (6 << 20)
    assert service.count_tokens(conversation([{**USER, "content": text}])) > 1 << 18
    with pytest.raises(ContextOverflowError):
        service.complete([text], Options(), print)
    assert sum(watched.lengths) < 1 << 17


def test_a_text_that_fits_is_not_refused_for_its_dense_parts(tmp_path):
    backend = byte_level()
    backend.add_tokens(["=" * 200])
    chat = Marked(tmp_path, "smollm2", backend)
    text = ("=" * 4000 + "日本語" * 20) * 40
    wanted = chat.hf_tokenizer.encode(text, add_special_tokens=False)
    assert chat.tokenizer.encode(text, len(wanted)).tokens.tolist() == wanted
    with pytest.raises(ContextOverflowError, match=f"{len(wanted)} tokens"):
        chat.tokenizer.encode(text, len(wanted) - 1)


@pytest.mark.parametrize(
    "messages", [[{**USER, "content": "file " * 100_000}], rounds(300)], ids=["text", "history"]
)
def test_work_ends_when_the_client_hangs_up(service, watched, messages):
    caller = Caller()
    watched.after = lambda: caller.hung_up.set()
    with pytest.raises(RequestError, match="closed the connection"):
        service.chat(conversation(messages), Options(), print, caller)
    assert len(watched.lengths) == 1 and watched.lengths[0] <= 1 << 16


def test_a_hang_up_ends_a_rendering(tmp_path):
    endless = "{% for i in range(1000) %}{% for j in range(1000) %}{% endfor %}{% endfor %}"
    chat = Marked(tmp_path, "{% if spin %}" + endless + "{% endif %}")
    adapted = chat.template.adapt(replace(conversation([USER]), variables={"spin": True}))

    class Leaving(pacing.Pacer):
        looks = 0

        def pause(self):
            self.looks += 1
            if self.looks > 100:
                raise RequestError("the client closed the connection")

    with pytest.raises(RequestError, match=r"^the client closed the connection"):
        chat.template.render(adapted, Leaving())


def test_a_large_schema_is_checked_with_rests(service, monkeypatch):
    """A schema that is served costs as much as one that is refused."""

    def pauses(fields):
        seen = []
        monkeypatch.setattr(pacing.SharingPacer, "pause", lambda self: seen.append(self))
        schema = {"$defs": {f"d{i}": {"type": "null"} for i in range(fields)}, "type": "null"}
        asked = replace(conversation([USER]), response_schema=schema)
        service.chat(asked, Options(max_tokens=1), lambda event: None).cancel()
        return len(seen)

    assert pauses(2000) - pauses(0) >= 2000


def test_long_work_rests_only_while_replies_are_written(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    fake = SimpleNamespace(monotonic=lambda: clock.now)
    monkeypatch.setattr(pacing, "time", fake)

    def rests(milliseconds, share):
        taken = []

        def rest(seconds):
            taken.append(seconds)
            clock.now += seconds

        pacer = pacing.SharingPacer(share, lambda: None, rest)
        for _ in range(milliseconds):
            clock.now += 0.001
            pacer.pause()
        return taken

    assert not rests(2000, pacing.GilShare(lambda: False))
    busy = pacing.GilShare(lambda: True)
    assert not rests(100, busy)
    taken = rests(2000, busy)
    assert sum(taken) > 1.5 * 2 and len(taken) > 500
    assert not rests(8, busy)  # a small request does not pay for a large one


def grouping_digits():
    """Return a backend that groups digits as Llama 3 does, and trims offsets as RoBERTa does."""
    backend = byte_level()
    digits = pre_tokenizers.Split(Regex(r"\p{N}{1,3}|\s*[\r\n]+"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [digits, pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    backend.normalizer = normalizers.NFC()
    backend.post_processor = processors.ByteLevel(trim_offsets=True)
    return backend


@pytest.mark.parametrize(
    "backend",
    [
        byte_level,
        grouping_digits,
        unigram,
        lambda: sentencepiece("legacy"),
        lambda: sentencepiece("first"),
    ],
)
def test_slices_give_the_tokens_of_the_whole(tmp_path, monkeypatch, backend):
    chat = Marked(tmp_path, "smollm2", backend(), lstrip=True)
    rng = random.Random(0)
    runs = [" ", "a", "12", "\n", " \n", "日", "e\u0301", "😀", "<|im_end|>", "    ", *WORDS]
    lengths = [1, 1, 1, 2, 3, 7, 40, 700]
    text = "".join(
        rng.choice(runs) * rng.choice(lengths) + rng.choice(["", "."]) for _ in range(150)
    )
    text += "a" * 20_001
    whole = chat.hf_tokenizer(text, add_special_tokens=False)
    monkeypatch.setattr("warmturn.chat.tokens.slices.SLICE", 1 << 20)
    once = chat.tokenizer.encode(text)
    plain_once = chat.ids([{**USER, "content": text[:30_000]}])
    monkeypatch.setattr("warmturn.chat.tokens.slices.SLICE", 8192)
    sliced = chat.tokenizer.encode(text)
    assert sliced.tokens.tolist() == whole.input_ids
    assert sliced.ends.tolist() == once.ends.tolist()
    assert chat.ids([{**USER, "content": text[:30_000]}]) == plain_once

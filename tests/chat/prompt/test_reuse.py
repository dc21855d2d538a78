"""Work that is remembered from earlier turns gives exactly what a fresh pass does."""

import gc
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from marked import Marked, byte_level, sentencepiece, unigram
from odd_histories import TOOLS
from reuse import NASTY, ChangingHistory, CountingBackend, check, nasty_text, prepared, prose
from tokenizers import Regex, normalizers, pre_tokenizers

from warmturn.api.prompts import render
from warmturn.chat.conversation import Conversation, Message, ToolCall
from warmturn.chat.memo import MemoStore
from warmturn.chat.prompt.compiled import CompiledTemplate
from warmturn.chat.tokens.formats.schemes import SCHEMES
from warmturn.chat.tokens.markers import PromptText

QUICK = ["qwen3_5_think", "gptoss", "smollm2"]
OTHERS = [
    *("cohere2", "deepseek_r1_distill", "deepseekv3", "deepseekv4_1_flash", "gemma3", "gemma4"),
    *("gemma4_v10", "glm4_7", "glm5_1", "glm5_3", "inkling", "laguna", "lfm2", "lfm2_2_5_v2"),
    *("llama3", "llama3_1", "mistral_large_4", "mistral_v2", "mistral_v3", "muse_spark"),
    *("nemotron_3_nano", "olmo3_think", "phi4_mini", "qwen2_5", "qwen3", "qwen3_8", "qwen3_coder"),
]


def with_scheme(name):
    """Splits words as a GGUF or tiktoken vocabulary of that name does."""
    backend = byte_level()
    splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in SCHEMES[name].patterns]
    to_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_letters])
    return backend


def normalising():
    backend = byte_level()
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    return backend


TOKENIZERS = {
    "bytes": (byte_level, {}),
    "stripping": (byte_level, {"lstrip": True, "rstrip": True}),
    "normalising": (normalising, {"normalized": True}),
    "first space": (lambda: sentencepiece("first"), {}),
    "legacy": (lambda: sentencepiece("legacy"), {}),
    "unigram": (unigram, {}),
    "tiktoken": (lambda: with_scheme("kimi-k2"), {}),
    "thousands": (lambda: with_scheme("tekken-num3"), {}),
    "deepseek": (lambda: with_scheme("deepseek-llm"), {}),
}


def marked(folder, template, tokenizer="bytes"):
    backend, flags = TOKENIZERS[tokenizer]
    return Marked(folder, template, backend(), **flags)


@pytest.fixture(autouse=True)
def short_slices(monkeypatch):
    monkeypatch.setattr("warmturn.chat.tokens.slices.SLICE", 8192)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return marked(tmp_path_factory.mktemp("qwen"), "qwen3_5_think")


def agent_history(rounds, seed=0, words=60):
    source = random.Random(seed)
    messages = [Message("system", ("Be brief.",)), Message("user", (prose(source, words),))]
    for number in range(rounds):
        call = ToolCall("read", {"path": prose(source, 2)}, f"call{number:05}")
        messages.append(Message("assistant", ("",), prose(source, 5), (call,)))
        messages.append(Message("tool", (prose(source, words),), tool_call_id=call.id))
        if number % 5 == 3:
            messages += [Message("assistant", ("Done.",), "Hmm."), Message("user", ("Go on.",))]
    return Conversation(tuple(messages), TOOLS)


@pytest.mark.parametrize(
    "template", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
)
def test_changing_histories_get_what_a_fresh_pass_gives(tmp_path, template):
    chat = marked(tmp_path, template, random.Random(template).choice(list(TOKENIZERS)))
    memo = MemoStore().memo("", "")
    history = ChangingHistory(template)
    results = [check(chat, history.change(), memo) for _ in range(8)]
    assert any("tokens" in result for result in results)


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@pytest.mark.slow
def test_a_text_that_changes_near_any_seam_gets_the_same_tokens(tmp_path, tokenizer):
    chat = marked(tmp_path, "smollm2", tokenizer)
    backend = CountingBackend(chat.tokenizer)
    markers = chat.template.markers
    memo = MemoStore().memo("", "")
    source = random.Random(tokenizer)
    text = prose(source, 1500)
    reused_characters = fresh_characters = 0
    for _ in range(10):
        cut = len(text) - source.choice([0, 0, 0, 1, 5, 600, 2100])
        marker = source.choice(["", markers.stamp("<|im_end|>")])
        text = text[:cut] + source.choice(NASTY) + marker + nasty_text(source, 60)
        before = backend.characters
        reused = chat.tokenizer.encode(PromptText(text, markers), memo=memo)
        between = backend.characters
        fresh = chat.tokenizer.encode(PromptText(text, markers))
        assert reused.tokens.tolist() == fresh.tokens.tolist()
        assert reused.ends.tolist() == fresh.ends.tolist()
        reused_characters += between - before
        fresh_characters += backend.characters - between
    assert reused_characters < 0.7 * fresh_characters


@pytest.mark.parametrize("template", [*QUICK, pytest.param("gemma4", marks=pytest.mark.slow)])
def test_a_short_turn_is_not_tokenised_or_rendered_again(tmp_path, template, monkeypatch):
    chat = marked(tmp_path, template)
    backend = CountingBackend(chat.tokenizer)
    memo = MemoStore().memo("", "")
    written = []  # by each run of the template, apart from the text that it took over
    run = CompiledTemplate.run

    def watched_run(self, variables, watch, *rest):
        pieces = [[]]
        text = run(self, variables, lambda steps, new: pieces.append(new), *rest)
        written.append(sum(map(len, pieces[-1])))
        return text

    monkeypatch.setattr(CompiledTemplate, "run", watched_run)
    prepared(chat, agent_history(100), memo)
    first = (backend.characters, sum(written))
    backend.characters = 0
    written.clear()
    assert "tokens" in prepared(chat, agent_history(101), memo)
    assert backend.characters < 0.1 * first[0]
    assert sum(written) < 0.3 * first[1]


# Each writes something, for an early message, that a later one or the time changes.
DEPENDENCIES = {
    "length": ("", "{{ messages|length }}"),
    "loop length": ("", "{{ loop.revindex }}"),
    "last": ("", "{{ messages[-1].content }}"),
    "from the end": ("", "{{ messages[-loop.index].content }}"),
    "ahead": ("", "{{ (messages[loop.index0 + 12] or m).content }}"),
    "next": ("", "{{ loop.last }}{{ (loop.nextitem or m).content }}"),
    "near the end": ("", "{{ loop.index0 > messages|length - 14 }}"),
    "mirrored": ("", "{{ messages|length - 14 <= loop.index0 }}"),
    "range": ("", "{% for i in range(loop.index, messages|length) %}.{% endfor %}"),
    "slice": ("", "{{ messages[loop.index:]|length }}"),
    "search": (
        "",
        "{% set s = namespace(f=false) %}{% for x in messages[loop.index:] %}"
        "{% if x.content == 'm29' %}{% set s.f = true %}{% endif %}{% endfor %}{{ s.f }}",
    ),
    "macro": ("{% macro f() %}{{ messages|length }}{% endmacro %}", "{{ f() }}"),
    "macro alias": (
        "{% macro f() %}{{ messages|length }}{% endmacro %}{% set g = f %}",
        "{{ g() }}",
    ),
    "shadowed": ("{% set m = messages|length %}{% macro f() %}{{ m }}{% endmacro %}", "{{ f() }}"),
    "macro sets": ("{% macro f() %}{% set ns.n = ns.n + 1 %}{% endmacro %}", "{{ f() }}{{ ns.n }}"),
    "passed": ("{% macro f(x) %}{% set x.n = x.n + 1 %}{% endmacro %}", "{{ f(ns) }}{{ ns.n }}"),
    "countdown": ("{% set ns.n = messages|length %}", "{% set ns.n = ns.n - 1 %}{{ ns.n }}"),
    "alias": ("{% set other = ns %}", "{% set other.n = other.n + 1 %}{{ ns['n'] }}"),
    "nested": ("{% set outer = [ns] %}", "{% set x = outer[0] %}{% set x.n = x.n + 1 %}{{ x.n }}"),
    "rebound": ("{% set k = messages|length %}", "{{ k }}{% set k = 0 %}"),
    "not a namespace": ("{% set d = {'n': messages|length} %}", "{{ d.n }}{% set ns.n = 1 %}"),
    "type": ("{% set k = [1, true, 1.0][messages|length % 3] %}", "{{ k }}"),
    "cycler": ("{% set c = cycler(1, 2, 3) %}", "{{ c.next() }}"),
    "iterator": ("{% set g = messages|map(attribute='content') %}", "{{ g|first }}"),
    "changed": ("", "{{ loop.changed(loop.index0 // 3) }}"),
    "built up": ("", "{% set ns.n = ns.n ~ m.content %}"),
    "time": ("", "{{ strftime_now('%S') }}"),
    "listed time": ("{% set l = [strftime_now] %}", "{% for f in l %}{{ f('%S') }}{% endfor %}"),
}


@pytest.mark.parametrize("name", DEPENDENCIES)
def test_a_loop_is_resumed_only_where_nothing_that_it_read_has_changed(name):
    before, inside = DEPENDENCIES[name]
    loop = "{% for m in messages %}{{ m.content }}" + inside + "{% endfor %}"
    template = CompiledTemplate("{% set ns = namespace(n=0) %}" + before + loop + "{{ ns.n }}", str)
    memo = MemoStore().memo("", "")
    messages = [{"content": f"m{number}"} for number in range(50)]
    for length in (24, 25, 26, 34, 33, 17, 16, 50):
        variables = {"messages": messages[:length], "strftime_now": lambda _, now=length: now}
        work = memo.open("test", [1])
        resumed = template.run(variables, lambda steps, pieces: None, work)
        work.keep()
        assert resumed == template.run(variables, lambda steps, pieces: None)


def test_threads_share_one_store(qwen):
    memo = MemoStore().memo("", "")
    history = ChangingHistory(1)
    conversations = [history.change() for _ in range(6)]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda each: check(qwen, each, memo), conversations))


def test_a_callers_later_change_to_its_arguments_does_not_reach_the_store(qwen):
    memo = MemoStore().memo("", "")
    conversation = agent_history(12)
    prepared(qwen, conversation, memo)
    conversation.messages[2].tool_calls[0].arguments["path"] = "changed"
    assert "changed" not in check(qwen, agent_history(12), memo)["text"]
    assert "changed" in check(qwen, conversation, memo)["text"]


def test_tenants_and_salts_share_nothing_and_a_private_request_leaves_nothing(tmp_path):
    chat = marked(tmp_path, "smollm2")
    backend = CountingBackend(chat.tokenizer)
    store = MemoStore()

    def cost(*scope):
        backend.characters = 0
        prepared(chat, agent_history(20), store.memo(*scope))
        return backend.characters

    fresh = cost("ann", "", False)
    assert store.nbytes == 0
    assert [cost("ann", ""), cost("bo", ""), cost("ann", "salt")] == [fresh] * 3
    held = store.nbytes
    assert cost("ann", "", False) < fresh / 10
    assert store.nbytes == held


def test_a_growing_history_replaces_its_records_and_the_oldest_history_goes_first(qwen):
    store = MemoStore()
    prepared(qwen, agent_history(20), store.memo("", ""))
    one = store.nbytes
    for rounds in (21, 22, 23):
        prepared(qwen, agent_history(rounds), store.memo("", ""))
    assert store.nbytes < 1.5 * one

    store = MemoStore(max_bytes=int(2.5 * one))
    for seed in range(4):
        prepared(qwen, agent_history(20, seed), store.memo("", str(seed)))
        assert 0 < store.nbytes <= 2.5 * one
    assert {record.scope[1] for record in store._records} in ({"2", "3"}, {"1", "2", "3"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "rounds", "words"), [("smollm2", 20, 900), ("gemma4", 150, 2)]
)
def test_the_store_takes_no_more_memory_than_it_counts(tmp_path, template, rounds, words):
    chat = marked(tmp_path, template)
    prepared(chat, agent_history(9), MemoStore().memo("", ""))  # this fills the template's caches
    store = MemoStore()
    tracemalloc.start()
    try:
        for more in range(4):
            history = agent_history(rounds + more, words=words)
            render(chat.template, chat.tokenizer, history, 1 << 20, memo=store.memo("", ""))
        del history
        gc.collect()
        taken, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert store.nbytes / 4 < taken < store.nbytes

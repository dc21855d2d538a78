"""The tokenizer in a GGUF file, against the tokenizers that such files are made from."""

import io
import json

import pytest
import sentencepiece
from gguf import TokenType
from llguidance import LLMatcher
from marked import Marked
from serving import END, _trained, save_tokenizer, trl_template
from vocabularies import byte_level_keys, streamed, texts, write_vocabulary

from warmturn.chat.conversation import Conversation, Message
from warmturn.chat.grammar.masks import _vocabulary
from warmturn.chat.prompt.sampling_defaults import default_sampling
from warmturn.chat.prompt.template import Template
from warmturn.chat.tokens.formats import bpe
from warmturn.chat.tokens.formats.schemes import SCHEMES
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.errors import ModelError, RequestError
from warmturn.integrations.dynamo.model_files import front_end_folder
from warmturn.models.vocabulary import same_vocabulary

MARKERS = ["<think>", "</tool_call>", "<|im_end|>", "<s>"]


@pytest.fixture
def write(tmp_path_factory):
    """Writes the tests' usual tokenizer, with `added` tokens and other `keys`."""

    def write(added=None, **keys):
        usual = byte_level_keys(_trained())
        usual["tokens"] += list(added or {})
        usual["token_type"] += list((added or {}).values())
        usual |= {"bos_token_id": 1, "eos_token_id": END}
        return write_vocabulary(tmp_path_factory.mktemp("gguf") / "model.gguf", usual | keys)

    return write


@pytest.fixture(scope="module")
def pieces():
    """A tokenizer of the sentencepiece library, set up as Llama 2's is, and its keys."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts(600, seed=9)),
        model_writer=model,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(len(original))
    types = [TokenType.BYTE if original.is_byte(token) else TokenType.NORMAL for token in ids]
    types[:3] = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL]
    tokens = [original.id_to_piece(token) for token in ids]
    scores = [original.get_score(token) for token in ids]
    return original, {"model": "llama", "tokens": tokens, "token_type": types, "scores": scores}


def ids(tokenizer, text):
    return tokenizer.encode(text).tokens.tolist()


def test_a_byte_level_vocabulary_encodes_and_decodes_as_its_original(write):
    tokenizer = Tokenizer(write())
    for text in texts(100, more=MARKERS):
        if "'" not in text:  # the original has no rule for contractions
            assert ids(tokenizer, text) == _trained().encode(text, add_special_tokens=False).ids
        visible = text.replace("<|im_end|>", "").replace("<s>", "")
        assert streamed(tokenizer, ids(tokenizer, text)) == visible


def test_a_sentencepiece_vocabulary_encodes_and_decodes_as_its_original(pieces, tmp_path):
    original, keys = pieces
    tokenizer = Tokenizer(write_vocabulary(tmp_path / "model.gguf", keys))
    for text in texts(150):
        assert tokenizer.encode_raw(text, 999).tolist() == original.encode(text, add_bos=True)
        assert streamed(tokenizer, original.encode(text)) == text


@pytest.mark.parametrize(
    "keys, spelled",
    [
        ({}, " x</s> x"),
        ({"metaspace.prepend_scheme": "first"}, " x</s>x"),
        ({"add_space_prefix": False}, "x</s>x"),
    ],
)
def test_sentencepiece_adds_spaces_where_the_file_says(pieces, tmp_path, keys, spelled):
    tokenizer = Tokenizer(write_vocabulary(tmp_path / "model.gguf", pieces[1] | keys))
    assert b"".join(map(tokenizer.token_bytes, ids(tokenizer, "x</s>x"))).decode() == spelled


# These are the words that llama.cpp finds too. A bar stands between two.
@pytest.mark.parametrize(
    "names, words",
    [
        ("gpt-2 mellum a.x-4.0", "I|'|LL| readFile|'s|  | 12345|.|\n|/|x"),
        ("smollm starcoder refact minerva-7b", "I|'|LL| readFile|'s|   |1|2|3|4|5|.|\n|/|x"),
        ("qwen2 qwen35 deepseek-r1-qwen megrez", "I|'LL| readFile|'s|  | |1|2|3|4|5|.\n|/x"),
        (
            "llama-bpe llama3 llama-v3 lfm2 falcon3 falcon-h1 dbrx smaug-bpe glm4 chatglm-bpe",
            "I|'LL| readFile|'s|  | |123|45|.\n|/x",
        ),
        ("seed-coder", "I|'LL| readFile|'s|  | |1|2|3|4|5|.|\n|/x"),
        ("minicpm5 deepseek-v3", "I|'LL| readFile|'s|   |123|45|.\n|/x"),
        ("gpt-4o minimax-m2", "I'LL| read|File's|  | |123|45|.\n/|x"),
        ("tekken pixtral", "I|'LL| read|File|'s|  | |1|2|3|4|5|.\n/|x"),
        ("tekken-num3", "I|'LL| read|File|'s|  | |12|345|.\n/|x"),
    ],
)
def test_each_pre_tokenizer_splits_words_in_its_own_way(names, words):
    text = words.replace("|", "")
    for name in names.split():
        splitter = bpe.byte_level([], [], SCHEMES[name]).pre_tokenizer
        found = [text[start:end] for _, (start, end) in splitter.pre_tokenize_str(text)]
        assert "|".join(found) == words, name


@pytest.mark.parametrize(
    "keys, composes",
    [
        ({"pre": "qwen2"}, True),
        ({"pre": "llama-bpe"}, False),
        ({"pre": "qwen35", "normalizer.nfc": True}, True),
    ],
)
def test_text_is_normalised_as_by_the_original(write, keys, composes):
    tokenizer = Tokenizer(write(**keys))
    assert (ids(tokenizer, "e\u0301") == ids(tokenizer, "\xe9")) == composes


@pytest.mark.parametrize("pre, whole", [("llama-bpe", True), ("smollm", False)])
def test_a_word_that_no_merge_makes_is_one_token_only_in_some_families(write, pre, whole):
    tokenizer = Tokenizer(write({"zqzq": TokenType.NORMAL}, pre=pre))
    assert (len(ids(tokenizer, "zqzq")) == 1) == whole


@pytest.mark.parametrize(
    "keys, before, after",
    [
        ({}, [], []),
        ({"pre": "llama-bpe"}, [1], []),
        ({"pre": "llama-bpe", "add_bos_token": False}, [], []),
        ({"add_bos_token": True, "add_eos_token": True}, [1], [END]),
    ],
)
def test_a_raw_prompt_gets_the_tokens_that_the_file_asks_for(write, keys, before, after):
    tokenizer = Tokenizer(write(**keys))
    assert tokenizer.encode_raw("file", 9).tolist() == [*before, *ids(tokenizer, "file"), *after]


def test_padding_has_no_text_and_a_letter_that_is_named_as_padding_stays_a_letter(write):
    size = _trained().get_vocab_size()
    added = {
        f"[PAD{size}]": TokenType.UNUSED,
        "<late>": TokenType.USER_DEFINED,
        f"[PAD{size + 2}]": TokenType.USER_DEFINED,
        f"[PAD{size + 3}]": TokenType.UNUSED,
    }
    letter = _trained().token_to_id("f")
    tokenizer = Tokenizer(write(added, padding_token_id=letter, unknown_token_id=2**32 - 1))
    assert tokenizer.decode([letter, *range(size, size + 5)]) == "f<late>"
    assert ids(tokenizer, "file<late>") == [_trained().token_to_id("file"), size + 1]


@pytest.mark.parametrize(
    "pre, token, shown",
    [
        ("qwen2", "<unused7>", True),
        ("qwen2", "<|tool_call_end|>", False),
        ("kimi-k2", "<|tool_call_end|>", True),
    ],
)
def test_tokens_that_only_the_converter_made_special_are_shown(write, pre, token, shown):
    tokenizer = Tokenizer(write({token: TokenType.CONTROL}, pre=pre))
    assert tokenizer.decode(ids(tokenizer, token)) == (token if shown else "")


@pytest.mark.parametrize(
    "added, keys, expected",
    [
        ({}, {}, "<|im_end|> <|eot_id|> <end_of_turn> <|call|> <|end|>"),
        (
            {"<|return|>": TokenType.CONTROL, "</s>": TokenType.USER_DEFINED},
            {"eot_token_id": 3, "eom_token_id": 4},
            "<|im_end|> <|eot_id|> <end_of_turn> <|call|> <|return|> <|im_start|> <|start|>",
        ),
    ],
)
def test_end_tokens_are_the_named_ones_and_the_well_known(write, added, keys, expected):
    path = write(added, **keys)
    tokenizer = Tokenizer(path)
    stop_tokens = default_sampling(path, tokenizer).stop_tokens
    assert stop_tokens == set(ids(tokenizer, expected.replace(" ", "")))


def test_markers_that_the_converter_took_for_ordinary_tokens_are_still_markers(write):
    source = "{{ bos_token }}<start_of_turn>{{ messages[0].content }}<end_of_turn>"
    types = [TokenType.NORMAL] * _trained().get_vocab_size()
    path = write(token_type=types, **{"tokenizer.chat_template": source})
    chat = Marked.published(path)
    prompt = chat.ids([{"role": "user", "content": "file"}])
    tokens = ["<s>", "<start_of_turn>", "file", "<end_of_turn>"]
    assert prompt == [_trained().token_to_id(token) for token in tokens]
    assert default_sampling(path, chat.tokenizer).stop_tokens == {END, prompt[-1]}


@pytest.mark.parametrize(
    "start, add_bos, expected",
    [("", True, "<s>"), ("{{ bos_token }}", True, "<s>"), ("<s>", True, "<s>"), ("", False, "")],
)
def test_a_chat_prompt_has_the_one_bos_that_the_file_asks_for(write, start, add_bos, expected):
    source = start + "{{ messages[0].content }}<|im_end|>"
    chat = Marked.published(write(add_bos_token=add_bos, **{"tokenizer.chat_template": source}))
    prompt = chat.ids([{"role": "user", "content": "file"}])
    assert prompt == ids(chat.tokenizer, f"{expected}file<|im_end|>")


def test_the_name_of_a_built_in_format_is_not_a_template(write):
    path = write(**{"tokenizer.chat_template": "mistral-v7-tekken"})
    with pytest.raises(RequestError, match="no chat template"):
        Template(path, Tokenizer(path)).adapt(Conversation((Message("user", ("Hello",)),)))


def test_sampling_defaults_come_from_the_file(write):
    settings = {"temp": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.05, "penalty_repeat": 1.1}
    path = write(**{f"general.sampling.{name}": value for name, value in settings.items()})
    sampling = default_sampling(path, Tokenizer(path))
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    assert [getattr(sampling, name) for name in names] == list(settings.values())


def test_a_conversation_with_tools_takes_the_template_for_tools(write):
    templates = {
        "tokenizer.chat_template": "{{ bos_token }}plain",
        "tokenizer.chat_template.tool_use": "tools{{ eos_token }}",
    }
    path = write(**templates)
    template = Template(path, Tokenizer(path))
    messages = (Message("user", ("Hello",)),)
    tools = ({"type": "function", "function": {"name": "f"}},)
    assert template.render(Conversation(messages)) == "<s>plain"
    assert template.render(Conversation(messages, tools)) == "tools<|im_end|>"


@pytest.mark.parametrize(
    "keys, cause",
    [
        ({"pre": "jais"}, "'jais' is not one of"),
        ({"pre": None}, "names no pre-tokenizer"),
        ({"model": "bert"}, "is 'bert'"),
        ({"model": "llama"}, "too few tokenizer.ggml.scores"),
        ({"merges": None}, "no tokenizer.ggml.merges"),
        ({"merges": ["no such"]}, "out of vocabulary"),
        ({"tokens": None}, "lacks the tokens"),
        ({"token_type": [1]}, "lacks the tokens or their types"),
        ({"added": {"file": TokenType.NORMAL}}, "'file' twice"),
        ({"general.sampling.temp": "hot"}, "not a number"),
        ({"eot_token_id": 9999}, "eot_token_id"),
    ],
)
def test_what_cannot_be_exact_is_refused_with_the_file_and_the_cause(write, keys, cause):
    path = write(**keys)
    with pytest.raises(ModelError, match=cause) as refused:
        default_sampling(path, Tokenizer(path))
    assert str(path) in str(refused.value)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_grammar_allows_the_tokens_of_matching_text_and_no_others(write, pieces, tmp_path, kind):
    keys = pieces[1] | {"add_space_prefix": False}
    tokenizer = Tokenizer(write() if kind == "gpt2" else write_vocabulary(tmp_path / "f", keys))
    vocabulary = _vocabulary(tokenizer, 640, frozenset([END]), ()).to_llguidance()
    grammar = LLMatcher.grammar_from_json_schema({"type": "array", "items": {"type": "string"}})
    for text in texts(20):
        matcher = LLMatcher(vocabulary, grammar)
        assert matcher.validate_tokens(ids(tokenizer, "file")) == 0
        assert matcher.consume_tokens(ids(tokenizer, json.dumps([text], ensure_ascii=False)))
        assert matcher.is_accepting()


def test_a_draft_model_may_be_in_another_format_but_not_have_other_tokens(write, tmp_path):
    save_tokenizer(tmp_path, None)
    swapped = byte_level_keys(_trained())["tokens"]
    swapped[100:102] = swapped[101], swapped[100]
    assert same_vocabulary(tmp_path, write({"<more>": TokenType.CONTROL}))
    assert not same_vocabulary(tmp_path, write({"zqzq": TokenType.NORMAL}))
    assert not same_vocabulary(write(tokens=swapped), write())


def test_every_worker_gives_dynamo_the_same_folder_with_the_same_tokenizer(
    write, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    paths = [write(**{"tokenizer.chat_template": trl_template("qwen3")}) for _ in range(2)]
    (folder,) = {front_end_folder(path, Tokenizer(path)) for path in paths}
    config = json.loads((folder / "config.json").read_text())
    assert END in config["eos_token_id"]
    (folder / "config.json").unlink()  # its model type is GGUF's, which transformers may not know
    written = Tokenizer(folder)
    assert written.hf_tokenizer.chat_template == trl_template("qwen3")
    text = "".join(texts(20, more=MARKERS))
    assert ids(written, text) == ids(Tokenizer(paths[0]), text)

import random

import pytest
import transformers
from serving import VOCAB

from warmturn.chat.reply.stops import StopStrings
from warmturn.chat.reply.text import Detokenizer
from warmturn.chat.tokens.tokenizer import Tokenizer

TEXT = "a  b 日本語 😀 a\n b"


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """A SentencePiece-style tokenizer: it falls back to bytes, and drops a leading space."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), "▁", "a", "b", "▁a"]
    folder = tmp_path_factory.mktemp("pieces")
    vocab = {name: index for index, name in enumerate(names)}
    transformers.LlamaTokenizer(vocab=vocab, merges=[("▁", "a")]).save_pretrained(folder)
    return Tokenizer(folder)


def stream(tokenizer, ids, context=()):
    text = Detokenizer(tokenizer, context)
    return [*map(text.push, ids), text.flush()]


def test_any_tokens_stream_to_their_whole_decoding(chat_for):
    tokenizer, rng = chat_for("qwen3").tokenizer, random.Random(0)
    for _ in range(300):
        ids = rng.choices(range(VOCAB), k=rng.randrange(40))
        assert "".join(stream(tokenizer, ids)) == tokenizer.decode(ids)


def test_characters_and_spaces_survive(chat_for, pieces):
    for tokenizer in (chat_for("qwen3").tokenizer, pieces):
        ids = tokenizer.encode(TEXT).tokens.tolist()
        assert b"".join(map(tokenizer.token_bytes, ids)).decode().strip() == TEXT
        for index in range(len(ids)):
            assert "".join(stream(tokenizer, [*ids[:index], 1, *ids[index:]])) == TEXT


def test_a_continuation_keeps_its_first_space(pieces):
    ids = pieces.encode("b a").tokens.tolist()
    assert "".join(stream(pieces, ids[-1:], ids[:-1])) == " a"


def test_text_ends_before_the_first_stop_string_however_it_is_cut():
    rng = random.Random(0)
    for _ in range(500):
        stops = ["".join(rng.choices("abc", k=3)) for _ in range(2)]
        chunks = ["".join(rng.choices("abc", k=rng.randrange(4))) for _ in range(8)]
        text = "".join(chunks)
        watcher = StopStrings(stops)
        starts = [text.index(stop) for stop in stops if stop in text]
        sent = "".join(map(watcher.push, chunks)) + watcher.flush()
        first = min(starts, default=None)
        assert (sent, watcher.found) == (text[:first], text[first:][:3] if starts else None)

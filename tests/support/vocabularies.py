"""GGUF files that hold only a tokenizer, and texts on which tokenizers tend to differ."""

import json
import random

import gguf
from gguf import TokenType

from warmturn.chat.reply.text import Detokenizer

_PIECES = [
    *("file", "Test", "readFile", "HTTPServer", "x", "I", "it's", "WE'LL", "don't", "_id", "a.b"),
    *("1", "42", "12345", "3.14", "1000000", "\N{VULGAR FRACTION ONE HALF}"),
    *(
        " ",
        " ",
        " ",
        "  ",
        "    ",
        " " * 19,
        "\t",
        "\n",
        "\n\n",
        "\r\n",
        " \n",
        "\N{NO-BREAK SPACE}",
    ),
    *(".", ",", "...", "();", "/", "//", ">\n/", "$", "#if", '"', "'", "\\", "\N{EM DASH}"),
    *("caf\xe9", "\u043c\u0438\u0440", "\u4e16\u754c", "\u3053\u3093", "\ud55c\uae00", "\u3002"),
    *("\u0928\u092e\u0938\u094d\u0924\u0947", "\U0001f999", "\U0001f636\u200d\U0001f32b\ufe0f"),
]


def texts(count, seed=0, more=()):
    rng = random.Random(seed)
    return ["".join(rng.choices([*_PIECES, *more], k=rng.randint(1, 14))) for _ in range(count)]


def streamed(tokenizer, ids):
    detokenizer = Detokenizer(tokenizer)
    return "".join([*map(detokenizer.push, ids), detokenizer.flush()])


def byte_level_keys(backend, pre="qwen2"):
    """The keys for a tokenizer of the tokenizers library."""
    tokens = [backend.id_to_token(token) for token in range(backend.get_vocab_size())]
    types = [TokenType.NORMAL] * len(tokens)
    for token, added in backend.get_added_tokens_decoder().items():
        types[token] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    merges = [" ".join(pair) for pair in json.loads(backend.to_str())["model"]["merges"]]
    return {"model": "gpt2", "pre": pre, "tokens": tokens, "token_type": types, "merges": merges}


def write_vocabulary(path, keys):
    """A key is under `tokenizer.ggml`, unless it names its section. None leaves it out."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in keys.items():
        if not key.startswith(("tokenizer.", "general.")):
            key = f"tokenizer.ggml.{key}"
        if key.endswith("_token_id") and value is not None:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path

"""Reads a model's list of tokens, from a GGUF file, a tiktoken.model or a tokenizer.json."""

import base64
from pathlib import Path
from typing import NamedTuple

from gguf import Keys, TokenType
from transformers.convert_slow_tokenizer import bytes_to_unicode

from warmturn.models.advice import damaged
from warmturn.models.config import read_json
from warmturn.models.gguf.file import GgufModel, open_gguf

TIKTOKEN_FILE = "tiktoken.model"
ORDINARY_TYPES = frozenset({TokenType.NORMAL, TokenType.BYTE})  # the others are added tokens


def read_gguf_tokens(model: GgufModel) -> tuple[list[str], list[int]]:
    """Return the tokens and their types, without the padding up to the embeddings' size."""
    tokens = model.metadata.get(Keys.Tokenizer.LIST)
    types = model.metadata.get(Keys.Tokenizer.TOKEN_TYPE)
    if not isinstance(tokens, list) or not isinstance(types, list) or len(types) != len(tokens):
        raise damaged(f"{model.path} has no tokenizer: it lacks the tokens or their types")
    # Old files give their padding other types than UNUSED.
    while tokens and (types[-1] == TokenType.UNUSED or tokens[-1] == f"[PAD{len(tokens) - 1}]"):
        tokens.pop()
        types.pop()
    return tokens, types


def read_tiktoken(path: Path) -> list[str]:
    """Return the tokens in the order of their ranks, with a letter for each byte as in GPT-2."""
    letters = bytes_to_unicode()
    tokens: list[str] = []
    try:
        for line in path.read_bytes().splitlines():
            if not line.strip():
                continue
            encoded, rank = line.split()
            if int(rank) != len(tokens):
                raise ValueError(f"rank {len(tokens)} is missing")
            spelling = base64.b64decode(encoded, validate=True)
            tokens.append(spelling.decode("latin-1").translate(letters))
    except (OSError, ValueError) as error:
        raise damaged(f"cannot read {path} as tiktoken's ranks: {error}") from error
    if not set(tokens).issuperset(letters.values()):
        raise damaged(f"{path} is damaged: it lacks the token of a single byte")
    return tokens


def same_vocabulary(first: Path, second: Path) -> bool:
    """Return whether two models, each a folder or a GGUF file, give text the same token ids.

    Added tokens do not count, since a small model often lacks some of its family's.
    """
    one = _read_vocabulary(first)
    other = _read_vocabulary(second)
    return one.agrees_with(other) and other.agrees_with(one)


class _Vocabulary(NamedTuple):
    ids: dict[str, int]
    added: set[str]

    def agrees_with(self, other: "_Vocabulary") -> bool:
        # The formats differ in which tokens they call added, so any of the other's may match.
        return all(
            token in self.added or other.ids.get(token) == token_id
            for token, token_id in self.ids.items()
        )


def _read_vocabulary(path: Path) -> _Vocabulary:
    added: set[str] = set()
    if path.is_file():
        tokens, types = read_gguf_tokens(open_gguf(path))
        pairs = zip(tokens, types, strict=True)
        added = {token for token, kind in pairs if kind not in ORDINARY_TYPES}
    elif (path / "tokenizer.json").exists():
        return _read_tokenizer_json(path / "tokenizer.json")
    elif (path / TIKTOKEN_FILE).exists():
        tokens = read_tiktoken(path / TIKTOKEN_FILE)
    else:
        tokens = []
    return _Vocabulary({token: token_id for token_id, token in enumerate(tokens)}, added)


def _read_tokenizer_json(path: Path) -> _Vocabulary:
    content = read_json(path)
    ids = content.get("model", {}).get("vocab") or {}
    if isinstance(ids, list):  # a unigram model lists each token with its score
        ids = {token: token_id for token_id, (token, _) in enumerate(ids)}
    added = {token["content"]: token["id"] for token in content.get("added_tokens") or ()}
    return _Vocabulary(ids | added, set(added))

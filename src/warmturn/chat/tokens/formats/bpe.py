"""Assembles a BPE tokenizer from its tokens and merges."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers import TokenizersBackend

from warmturn.chat.tokens.formats.schemes import Scheme

SPACE = "▁"  # how SentencePiece spells one

Merges = list[tuple[str, str]]


def byte_level(tokens: Sequence[str], merges: Merges, scheme: Scheme) -> Tokenizer:
    """Return a tokenizer whose tokens spell each byte as a letter, as GPT-2's do."""
    backend = Tokenizer(BPE(_ids(tokens), merges, ignore_merges=scheme.ignore_merges))
    if scheme.nfc:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in scheme.patterns]
    to_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_letters])
    backend.decoder = decoders.ByteLevel()
    return backend


def sentencepiece(
    tokens: Sequence[str], merges: Merges, unknown: str | None, prefix_space: str
) -> Tokenizer:
    """Return a tokenizer that merges characters, and falls back on tokens such as <0x0A>.

    `prefix_space` says when a space is put before text: "never", "first" for the start of the
    whole text, or "always" for after every added token too.
    """
    model = BPE(_ids(tokens), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    backend = Tokenizer(model)
    escape = normalizers.Replace(" ", SPACE)
    if prefix_space == "always":
        # Unlike Metaspace, this also adds a space to a text that already begins with one.
        backend.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), escape])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prefix_space, split=False)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if prefix_space != "never":
        steps.append(decoders.Strip(" ", left=1))
    backend.decoder = decoders.Sequence(steps)
    return backend


def merges_for(ranked: Iterable[str], parts: Container[str]) -> Merges:
    """Return the merges for a format that ranks whole tokens, as SentencePiece and tiktoken do.

    Such a format joins any two `parts` that make a token, so every split of a token is a merge.
    Among equals it joins the leftmost pair, which is usually the one with the longer first part.
    """
    return [
        (left, right)
        for token in ranked
        for cut in range(len(token) - 1, 0, -1)
        if (left := token[:cut]) in parts and (right := token[cut:]) in parts
    ]


class BuiltTokenizer(TokenizersBackend):
    """Wraps a finished tokenizer. Its base class would copy it first, which takes a second."""

    def __init__(self, backend: Tokenizer, **settings: Any) -> None:
        self._tokenizer = backend
        super().__init__(**settings)  # type: ignore[no-untyped-call]


def _ids(tokens: Sequence[str]) -> dict[str, int]:
    ids = {token: index for index, token in enumerate(tokens)}
    if len(ids) < len(tokens):
        twice = next(token for index, token in enumerate(tokens) if ids[token] != index)
        raise ValueError(f"it has the token {twice!r} twice")
    return ids

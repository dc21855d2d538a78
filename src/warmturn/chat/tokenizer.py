"""A checkpoint's tokenizer, safe to share between threads."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from warmturn.errors import ContextOverflowError, ModelError, RequestError
from warmturn.spec import Tokens

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_SLICE = 1 << 17  # characters


class Encoded(NamedTuple):
    text: str
    tokens: Tokens
    ends: NDArray[np.int64]  # the character at which each token ends

    def count(self, characters: int) -> int:
        """How many tokens lie wholly within the first `characters`."""
        return int(self.ends.searchsorted(characters, side="right"))

    def start(self, index: int) -> int:
        return int(self.ends[index - 1]) if index > 0 else 0


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        try:
            self.stock: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend = self.stock.backend_tokenizer
        except Exception as error:  # tokenizers raises bare Exceptions
            raise ModelError(f"cannot load the tokenizer in {folder}: {error}") from error
        # Given no files, transformers builds a tokenizer that has only special tokens.
        if self._backend.get_vocab_size() <= len(self.stock.added_tokens_decoder) + 1:
            raise ModelError(f"{folder} has no tokenizer: tokenizer.json is missing")
        self._backend.no_truncation()
        self._backend.no_padding()
        self._added = {i: token.content for i, token in self.stock.added_tokens_decoder.items()}
        # Byte-level vocabularies spell the space as this letter.
        self._byte_level = self._backend.decoder and self._backend.decoder.decode(["aĠb"]) == "a b"
        self._bytes = {letter: byte for byte, letter in bytes_to_unicode().items()}

    def encode(self, text: str, limit: int | None = None) -> Encoded:
        """Encode rendered text, which holds its own special tokens and must fit in `limit`."""
        encoding = self._encode(text, limit, special=False)
        ends = np.fromiter((end for _, end in encoding.offsets), np.int64)
        return Encoded(text, np.array(encoding.ids, np.int32), np.maximum.accumulate(ends))

    def encode_raw(self, text: str, limit: int) -> Tokens:
        """Encode a raw prompt, with a BOS where the model wants one and the text has none."""
        ids = self._encode(text, limit, special=True).ids
        bos = self.stock.bos_token
        if bos and ids[:2] == [self.stock.bos_token_id] * 2 and not text.startswith(bos * 2):
            del ids[0]
        return np.array(ids, np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without special tokens."""
        return str(self._backend.decode(ids, skip_special_tokens=True))

    def token_bytes(self, token: int) -> bytes:
        """One token's bytes, which may be part of a character."""
        if token in self._added:
            return str(self._added[token]).encode()
        piece: str = self._backend.id_to_token(token) or ""  # embeddings are often padded
        if self._byte_level and all(letter in self._bytes for letter in piece):
            return bytes(self._bytes[letter] for letter in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    def _encode(self, text: str, limit: int | None, special: bool) -> Any:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("the prompt is not valid Unicode: it has a lone surrogate") from None
        if limit is not None and len(text) > max(8 * limit, _SLICE):
            self._refuse_if_huge(text, limit)
        # Unlike `encode`, `encode_batch` releases the interpreter lock.
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=special)
        if limit is not None and len(encoding) > limit:
            raise ContextOverflowError(len(encoding), limit)
        return encoding

    def _refuse_if_huge(self, text: str, limit: int) -> None:
        """Count in slices and stop early: encoding megabytes at once takes gigabytes."""
        count = 0
        for start in range(0, len(text), _SLICE):
            piece = text[start : start + _SLICE]
            count += len(self._backend.encode_batch([piece], add_special_tokens=False)[0])
            if count > 2 * limit:
                raise ContextOverflowError(count * len(text) // (start + len(piece)), limit)

"""A checkpoint's tokenizer, safe to share between threads."""

import random
import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from warmturn.chat.intake import check_unicode
from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.chat.tokens.markers import NO_MARKERS, Markers, PromptText
from warmturn.chat.tokens.plain import PlainEncoder
from warmturn.chat.tokens.slices import SLICE, Run, in_slices
from warmturn.core.spec import Tokens
from warmturn.errors import ContextOverflowError, ModelError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# A prompt that does not fit is counted this many tokens past the limit. The rest is an estimate.
_COUNTED_PAST = 1 << 15
# Text is sampled before it is encoded if it has this many characters for each token of the limit,
# or if it is so long that the samples cost little beside it.
_SUSPECT_CHARACTERS = 8
_LONG = 1 << 19
_SAMPLES = 64
_SAMPLE = 384  # characters
_SAMPLE_MARGIN = 64  # more on either side, whose tokens do not count


class Encoded(NamedTuple):
    text: PromptText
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
        self._plain = cache(partial(PlainEncoder, self._backend, unknown=self.stock.unk_token_id))
        # What the model wants before and after a raw prompt.
        framed = self._backend.encode("a")
        own = [i for i, added in enumerate(framed.special_tokens_mask) if not added]
        self._before: list[int] = framed.ids[: min(own, default=len(framed))]
        self._after: list[int] = framed.ids[max(own, default=len(framed)) + 1 :]

    def encode(self, text: str, limit: int | None = None, pacer: Pacer = UNPACED) -> Encoded:
        """Encode text that holds its own special tokens, and must fit in `limit`.

        In a PromptText, only the stamped markers are tokens. In any other text, all are.
        """
        if not isinstance(text, PromptText):
            text = PromptText(text, NO_MARKERS)
        if limit is None:
            return Encoded(text, *self._encode(text, None, pacer))
        run = self._encode(text, limit, pacer, past=min(limit, _COUNTED_PAST))
        if len(run.tokens) > limit:
            raise ContextOverflowError(len(run.tokens), limit)
        return Encoded(text, *run)

    def count(self, text: PromptText, limit: int, pacer: Pacer = UNPACED) -> int:
        """Past twice `limit`, this may raise ContextOverflowError with an estimate."""
        return len(self._encode(text, limit, pacer, past=limit).tokens)

    def encode_raw(self, text: str, limit: int, pacer: Pacer = UNPACED) -> Tokens:
        """Encode a raw prompt, with a BOS where the model wants one and the text has none."""
        whole = PromptText(text, NO_MARKERS)
        body = self._encode(whole, limit, pacer, past=min(limit, _COUNTED_PAST)).tokens
        tokens = np.concatenate([self._before, body, self._after]).astype(np.int32)
        bos = self.stock.bos_token
        doubled = tokens[:2].tolist() == [self.stock.bos_token_id] * 2
        if bos and doubled and not text.startswith(bos * 2):
            tokens = tokens[1:]
        if len(tokens) > limit:
            raise ContextOverflowError(len(tokens), limit)
        return tokens

    def refuse_if_huge(self, text: str, limit: int, past: int) -> None:
        """Refuse text that is `past` tokens past `limit`, if a few samples of it show that."""
        if len(text) <= max(min(_SUSPECT_CHARACTERS * limit, _LONG), SLICE):
            return
        width = _SAMPLE + 2 * _SAMPLE_MARGIN
        # At random places, since even steps may fall in with a pattern of the text's own.
        starts = random.Random(len(text)).choices(range(len(text) - width), k=_SAMPLES)
        samples = "".join(text[start : start + width] for start in starts)
        (encoding,) = self._backend.encode_batch([samples], add_special_tokens=False)
        ends = np.sort([end for _, end in encoding.offsets])
        firsts = np.arange(_SAMPLES) * width + _SAMPLE_MARGIN
        counts = sorted((ends.searchsorted(firsts + _SAMPLE) - ends.searchsorted(firsts)).tolist())
        scale = len(text) / (_SAMPLES * _SAMPLE)
        # Unlucky samples must not refuse a text that fits. So the densest quarter of them counts
        # for nothing, and the rest must still pass the limit by a quarter.
        if sum(counts[: _SAMPLES * 3 // 4]) * scale > limit + max(past, limit // 4):
            raise ContextOverflowError(round(sum(counts) * scale), limit)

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

    def _encode(self, text: PromptText, limit: int | None, pacer: Pacer, past: int = 0) -> Run:
        """Gives up with an estimate once it is `past` tokens past `limit`."""
        check_unicode(text)
        if limit is not None:
            self.refuse_if_huge(text, limit, past)
        runs = []
        count = 0
        for run in in_slices(text.stamped, partial(self._encode_slice, text.markers, pacer)):
            runs.append(run)
            count += len(run.tokens)
            if limit is not None and count > limit + past and run.ends[-1] + SLICE < len(text):
                raise ContextOverflowError(count * len(text) // int(run.ends[-1]), limit)
        tokens = np.concatenate([run.tokens for run in runs])
        return Run(tokens, np.concatenate([run.ends for run in runs]))

    def _encode_slice(self, markers: Markers, pacer: Pacer, stamped: str) -> Run:
        """The tokenizer's own result, unless that has a marker which is not stamped."""
        text = markers.unstamp(stamped)
        pacer.pause()
        with pacer.unlocked():  # unlike `encode`, `encode_batch` releases the interpreter lock
            (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
        ids, offsets = encoding.ids, encoding.offsets
        real = []
        forged = False
        for index, token in enumerate(ids):
            if token in markers.spellings:
                # A marker's token may take in the white space beside it.
                start, end = offsets[index]
                position = text.find(markers.spellings[token], start, end)
                if position >= 0 and stamped[position] != text[position]:
                    real.append((position, token))
                else:
                    forged = True
        if forged:
            pacer.pause()
            return self._plain(markers).encode(text, real)
        return Run(np.array(ids, np.int32), np.fromiter((end for _, end in offsets), np.int64))

"""A checkpoint's tokenizer, safe to share between threads."""

import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers.convert_slow_tokenizer import bytes_to_unicode

from warmturn.chat.intake import check_unicode
from warmturn.chat.memo import NO_MEMO, Memo
from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.chat.tokens.estimate import estimate_tokens
from warmturn.chat.tokens.formats.loading import load_tokenizer
from warmturn.chat.tokens.markers import NO_MARKERS, Markers, PromptImages, PromptText
from warmturn.chat.tokens.plain import PlainEncoder
from warmturn.chat.tokens.reuse import EncodedSlice, SliceMemo
from warmturn.chat.tokens.slices import SLICE, TokenRun, encode_in_slices, join_runs
from warmturn.core.spec import Tokens
from warmturn.errors import ContextOverflowError, RequestError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# The error for a prompt that is too long says how long it is. The count is exact for up to this
# many tokens past the limit, and an estimate after that.
_MAX_OVERSHOOT = 1 << 15
# A text is sampled before it is encoded if it has this many characters for each token of the limit,
# or if it is so long that the samples cost little in comparison.
_SUSPECT_CHARACTERS_PER_TOKEN = 8
_ALWAYS_SAMPLED_CHARACTERS = 1 << 19


class Encoded(NamedTuple):
    """A text and its tokens."""

    text: PromptText
    tokens: Tokens
    ends: NDArray[np.int64]  # the character position at which each token ends

    def count(self, characters: int) -> int:
        """Return how many tokens lie wholly within the first `characters` of the text."""
        return int(self.ends.searchsorted(characters, side="right"))

    def counts(self, characters: NDArray[np.int64]) -> NDArray[np.intp]:
        """As `count`, for many positions at once."""
        return self.ends.searchsorted(characters, side="right")

    def start(self, index: int) -> int:
        """Return the character position at which the token at `index` starts."""
        return int(self.ends[index - 1]) if index > 0 else 0


class Tokenizer:
    """Owns transformers' tokenizer, `hf_tokenizer`, and the `PlainEncoder`s made from it."""

    def __init__(self, path: Path) -> None:
        """`path` is a model's folder or GGUF file."""
        self.hf_tokenizer = load_tokenizer(path)
        self._backend = self.hf_tokenizer.backend_tokenizer
        added = self.hf_tokenizer.added_tokens_decoder
        self._backend.no_truncation()
        self._backend.no_padding()
        self._added_texts = {token_id: token.content for token_id, token in added.items()}
        self.special_tokens = {token_id for token_id, token in added.items() if token.special}
        # A byte-level vocabulary has a letter for each byte, and "Ġ" is the one for the space.
        self._byte_level = self._backend.decoder and self._backend.decoder.decode(["aĠb"]) == "a b"
        self._byte_of_letter = {letter: byte for byte, letter in bytes_to_unicode().items()}
        self._plain_encoder = cache(
            partial(PlainEncoder, self._backend, unknown_token=self.hf_tokenizer.unk_token_id)
        )
        self._raw_prefix, self._raw_suffix = _special_tokens_around_text(self._backend)

    def encode(
        self, text: str, limit: int | None = None, pacer: Pacer = UNPACED, memo: Memo = NO_MEMO
    ) -> Encoded:
        """Encode text without adding special tokens. Raise ContextOverflowError past `limit`.

        In a `PromptText`, only the stamped markers become tokens. In any other text, all do.
        """
        if not isinstance(text, PromptText):
            text = PromptText(text, NO_MARKERS)
        if limit is None:
            return Encoded(text, *self._encode(text, None, pacer, memo))
        run = self._encode(text, limit, pacer, memo, overshoot=min(limit, _MAX_OVERSHOOT))
        if len(run.tokens) > limit:
            raise ContextOverflowError(len(run.tokens), limit)
        return Encoded(text, *run)

    def count(
        self, text: PromptText, limit: int, pacer: Pacer = UNPACED, memo: Memo = NO_MEMO
    ) -> int:
        """Return how many tokens `text` has.

        If that is more than twice `limit`, this may raise ContextOverflowError with an estimate.
        """
        return len(self._encode(text, limit, pacer, memo, overshoot=limit).tokens)

    def encode_raw(
        self, text: str, limit: int, pacer: Pacer = UNPACED, memo: Memo = NO_MEMO
    ) -> Tokens:
        """Encode a raw prompt, and add a BOS if the model wants one and the text has none."""
        prompt = PromptText(text, NO_MARKERS)
        body = self._encode(prompt, limit, pacer, memo, overshoot=min(limit, _MAX_OVERSHOOT)).tokens
        tokens = np.concatenate([self._raw_prefix, body, self._raw_suffix]).astype(np.int32)
        bos = self.hf_tokenizer.bos_token
        has_two_bos = tokens[:2].tolist() == [self.hf_tokenizer.bos_token_id] * 2
        if bos and has_two_bos and not text.startswith(bos * 2):
            tokens = tokens[1:]
        if len(tokens) > limit:
            raise ContextOverflowError(len(tokens), limit)
        return tokens

    def add_special_tokens(self, ids: Sequence[int]) -> list[int]:
        """Return `ids` between the tokens that the model wants around a raw prompt."""
        return [*self._raw_prefix, *ids, *self._raw_suffix]

    def refuse_if_huge(self, text: str, limit: int, overshoot: int) -> None:
        """Raise ContextOverflowError if samples show `text` to pass `limit` by over `overshoot`."""
        suspect_length = min(_SUSPECT_CHARACTERS_PER_TOKEN * limit, _ALWAYS_SAMPLED_CHARACTERS)
        if len(text) <= max(suspect_length, SLICE):
            return
        estimate = estimate_tokens(self._backend, text)
        # Unlucky samples must not refuse a text that fits. So it is the low estimate that counts,
        # and it must pass the limit by at least a quarter.
        if estimate.low > limit + max(overshoot, limit // 4):
            raise ContextOverflowError(round(estimate.likely), limit)

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of `ids`, without special tokens."""
        return str(self._backend.decode(ids, skip_special_tokens=True))

    def spell(self, ids: Sequence[int]) -> str:
        """Return the text of `ids`, with special tokens. Unlike `decode`, it releases the GIL."""
        return str(self._backend.decode_batch([ids], skip_special_tokens=False)[0])

    def token_names(self, ids: Sequence[int]) -> list[str]:
        """Return the tokens as the vocabulary writes them, such as "Ġfile"."""
        return [self._backend.id_to_token(token) for token in ids]

    def token_bytes(self, token: int) -> bytes:
        """Return one token's bytes, which may be only part of a character."""
        if token in self._added_texts:
            return str(self._added_texts[token]).encode()
        # A model's embeddings are often padded, so it can sample ids that have no token.
        piece: str = self._backend.id_to_token(token) or ""
        if self._byte_level and all(letter in self._byte_of_letter for letter in piece):
            return bytes(self._byte_of_letter[letter] for letter in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    def _encode(
        self, text: PromptText, limit: int | None, pacer: Pacer, memo: Memo, overshoot: int = 0
    ) -> TokenRun:
        """Encode `text`, or give up once it has passed `limit` by more than `overshoot` tokens.

        Giving up raises ContextOverflowError with an estimate of the whole count.
        """
        check_unicode(text)
        slices = SliceMemo(text, memo, partial(self._encode_slice, text.markers, pacer))
        # The samples would cost more than encoding a short addition.
        if limit is not None and len(text) - slices.known > SLICE:
            self.refuse_if_huge(text, limit, overshoot)
        runs = []
        count = 0
        for run in encode_in_slices(text.stamped, slices.encode):
            runs.append(run)
            count += len(run.tokens)
            # With a slice or less to go, it is worth finishing for the exact count.
            if limit is not None and count > limit + overshoot and run.ends[-1] + SLICE < len(text):
                raise ContextOverflowError(count * len(text) // int(run.ends[-1]), limit)
        slices.keep()
        whole = join_runs(runs)
        return _with_image_runs(whole, text.images) if text.images else whole

    def _encode_slice(
        self, markers: Markers, pacer: Pacer, stamped: str, as_plain: bool
    ) -> EncodedSlice:
        """Encode one slice as usual, and again with a `PlainEncoder` if a marker was forged."""
        text = markers.unstamp(stamped)
        pacer.pause()
        with pacer.unlocked():  # unlike `encode`, `encode_batch` releases the GIL
            (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
        ids = encoding.ids
        offsets = encoding.offsets
        stamped_markers = []
        first_forgery = None
        for index, token in enumerate(ids):
            if token in markers.spellings:
                # A marker's token may also cover the white space beside it.
                start, end = offsets[index]
                position = text.find(markers.spellings[token], start, end)
                if position >= 0 and stamped[position] != text[position]:
                    stamped_markers.append((position, token))
                elif first_forgery is None:
                    first_forgery = end
        if as_plain or first_forgery is not None:
            pacer.pause()
            tokens, ends = self._plain_encoder(markers).encode(text, stamped_markers)
        else:
            tokens = np.array(ids, np.int32)
            ends = np.fromiter((end for _, end in offsets), np.int64)
        return EncodedSlice(TokenRun(tokens, np.maximum.accumulate(ends)), first_forgery)


def _with_image_runs(run: TokenRun, images: PromptImages) -> TokenRun:
    """Repeat each image token as often as its one spelling in the text stands for."""
    places = np.flatnonzero(run.tokens == images.token)
    if len(places) != len(images.runs):
        raise RequestError("the model's chat template writes an image's token where there is none")
    counts = np.ones(len(run.tokens), np.int64)
    counts[places] = images.runs
    return TokenRun(run.tokens.repeat(counts), run.ends.repeat(counts))


def _special_tokens_around_text(backend: Any) -> tuple[list[int], list[int]]:
    """Return the tokens that the model wants before a raw prompt, and those it wants after."""
    encoding = backend.encode("a")
    text_indexes = [i for i, special in enumerate(encoding.special_tokens_mask) if not special]
    if not text_indexes:
        return encoding.ids, []
    return encoding.ids[: text_indexes[0]], encoding.ids[text_indexes[-1] + 1 :]

"""Encodes text in which only some of the markers are tokens."""

import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer

from warmturn.chat.tokens.markers import Markers
from warmturn.chat.tokens.slices import Run


class PlainEncoder:
    """A twin of the tokenizer, which knows each marker only under a secret alias.

    So a marker's own spelling is ordinary text to it. All else is the same, down to the space that
    a SentencePiece tokenizer puts after a marker, or the spaces that a marker swallows.
    """

    def __init__(self, backend: Any, markers: Markers, unknown: int | None) -> None:
        """`unknown` is the token for characters that the vocabulary lacks."""
        self._markers = markers
        self._unknown = unknown
        self._model = backend.model
        self._twin = Tokenizer(backend.model)
        self._twin.normalizer = backend.normalizer
        self._twin.pre_tokenizer = backend.pre_tokenizer
        self._twin.post_processor = backend.post_processor
        # A vocabulary may also hold a marker as an ordinary piece, which plain text then reaches.
        pieces = backend.get_vocab_size(with_added_tokens=False)
        self._pieces = [token for token in markers.spellings if token < pieces]
        secret = secrets.token_hex(16)
        self._aliases = {
            token: f"{spelling[0]}{secret}x{token}{spelling[-1]}"
            for token, spelling in markers.spellings.items()
        }
        added = {
            token: AddedToken(
                self._aliases.get(token, stock.content),
                single_word=stock.single_word,
                lstrip=stock.lstrip,
                rstrip=stock.rstrip,
                normalized=stock.normalized,
            )
            for token, stock in backend.get_added_tokens_decoder().items()
        }
        self._twin.add_tokens(list(added.values()))
        # The twin numbers its added tokens in its own way.
        twin_ids: list[Any] = [self._twin.token_to_id(each.content) for each in added.values()]
        size = max(backend.get_vocab_size(), *added, *twin_ids) + 1
        self._stock_ids = np.arange(size, dtype=np.int32)
        self._stock_ids[twin_ids] = list(added)

    def encode(self, text: str, real: Sequence[tuple[int, int]]) -> Run:
        """`real` has the position and the token of each marker that is one, in order."""
        twin_ids, ends = self._encode_with_aliases(text, real)
        run = Run(self._stock_ids[twin_ids], ends)
        # A marker that is matched after normalising may be none once the text before it is plain.
        # Its alias must then not be shown to the model.
        found = run.tokens[ends.searchsorted([position for position, _ in real], side="right")]
        matched = [marker for marker, token in zip(real, found, strict=True) if marker[1] == token]
        if len(matched) < len(real):
            return self.encode(text, matched)
        reached = np.flatnonzero(np.isin(twin_ids, self._pieces))
        return self._respell(text, run, reached) if len(reached) else run

    def _encode_with_aliases(self, text: str, real: Sequence[tuple[int, int]]) -> Run:
        """The twin's own ids, and where they end in `text`."""
        pieces = []
        # Where each real marker ends, in `text` and in the text with aliases.
        ours, theirs = [0], [0]
        for position, token in real:
            pieces.append(text[ours[-1] : position] + self._aliases[token])
            ours.append(position + len(self._markers.spellings[token]))
            theirs.append(theirs[-1] + len(pieces[-1]))
        pieces.append(text[ours[-1] :])
        (encoding,) = self._twin.encode_batch(["".join(pieces)], add_special_tokens=False)
        ends = np.maximum.accumulate(np.fromiter((end for _, end in encoding.offsets), np.int64))
        marker_before = np.searchsorted(theirs, ends, side="right") - 1
        shifts = np.subtract(ours, theirs)[marker_before]
        return Run(np.array(encoding.ids, np.int32), np.minimum(ends + shifts, len(text)))

    def _respell(self, text: str, run: Run, indexes: NDArray[np.int64]) -> Run:
        """Replace the markers at `indexes` by the tokens of their single characters."""
        groups = [[token] for token in run.tokens.tolist()]
        for index in indexes:
            (token,) = groups[index]
            spelling = self._markers.spellings[token]
            if token != self._unknown or text.endswith(spelling, 0, run.ends[index]):
                groups[index] = [piece.id for c in spelling for piece in self._model.tokenize(c)]
        tokens = np.array([token for group in groups for token in group], np.int32)
        return Run(tokens, np.repeat(run.ends, [len(group) for group in groups]))

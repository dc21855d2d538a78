"""Encodes text in which some markers are tokens, and the others are plain text."""

import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer

from warmturn.chat.tokens.markers import Markers
from warmturn.chat.tokens.slices import TokenRun

# The character position and the token id of each stamped marker in a text, in order.
StampedMarkers = Sequence[tuple[int, int]]


class PlainEncoder:
    """Owns a copy of the tokenizer in which each marker is renamed to a secret alias.

    To the copy, a marker's usual spelling is ordinary text, and only the alias gives its token.
    In all else the copy behaves as the original does, including the space that a SentencePiece
    tokenizer puts after a marker, and the spaces that a marker swallows.
    """

    def __init__(self, backend: Any, markers: Markers, unknown_token: int | None) -> None:
        """`unknown_token` is the token for characters that the vocabulary lacks."""
        self._markers = markers
        self._unknown_token = unknown_token
        self._model = backend.model
        self._copy = Tokenizer(backend.model)
        self._copy.normalizer = backend.normalizer
        self._copy.pre_tokenizer = backend.pre_tokenizer
        self._copy.post_processor = backend.post_processor
        # The base vocabulary may hold a marker too. Plain text can then still be encoded as it.
        base_size = backend.get_vocab_size(with_added_tokens=False)
        self._base_vocabulary_markers = [token for token in markers.spellings if token < base_size]
        secret = secrets.token_hex(16)
        self._aliases = {
            token: f"{spelling[0]}{secret}x{token}{spelling[-1]}"
            for token, spelling in markers.spellings.items()
        }
        added = {
            token: AddedToken(
                self._aliases.get(token, original.content),
                single_word=original.single_word,
                lstrip=original.lstrip,
                rstrip=original.rstrip,
                normalized=original.normalized,
            )
            for token, original in backend.get_added_tokens_decoder().items()
        }
        self._copy.add_tokens(list(added.values()))
        # The copy gives its added tokens other ids, so a table maps them back.
        copy_ids: list[Any] = [self._copy.token_to_id(token.content) for token in added.values()]
        size = max(backend.get_vocab_size(), *added, *copy_ids) + 1
        self._original_ids = np.arange(size, dtype=np.int32)
        self._original_ids[copy_ids] = list(added)

    def encode(self, text: str, stamped: StampedMarkers) -> TokenRun:
        """Encode `text` with the markers in `stamped` as tokens, and any others as plain text."""
        copy_ids, ends = self._encode_with_aliases(text, stamped)
        run = TokenRun(self._original_ids[copy_ids], ends)
        # A marker that is matched after normalising may no longer match once the text before it is
        # plain. The model must not see its alias spelled out, so encode again without that marker.
        positions = [position for position, _ in stamped]
        encoded_as = run.tokens[ends.searchsorted(positions, side="right")]
        matched = [
            (position, token)
            for (position, token), actual in zip(stamped, encoded_as, strict=True)
            if token == actual
        ]
        if len(matched) < len(stamped):
            return self.encode(text, matched)
        forged = np.flatnonzero(np.isin(copy_ids, self._base_vocabulary_markers))
        return self._spell_out(text, run, forged) if len(forged) else run

    def _encode_with_aliases(self, text: str, stamped: StampedMarkers) -> TokenRun:
        """Return the copy's token ids for `text`, and where each token ends in `text`."""
        pieces = []
        # Where each stamped marker ends, in `text` and in the text with aliases.
        marker_ends = [0]
        alias_ends = [0]
        for position, token in stamped:
            pieces.append(text[marker_ends[-1] : position] + self._aliases[token])
            marker_ends.append(position + len(self._markers.spellings[token]))
            alias_ends.append(alias_ends[-1] + len(pieces[-1]))
        pieces.append(text[marker_ends[-1] :])
        (encoding,) = self._copy.encode_batch(["".join(pieces)], add_special_tokens=False)
        ends = np.maximum.accumulate(np.fromiter((end for _, end in encoding.offsets), np.int64))
        previous_marker = np.searchsorted(alias_ends, ends, side="right") - 1
        shifts = np.subtract(marker_ends, alias_ends)[previous_marker]
        return TokenRun(np.array(encoding.ids, np.int32), np.minimum(ends + shifts, len(text)))

    def _spell_out(self, text: str, run: TokenRun, indexes: NDArray[np.int64]) -> TokenRun:
        """Replace the marker tokens at `indexes` by the tokens of their single characters."""
        groups = [[token] for token in run.tokens.tolist()]
        for index in indexes:
            (token,) = groups[index]
            spelling = self._markers.spellings[token]
            # The unknown token stays where it stands for a character that the vocabulary lacks.
            if token != self._unknown_token or text.endswith(spelling, 0, run.ends[index]):
                groups[index] = [
                    piece.id for character in spelling for piece in self._model.tokenize(character)
                ]
        tokens = np.array([token for group in groups for token in group], np.int32)
        return TokenRun(tokens, np.repeat(run.ends, [len(group) for group in groups]))

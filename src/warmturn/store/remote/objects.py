"""Stored objects as values: the disk's format, cut into pieces that every store takes."""

import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO
from itertools import islice

from warmturn.core.commands import Record
from warmturn.errors import UnavailableError
from warmturn.store import format
from warmturn.store.remote.client import TIMEOUT, Client

PIECE_BYTES = 4 << 20
_POLL = 0.02  # seconds


def name(key: bytes, piece: int | str = 0) -> str:
    return f"warmturn/{format.VERSION}/{key.hex()}/{piece}"


class Objects:
    def __init__(self, client: Client, piece_bytes: int = PIECE_BYTES) -> None:
        self.client, self._piece_bytes = client, piece_bytes

    def whole(self, records: Sequence[Record]) -> list[bool]:
        """Whether the store has every piece of each, in one batch."""
        names = [self._names(record) for record in records]
        found = iter(self.client.present([each for pieces in names for each in pieces]))
        return [all(list(islice(found, len(pieces)))) for pieces in names]

    def read(self, record: Record, into: format.Bytes) -> None:
        names = self._names(record)
        pieces = self.client.get(names)
        if None in pieces:
            raise format.DamagedError("the store has evicted it")
        data = b"".join(filter(None, pieces))
        try:
            format.read_state(BytesIO(data), len(data), record, into)
        except format.DamagedError:
            with suppress(UnavailableError, OSError):
                self.client.delete(names)  # or it would pass for whole, and never be written again
            raise

    def write(self, record: Record, state: format.Bytes) -> None:
        names = self._names(record)
        if len(names) == 1:
            self._put_pieces(record, state)
            return
        # Two servers round the same state differently, so a mix of their pieces would fail its
        # checksum. The one that gets this key writes the object.
        claim, token = name(record.key, "writer"), secrets.token_bytes(16)
        self.client.put(claim, token)
        if self.client.get([claim]) != [token] and self._await_other_writer(names):
            return
        try:
            present = self.client.present(names)
            if not all(present):
                if any(present):
                    self.client.delete(names)  # what an eviction or a crash has left
                self._put_pieces(record, state)
        finally:
            with suppress(UnavailableError, OSError):
                self.client.delete([claim])

    def _put_pieces(self, record: Record, state: format.Bytes) -> None:
        """The first piece goes last, since its presence is what a search looks for."""
        size = self._piece_bytes
        for piece, each in reversed(list(enumerate(self._names(record)))):
            part = state[piece * size : (piece + 1) * size].data
            self.client.put(each, part if piece else format.encode_header(record, state) + part)

    def _await_other_writer(self, names: list[str]) -> bool:
        """Return whether it has finished. One that adds no piece for a while has died."""
        pieces, deadline = 0, time.monotonic() + TIMEOUT
        while time.monotonic() < deadline:
            present = sum(self.client.present(names))
            if present == len(names):
                return True
            if present > pieces:
                pieces, deadline = present, time.monotonic() + TIMEOUT
            time.sleep(_POLL)
        return False

    def _names(self, record: Record) -> list[str]:
        count = max(1, -(-record.nbytes // self._piece_bytes))
        return [name(record.key, piece) for piece in range(count)]

"""Stored objects as values: the disk's format, cut into pieces that every store takes."""

from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO
from itertools import islice

from warmturn.commands import Record
from warmturn.errors import UnavailableError
from warmturn.store import format
from warmturn.store.remote.client import Client

PIECE_BYTES = 4 << 20


def name(key: bytes, piece: int = 0) -> str:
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
        """The first piece goes last, since its presence is what a search looks for."""
        size = self._piece_bytes
        for piece, each in reversed(list(enumerate(self._names(record)))):
            part = state[piece * size : (piece + 1) * size].data
            self.client.put(each, part if piece else format.encode_header(record, state) + part)

    def _names(self, record: Record) -> list[str]:
        count = max(1, -(-record.nbytes // self._piece_bytes))
        return [name(record.key, piece) for piece in range(count)]

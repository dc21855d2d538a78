"""Reads and writes stored objects in a key-value store.

An object has the same bytes as on disk (`store.format`), cut into pieces that are small enough for
every store. Each piece is one value, and the first also carries the header.
"""

import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO

from warmturn.core.commands import Record
from warmturn.core.layout import ceil_div
from warmturn.errors import UnavailableError
from warmturn.store import format
from warmturn.store.remote.client import TIMEOUT, Client

PIECE_BYTES = 4 << 20
_POLL_SECONDS = 0.02


def name(key: bytes, piece: int | str = 0) -> str:
    """Return the store's key for one piece of the object whose key is `key`."""
    return f"warmturn/{format.VERSION}/{key.hex()}/{piece}"


class Objects:
    """The stored objects behind one client. All their state is in the store."""

    def __init__(self, client: Client, piece_bytes: int = PIECE_BYTES) -> None:
        self.client = client
        self._piece_bytes = piece_bytes

    def has_all_pieces(self, records: Sequence[Record]) -> list[bool]:
        """Return, for each object, whether the store has all its pieces. This takes one call."""
        names: list[str] = []
        bounds = []  # where each object's pieces lie in `names`
        for record in records:
            start = len(names)
            names += self._piece_names(record)
            bounds.append((start, len(names)))
        present = self.client.present(names)
        return [all(present[start:end]) for start, end in bounds]

    def read(self, record: Record, into: format.Bytes) -> None:
        """Read an object's state. Raise DamagedError if a piece is missing or fails a check."""
        names = self._piece_names(record)
        pieces = self.client.get(names)
        if None in pieces:
            raise format.DamagedError("the store has evicted it")
        data = b"".join(filter(None, pieces))
        try:
            format.read_state(BytesIO(data), len(data), record, into)
        except format.DamagedError:
            # If the pieces stayed, the object would look complete and never be written again.
            with suppress(UnavailableError, OSError):
                self.client.delete(names)
            raise

    def write(self, record: Record, state: format.Bytes) -> None:
        """Write an object, unless the store has it or another server is writing it."""
        names = self._piece_names(record)
        if len(names) == 1:
            self._put_pieces(record, state)
            return
        # Two servers may round the same state differently, so a mix of their pieces would fail the
        # checksum. A `put` never overwrites, so one key serves as a lock: the server whose random
        # value is read back from it writes the object.
        lock = name(record.key, "writer")
        writer_id = secrets.token_bytes(16)
        self.client.put(lock, writer_id)
        has_lock = self.client.get([lock]) == [writer_id]
        if not has_lock and self._wait_for_other_writer(names):
            return
        try:
            present = self.client.present(names)
            if not all(present):
                if any(present):
                    self.client.delete(names)  # pieces left by an eviction or a crashed writer
                self._put_pieces(record, state)
        finally:
            with suppress(UnavailableError, OSError):
                self.client.delete([lock])

    def _put_pieces(self, record: Record, state: format.Bytes) -> None:
        """Write the pieces from last to first, since a search looks for the first one."""
        names = self._piece_names(record)
        for index in reversed(range(len(names))):
            start = index * self._piece_bytes
            piece = state[start : start + self._piece_bytes].data
            if index == 0:
                self.client.put(names[index], format.encode_header(record, state) + piece)
            else:
                self.client.put(names[index], piece)

    def _wait_for_other_writer(self, names: list[str]) -> bool:
        """Wait while another server adds these pieces, and return whether it has finished.

        A writer that adds no piece for `TIMEOUT` seconds is taken to have died.
        """
        most_seen = 0
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline:
            count = sum(self.client.present(names))
            if count == len(names):
                return True
            if count > most_seen:
                most_seen = count
                deadline = time.monotonic() + TIMEOUT
            time.sleep(_POLL_SECONDS)
        return False

    def _piece_names(self, record: Record) -> list[str]:
        count = max(1, ceil_div(record.nbytes, self._piece_bytes))
        return [name(record.key, piece) for piece in range(count)]

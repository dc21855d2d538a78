"""Reads and writes stored objects in a key-value store.

An object has the same bytes as on disk (`store.format`), cut into pieces that are small enough for
every store. Each piece is one value, and the first also carries the header.

Each format has its own names, so a release that knows only format 1 never meets a packed object. A
packed object has as many pieces as it would have raw, so their names follow from its record alone.

Each rank's part of an object is stored as an object of its own, under a key of its own.
"""

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BytesIO
from itertools import islice

from warmturn.core.commands import Record
from warmturn.core.layout import ceil_div
from warmturn.errors import UnavailableError
from warmturn.store import format
from warmturn.store.parts import WHOLE, Part
from warmturn.store.remote.client import TIMEOUT, Client

PIECE_BYTES = 4 << 20
_POLL_SECONDS = 0.02


def name(key: bytes, piece: int | str = 0, version: int = format.RAW) -> str:
    """Return the store's key for one piece of the object whose key is `key`."""
    return f"warmturn/{version}/{key.hex()}/{piece}"


class Objects:
    """The stored objects behind one client, in the formats `versions`. The store holds them all.

    It reads and writes one rank's `part` of each.
    """

    def __init__(
        self,
        client: Client,
        piece_bytes: int = PIECE_BYTES,
        versions: Sequence[int] = format.VERSIONS,
        part: Part = WHOLE,
    ) -> None:
        self.client = client
        self.part = part
        self._piece_bytes = piece_bytes
        self._versions = list(versions)  # the one that was last read comes first

    def has_all_pieces(self, records: Sequence[Record], every_part: bool = False) -> list[bool]:
        """Return, for each object, whether the store has it whole in some format, in one call.

        With `every_part`, it must have the other ranks' parts too.
        """
        parts = self.part.all if every_part else [self.part]
        groups = [
            (index, part, self._names(part.remote_key(record.key), record.nbytes, version))
            for version in self._versions
            for index, record in enumerate(records)
            for part in parts
        ]
        present = iter(self.client.present([name for *_, names in groups for name in names]))
        whole_parts: list[set[Part]] = [set() for _ in records]
        for index, part, names in groups:
            found = list(islice(present, len(names)))
            if all(found):
                whole_parts[index].add(part)
        return [len(whole) == len(parts) for whole in whole_parts]

    def first_pieces(self, record: Record) -> list[str]:
        """Return the store's key, in each format, for the piece that is written last."""
        return [self._piece_names(record, version)[0] for version in self._versions]

    def read_stored(self, record: Record) -> format.Bytes:
        """Return an object's state as it is stored, raw or packed.

        Raise DamagedError if a piece is missing or fails a check.
        """
        versions = self._versions
        for version in versions:
            if (data := self._get(record, version)) is not None:
                self._versions = [version, *(other for other in versions if other != version)]
                with self._removing_damaged(record, version):
                    return format.read_stored(BytesIO(data), len(data), record, version, self.part)
        raise format.DamagedError("the store has evicted it")

    def remove_damaged(self, record: Record, version: int) -> None:
        """Remove a damaged object, which would otherwise look whole and never be written again."""
        with suppress(UnavailableError, OSError):
            self.client.delete(self._piece_names(record, version))

    def write(self, record: Record, state: format.Bytes) -> None:
        """Write an object, raw or packed, unless the store has it or another server is at it."""
        version = format.version_of(record, state)
        names = self._piece_names(record, version)
        if len(names) == 1:
            self._put_pieces(record, state)
            return
        # Two servers may round the same state differently, so a mix of their pieces would fail the
        # checksum. A `put` never overwrites, so one key serves as a lock: the server whose random
        # value is read back from it writes the object.
        lock = name(self.part.remote_key(record.key), "writer", version)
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

    def _get(self, record: Record, version: int) -> bytes | None:
        """Return an object's bytes in one format, or None if any piece is missing."""
        pieces = self.client.get(self._piece_names(record, version))
        return None if None in pieces else b"".join(filter(None, pieces))

    @contextmanager
    def _removing_damaged(self, record: Record, version: int) -> Iterator[None]:
        try:
            yield
        except format.DamagedError:
            self.remove_damaged(record, version)
            raise

    def _put_pieces(self, record: Record, state: format.Bytes) -> None:
        """Write the pieces from last to first, since a search looks for the first one."""
        version = format.version_of(record, state)
        names = self._piece_names(record, version)
        bounds = [index * self._piece_bytes for index in range(len(names) + 1)]
        if version == format.PACKED:
            bounds = [index * len(state) // len(names) for index in range(len(names) + 1)]
        for index in reversed(range(len(names))):
            piece = state[bounds[index] : bounds[index + 1]].data
            if index == 0:
                header = format.encode_header(record, state, self.part)
                self.client.put(names[index], header + piece)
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

    def _piece_names(self, record: Record, version: int) -> list[str]:
        return self._names(self.part.remote_key(record.key), record.nbytes, version)

    def _names(self, key: bytes, nbytes: int, version: int) -> list[str]:
        count = max(1, ceil_div(nbytes, self._piece_bytes))
        return [name(key, piece, version) for piece in range(count)]

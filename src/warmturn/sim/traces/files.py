"""Finds the text in a path, through folders, archives and compression, by content alone.

Text is unpacked only as it is asked for, so a bad file costs no more than its start.
"""

import bz2
import codecs
import gzip
import lzma
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from io import BufferedReader, BytesIO, RawIOBase, TextIOWrapper
from math import inf
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from warmturn.errors import ConfigError
from warmturn.settings import format_size
from warmturn.sim.traces import limits
from warmturn.sim.traces.limits import Allowance, Allowances, LimitError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_CHUNK_BYTES = 2**16
# zipfile unpacks all the LZMA that a read takes in, and 4 KiB of that is at most some 30 MB.
_ZIP_READ_BYTES = 2**12
_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}
_SUFFIXES = {".json", ".jsonl", ".ndjson", ".gz", ".bz2", ".xz", ".zst", ".tar", ".tgz", ".zip"}
_BROKEN = (
    OSError,
    EOFError,
    LimitError,
    MemoryError,  # an xz file chooses the size of its dictionary
    RuntimeError,  # an encrypted zip, or an unknown method
    ValueError,  # a name or a number in an archive's header
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    zstd.ZstdError,
)


class Text(NamedTuple):
    name: str
    # In UTF-8, with \n for every end of a line. They can be read until the next text is taken.
    chunks: Iterator[bytes]


def texts(path: Path, allowances: Allowances) -> Iterator[Text]:
    """The text of each file in `path`. `-` is standard input."""
    if path.is_dir():
        for each in sorted(path.rglob("*")):
            if _may_be_trace(each.relative_to(path)) and each.is_file():
                yield from texts(each, allowances)
        return
    name = _printable(str(path))
    with _reading(name), sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
        yield from _unpack(name, _Stream(file), 0, allowances)


def _may_be_trace(path: PurePath) -> bool:
    """Folders and archives also hold notes, licences and what file managers leave behind."""
    hidden = any(part != ".." and part.startswith((".", "__MACOSX")) for part in path.parts)
    return not hidden and bool(_SUFFIXES.intersection(map(str.lower, path.suffixes)))


def _printable(name: str) -> str:
    """A file's name, fit for a terminal."""
    return "".join(char if char.isprintable() else "?" for char in name[:4096])


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except _BROKEN as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise ConfigError(f"cannot read {name}: {reason}") from error


class _Stream(RawIOBase):
    """A file whose first bytes can be looked at, and whose reads count against an allowance."""

    def __init__(
        self, file: Any, allowance: Allowance | None = None, read_bytes: int = _CHUNK_BYTES
    ) -> None:
        self.file, self._allowance, self._read_bytes = file, allowance, read_bytes
        self.head: bytes = file.read(512)
        self.position = 0
        self.header_limit = inf  # while a tar header is read: the position that it may not pass

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self.position > self.header_limit:
            raise LimitError(f"a tar header is longer than {format_size(limits.TAR_HEADER_BYTES)}")
        size = min(len(buffer), self._read_bytes)
        data = self.head[self.position : self.position + size] or self.file.read(size)
        if self._allowance:
            self._allowance.take(len(data))
        self.position += len(data)
        buffer[: len(data)] = data
        return len(data)


def _unpack(name: str, stream: _Stream, depth: int, allowances: Allowances) -> Iterator[Text]:
    if depth > limits.LAYERS:
        raise ConfigError(f"{name} is packed in more than {limits.LAYERS} layers")
    head = stream.head
    for magic, opener in _OPENERS.items():
        if head.startswith(magic):
            with opener(BufferedReader(stream)) as file:
                yield from _unpack(name, _Stream(file, allowances.unpacked), depth + 1, allowances)
            return
    if head.startswith(b"PK\3\4"):
        seekable = depth == 0 and stream.file.seekable()
        members = _zip_members(stream.file if seekable else _held(stream), allowances)
    elif head[257:262] == b"ustar" and b"\0" in head[:257]:
        members = _tar_members(stream, allowances)
    else:
        yield Text(name, _chunks(name, stream))
        return
    for member, inner in members:
        yield from _unpack(f"{name}/{_printable(member)}", inner, depth + 1, allowances)


def _held(stream: _Stream) -> BytesIO:
    held = BytesIO()
    while chunk := stream.read(_CHUNK_BYTES):
        held.write(chunk)
        if held.tell() > limits.HELD_ZIP_BYTES:
            most = format_size(limits.HELD_ZIP_BYTES)
            raise LimitError(f"a zip of more than {most} must be a file of its own")
    return held


def _zip_members(file: Any, allowances: Allowances) -> Iterator[tuple[str, _Stream]]:
    with zipfile.ZipFile(file) as archive:
        allowances.members.take(len(archive.infolist()))
        members = [each for each in archive.infolist() if not each.filename.endswith("/")]
        if len(members) > 1:
            members = [each for each in members if _may_be_trace(PurePath(each.filename))]
        allowances.unpacked.check(sum(each.file_size for each in members))
        for member in members:
            with archive.open(_left_packed(member)) as inner:
                yield member.filename, _Stream(inner, allowances.unpacked, _ZIP_READ_BYTES)


def _left_packed(member: zipfile.ZipInfo) -> zipfile.ZipInfo:
    """Have zipfile hand over a bzip2 member as it is, to be unpacked like any file of bzip2.

    zipfile would unpack all that one read takes in, and 4 KiB of bzip2 can hold gigabytes.
    """
    if member.compress_type != zipfile.ZIP_BZIP2:
        return member
    packed = copy(member)
    packed.compress_type, packed.file_size = zipfile.ZIP_STORED, member.compress_size
    del packed.CRC  # which is of the unpacked bytes. bzip2 has a checksum of its own
    return packed


def _tar_members(stream: _Stream, allowances: Allowances) -> Iterator[tuple[str, _Stream]]:
    # tarfile reads a header into memory, however long that says it is.
    stream.header_limit = limits.TAR_HEADER_BYTES
    with tarfile.open(fileobj=stream, mode="r|", bufsize=_CHUNK_BYTES) as tar:
        for member in tar:
            allowances.members.take(1)
            allowances.unpacked.check(member.size)
            stream.header_limit = member.offset_data + member.size + limits.TAR_HEADER_BYTES
            if member.isfile() and _may_be_trace(PurePath(member.name)):
                yield member.name, _Stream(tar.extractfile(member))


def _chunks(name: str, stream: _Stream) -> Iterator[bytes]:
    wide = stream.head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = TextIOWrapper(BufferedReader(stream), "utf-16" if wide else "utf-8", "replace")
    with _reading(name):
        while chunk := text.read(_CHUNK_BYTES):
            yield chunk.encode()

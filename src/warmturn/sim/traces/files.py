"""Finds the texts in a path, through folders, archives and compression.

An archive or a compressed file is recognised by its first bytes, whatever its name. Text is
unpacked only as it is read, so a bad file is refused after unpacking no more than its start.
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
from pathlib import Path, PurePath
from typing import Any, BinaryIO, NamedTuple

from warmturn.errors import ConfigError
from warmturn.settings import format_size
from warmturn.sim.traces import limits
from warmturn.sim.traces.limits import Allowance, Allowances, LimitError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_CHUNK_BYTES = 2**16
_HEAD_BYTES = 512  # enough to recognise any of the formats
_MAX_NAME_LENGTH = 4096
# zipfile unpacks at once all the LZMA data that one read takes in. So reads from a zip are small:
# 4 KiB of LZMA unpacks to at most about 30 MB.
_ZIP_READ_BYTES = 2**12
_ZIP_MAGIC = b"PK\3\4"
_TAR_MAGIC = b"ustar"
_TAR_MAGIC_OFFSET = 257
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {  # by the magic bytes of their format
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}
_SUFFIXES = {".json", ".jsonl", ".ndjson", ".gz", ".bz2", ".xz", ".zst", ".tar", ".tgz", ".zip"}
# What reading a broken or oversized file may raise.
_READ_ERRORS = (
    OSError,
    EOFError,
    LimitError,
    MemoryError,  # an xz file may ask for a huge dictionary
    RuntimeError,  # a zip is encrypted, or uses an unknown compression method
    ValueError,  # an archive's header has a bad name or number
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    zstd.ZstdError,
)


class Text(NamedTuple):
    """The contents of one file, which can be read only until the next `Text` is taken."""

    name: str
    chunks: Iterator[bytes]  # in UTF-8, with every line ending turned into \n


def texts(path: Path, allowances: Allowances) -> Iterator[Text]:
    """Yield the text of each file in `path`. The path `-` is standard input."""
    if path.is_dir():
        for child in sorted(path.rglob("*")):
            if _may_be_trace(child.relative_to(path)) and child.is_file():
                yield from texts(child, allowances)
        return
    name = _printable(str(path))
    with _reporting_errors(name), _open(path) as file:
        yield from _unpack(name, _Stream(file), 0, allowances)


def _open(path: Path) -> BinaryIO:
    return sys.stdin.buffer if str(path) == "-" else path.open("rb")


def _may_be_trace(path: PurePath) -> bool:
    """Return whether to read a member of a folder or archive, judging by its name.

    This skips notes, licences and the hidden files that file managers leave behind.
    """
    hidden = any(part != ".." and part.startswith((".", "__MACOSX")) for part in path.parts)
    return not hidden and any(suffix.lower() in _SUFFIXES for suffix in path.suffixes)


def _printable(name: str) -> str:
    """Return a file's name without the control characters that could steer a terminal."""
    return "".join(char if char.isprintable() else "?" for char in name[:_MAX_NAME_LENGTH])


@contextmanager
def _reporting_errors(name: str) -> Iterator[None]:
    """Turn a failure to read a file into a ConfigError that names the file."""
    try:
        yield
    except ConfigError:  # it is a ValueError, but already says what is wrong
        raise
    except _READ_ERRORS as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise ConfigError(f"cannot read {name}: {reason}") from error


class _Stream(RawIOBase):
    """Wraps a file so that its first bytes can be inspected without being consumed.

    It owns the read position, and charges each read to an allowance if it has one.
    """

    def __init__(
        self, file: Any, allowance: Allowance | None = None, read_bytes: int = _CHUNK_BYTES
    ) -> None:
        self.file = file
        self._allowance = allowance
        self._read_bytes = read_bytes
        self.head: bytes = file.read(_HEAD_BYTES)
        self._position = 0
        # In a tar archive: the position by which the next member's header must have ended.
        self.tar_header_limit: int | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self.tar_header_limit is not None and self._position > self.tar_header_limit:
            raise LimitError(f"a tar header is longer than {format_size(limits.TAR_HEADER_BYTES)}")
        size = min(len(buffer), self._read_bytes)
        if self._position < len(self.head):
            data = self.head[self._position : self._position + size]
        else:
            data = self.file.read(size)
        if self._allowance:
            self._allowance.take(len(data))
        self._position += len(data)
        buffer[: len(data)] = data
        return len(data)


def _unpack(name: str, stream: _Stream, depth: int, allowances: Allowances) -> Iterator[Text]:
    """Yield the texts in a stream that lies inside `depth` layers of archive or compression."""
    if depth > limits.LAYERS:
        raise ConfigError(f"{name} is packed in more than {limits.LAYERS} layers")
    for magic, decompress in _DECOMPRESSORS.items():
        if stream.head.startswith(magic):
            with decompress(BufferedReader(stream)) as file:
                yield from _unpack(name, _Stream(file, allowances.unpacked), depth + 1, allowances)
            return
    if stream.head.startswith(_ZIP_MAGIC):
        # A zip has its index at the end, so it can be read in place only from a file that seeks.
        seekable = depth == 0 and stream.file.seekable()
        members = _zip_members(stream.file if seekable else _buffer_zip(stream), allowances)
    elif _is_tar(stream.head):
        members = _tar_members(stream, allowances)
    else:
        yield Text(name, _utf8_chunks(name, stream))
        return
    for member_name, member in members:
        yield from _unpack(f"{name}/{_printable(member_name)}", member, depth + 1, allowances)


def _is_tar(head: bytes) -> bool:
    # A text could have the magic word there by chance, but it would have no zero byte before it.
    return head.startswith(_TAR_MAGIC, _TAR_MAGIC_OFFSET) and b"\0" in head[:_TAR_MAGIC_OFFSET]


def _buffer_zip(stream: _Stream) -> BytesIO:
    """Read a whole zip into memory."""
    buffer = BytesIO()
    while chunk := stream.read(_CHUNK_BYTES):
        buffer.write(chunk)
        if buffer.tell() > limits.HELD_ZIP_BYTES:
            limit = format_size(limits.HELD_ZIP_BYTES)
            raise LimitError(f"a zip of more than {limit} must be a file of its own")
    return buffer


def _zip_members(file: Any, allowances: Allowances) -> Iterator[tuple[str, _Stream]]:
    with zipfile.ZipFile(file) as archive:
        allowances.members.take(len(archive.infolist()))
        members = [member for member in archive.infolist() if not member.filename.endswith("/")]
        if len(members) > 1:  # a zip's only file is read whatever its name
            members = [member for member in members if _may_be_trace(PurePath(member.filename))]
        allowances.unpacked.check(sum(member.file_size for member in members))
        for member in members:
            with archive.open(_keep_bzip2_packed(member)) as contents:
                yield member.filename, _Stream(contents, allowances.unpacked, _ZIP_READ_BYTES)


def _keep_bzip2_packed(member: zipfile.ZipInfo) -> zipfile.ZipInfo:
    """Describe a bzip2 member as uncompressed, so that `_unpack` unpacks it and zipfile does not.

    zipfile would unpack at once all that one read takes in, and 4 KiB of bzip2 can hold gigabytes.
    """
    if member.compress_type != zipfile.ZIP_BZIP2:
        return member
    packed = copy(member)
    packed.compress_type = zipfile.ZIP_STORED
    packed.file_size = member.compress_size
    # The CRC is that of the unpacked bytes, and would fail. bzip2 has a checksum of its own.
    del packed.CRC
    return packed


def _tar_members(stream: _Stream, allowances: Allowances) -> Iterator[tuple[str, _Stream]]:
    # tarfile reads a whole header into memory, however long it claims to be. So the stream is told
    # how far it may be read before the next member must have appeared.
    stream.tar_header_limit = limits.TAR_HEADER_BYTES
    with tarfile.open(fileobj=stream, mode="r|", bufsize=_CHUNK_BYTES) as tar:
        for member in tar:
            allowances.members.take(1)
            allowances.unpacked.check(member.size)
            stream.tar_header_limit = member.offset_data + member.size + limits.TAR_HEADER_BYTES
            if member.isfile() and _may_be_trace(PurePath(member.name)):
                yield member.name, _Stream(tar.extractfile(member))


def _utf8_chunks(name: str, stream: _Stream) -> Iterator[bytes]:
    is_utf16 = stream.head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = TextIOWrapper(BufferedReader(stream), "utf-16" if is_utf16 else "utf-8", "replace")
    with _reporting_errors(name):
        while chunk := text.read(_CHUNK_BYTES):
            yield chunk.encode()

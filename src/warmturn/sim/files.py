"""Finds the text in a path, through folders, archives and compression, by content alone."""

import bz2
import codecs
import gzip
import lzma
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from io import BufferedReader, BytesIO, RawIOBase
from pathlib import Path, PurePath
from typing import Any, BinaryIO

from warmturn.errors import ConfigError
from warmturn.settings import format_size

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_LARGEST = 2**30  # bytes of text in one file
_DEEPEST = 4  # layers of archive and compression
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
    RuntimeError,  # an encrypted zip, or an unknown method
    UnicodeError,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    zstd.ZstdError,
)


def texts(path: Path) -> Iterator[tuple[str, bytes]]:
    """The name and UTF-8 text of each file in `path`. `-` is standard input."""
    if path.is_dir():
        for file in sorted(path.rglob("*")):
            if _may_be_trace(file.relative_to(path)) and file.is_file():
                yield from texts(file)
        return
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as stream:
            yield from _unpack(str(path), stream, 0)
    except _BROKEN as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"cannot read {path}: {reason}") from error


def _may_be_trace(path: PurePath) -> bool:
    """Folders and archives also hold notes, licences and what file managers leave behind."""
    hidden = any(part != ".." and part.startswith((".", "__MACOSX")) for part in path.parts)
    return not hidden and bool(_SUFFIXES.intersection(map(str.lower, path.suffixes)))


def _unpack(name: str, stream: Any, depth: int) -> Iterator[tuple[str, bytes]]:
    if depth > _DEEPEST:
        raise ConfigError(f"{name} is packed in more than {_DEEPEST} layers")
    head = stream.read(512)
    seekable, whole = depth == 0 and stream.seekable(), BufferedReader(_Rejoined(head, stream))
    for magic, opener in _OPENERS.items():
        if head.startswith(magic):
            yield from _unpack(name, opener(whole), depth + 1)
            return
    if head.startswith(b"PK\3\4"):
        with zipfile.ZipFile(stream if seekable else BytesIO(_read(name, whole))) as archive:
            files = [each.filename for each in archive.infolist() if not each.is_dir()]
            for file in files:
                if len(files) == 1 or _may_be_trace(PurePath(file)):
                    yield from _unpack(f"{name}/{file}", archive.open(file), depth + 1)
    elif head[257:262] == b"ustar" and b"\0" in head[:257]:
        with tarfile.open(fileobj=whole, mode="r|", bufsize=2**16) as tar:
            for member in tar:
                if member.isfile() and _may_be_trace(PurePath(member.name)):
                    yield from _unpack(f"{name}/{member.name}", tar.extractfile(member), depth + 1)
    elif head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        yield name, _read(name, whole).decode("utf-16").encode()
    else:
        yield name, _read(name, whole).removeprefix(codecs.BOM_UTF8)


def _read(name: str, stream: BinaryIO) -> bytes:
    text = BytesIO()
    while chunk := stream.read(2**20):
        if text.tell() + text.write(chunk) > _LARGEST:
            raise ConfigError(f"{name} holds more than {format_size(_LARGEST)}: split it")
    return text.getvalue()


class _Rejoined(RawIOBase):
    """A stream with the bytes that were read from it put back."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = head, rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head[: len(buffer)] or self._rest.read(len(buffer))
        self._head = self._head[len(data) :]
        buffer[: len(data)] = data
        return len(data)

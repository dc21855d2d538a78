"""Lets transformers read a folder whose JSON files an editor has saved with a byte order mark."""

import tempfile
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """Yield the folder, or if it has such files, a temporary likeness of it without the marks."""
    marked = [file for file in folder.glob("*.json") if file.is_file() and _is_marked(file)]
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="warmturn-") as scratch:
        for entry in folder.iterdir():
            if entry in marked:
                Path(scratch, entry.name).write_bytes(entry.read_bytes().removeprefix(BOM_UTF8))
            else:
                Path(scratch, entry.name).symlink_to(entry.absolute())
        yield Path(scratch)


def _is_marked(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(len(BOM_UTF8)) == BOM_UTF8

"""Words the errors that name a checkpoint's faulty files and tensors."""

import re
from collections.abc import Collection
from pathlib import Path

from warmturn.errors import ModelError
from warmturn.models.advice import damaged

_NAMES_SHOWN = 8
_LFS_POINTER = b"version https://git-lfs"


def refuse_placeholder(file: Path) -> None:
    """Raise if a file of weights is what a failed download or a clone without Git LFS leaves."""
    with file.open("rb") as stream:
        start = stream.read(len(_LFS_POINTER))
    if not start:
        raise ModelError(f"{file} is empty: download it again")
    if start == _LFS_POINTER:
        raise ModelError(f"{file} is only a Git LFS pointer: run `git lfs pull` in its folder")


def refuse(path: Path, fault: str, names: Collection[str]) -> None:
    """Raise if there are any `names`, saying that those weights have this fault."""
    if names:
        raise damaged(f"weights in {path} are {fault}: {listed(names)}")


def listed(names: Collection[str]) -> str:
    """Return a few of the names for a message, and their count.

    Names that differ only in their numbers are of one kind. One of each kind comes first, so that a
    fault in every layer does not crowd out the others.
    """
    first_of_kind: dict[str, str] = {}
    for name in sorted(names):
        first_of_kind.setdefault(re.sub(r"\d+", "", name), name)
    ordered = list(dict.fromkeys([*first_of_kind.values(), *sorted(names)]))
    return f"{', '.join(ordered[:_NAMES_SHOWN])} ({len(ordered)} in all)"

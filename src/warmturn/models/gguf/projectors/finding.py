"""Chooses a model's projector among the files of its repository or its folder, by their names."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from warmturn.models.gguf.tags import models_among, stem_of, tag_of

_MARK = "mmproj"


def choose_projector(file_names: Collection[str], model: str) -> str | None:
    """Return the projector for the model that has the file `model`. All are relative paths.

    Like llama.cpp, it takes the one in the nearest folder above the model, and then the one whose
    type is most like the model's. But where there are different models, a projector must be named
    after its own: another's can have the right sizes, and would give wrong answers.
    """
    folders = PurePosixPath(model).parents
    candidates = [
        name
        for name in sorted(file_names)
        if _is_projector(name) and PurePosixPath(name).parent in folders
    ]
    named = [name for name in candidates if _title(name) == _title(model)]
    has_one_model = len({_title(stem) for stem in models_among(file_names)}) == 1
    has_one_projector = len({_title(name) for name in candidates}) == 1
    if not named and not (has_one_model and has_one_projector):
        return None

    def distance(name: str) -> tuple[int, bool, int]:
        steps_up = folders.index(PurePosixPath(name).parent)
        return steps_up, _tag(name) != _tag(model), abs(_bits(name) - _bits(model))

    return min(named or candidates, key=distance)


def projector_beside(model: Path, root: Path | None = None) -> Path | None:
    """Return the projector in a model's folder, or in the copy of its repository at `root`."""
    folder = root or model.parent
    files = folder.rglob("*") if root else folder.glob("*")
    names = [file.relative_to(folder).as_posix() for file in files if file.is_file()]
    chosen = choose_projector(names, model.relative_to(folder).as_posix())
    return folder / chosen if chosen else None


def _is_projector(path: str) -> bool:
    name = PurePosixPath(path).name.lower()
    return _MARK in name and name.endswith(".gguf") and not name.startswith("._")


def _name(path: str) -> str:
    return stem_of(PurePosixPath(path).name).lower()


def _tag(path: str) -> str:
    return tag_of(_name(path)) or ""


def _title(path: str) -> str:
    """Return the letters and digits that say which model a file is of, whatever its type."""
    name = _name(path).replace(_MARK, "").replace(_tag(path), "")
    return re.sub(r"[\W_]", "", name)


def _bits(path: str) -> int:
    found = re.search(r"\d+", _tag(path))
    return int(found[0]) if found else 0

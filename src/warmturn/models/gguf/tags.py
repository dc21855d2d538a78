"""Chooses among the GGUF files of a repository or a folder by a tag, as in `REPO:Q4_K_M`."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath

from warmturn.errors import ModelError
from warmturn.models.advice import damaged
from warmturn.models.gguf.file import SPLIT_NAME, part_names

# The name of a type, or of a mixture of types. Unsloth's own mixtures start with "UD-".
_TAG = re.compile(
    r"(?<![a-z0-9])(ud-)?([it]?q\d(_[a-z0-9]{1,3})+|b?f16|fp?(16|32)|(mx|nv)fp4(_moe)?)(?![a-z0-9])"
)


def choose_gguf(file_names: Iterable[str], tag: str) -> list[str]:
    """Return the names of all the parts of the one model that has this tag.

    `file_names` are paths within a repository. The tag may also be any other whole words of a
    model's path, or the whole path of one of its files, which tells apart models of one type.
    """
    models = models_among(file_names)
    if not models:
        raise ModelError("there is no GGUF model, so leave the tag out")
    wanted = stem_of(tag.lower())
    tags = {stem: tag_of(stem) for stem in models}
    words = re.compile(rf"(^|[-./]){re.escape(wanted)}($|[-./])")
    matches = (
        [stem for stem in models if stem.lower() == wanted]
        or [stem for stem in models if tags[stem] == wanted]
        or [stem for stem in models if words.search(stem.lower())]
    )
    if not matches:
        offered = sorted({(tags[stem] or "").upper() or stem for stem in models})
        raise ModelError(f"no GGUF model has the tag {tag!r}; the tags are: {', '.join(offered)}")
    if len(matches) > 1:
        raise ModelError(
            f"several GGUF models have the tag {tag!r}; give one of these in its place: "
            + ", ".join(sorted(matches))
        )
    return _whole_model(matches[0], models[matches[0]])


def models_among(file_names: Iterable[str]) -> dict[str, list[str]]:
    """Map each model's path, without its part numbers and extension, to its files."""
    models = defaultdict(list)
    for name in sorted(file_names):
        if name.lower().endswith(".gguf"):
            stem = stem_of(name)
            if _is_model(PurePosixPath(stem).name.lower()):
                models[stem].append(name)
    return models


def stem_of(name: str) -> str:
    if part := SPLIT_NAME.fullmatch(name):
        return part["stem"]
    return name[: -len(".gguf")] if name.lower().endswith(".gguf") else name


def _is_model(name: str) -> bool:
    # Projectors, separate prediction heads and importance matrices lie beside the models.
    # On disks of other systems, macOS keeps each file's attributes in one that starts with "._".
    if "mmproj" in name or name.startswith(("mtp-", "imatrix", "._")):
        return False
    # Some publishers also write "imatrix" in the name of a model that was quantised with one.
    tag = tag_of(name)
    is_quantised = tag is not None and "q" in tag
    return "imatrix" not in name or (is_quantised and not name.endswith(".imatrix"))


def tag_of(stem: str) -> str | None:
    found = [match[0] for match in _TAG.finditer(stem.lower())]
    return found[-1] if found else None


def _whole_model(stem: str, names: list[str]) -> list[str]:
    for name in names:
        if not SPLIT_NAME.fullmatch(name):
            return [name]  # it is there whole, and perhaps in parts as well
    first = SPLIT_NAME.fullmatch(names[0])
    assert first
    parts = part_names(stem, int(first["count"]))
    for part in parts:
        if part not in names:
            raise damaged(f"that model lacks {part}, which is one of its parts")
    return parts

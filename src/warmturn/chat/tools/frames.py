"""A *frame* is a piece of a notation's fixed text, with holes for the parts that vary.

`<function=«name»>` is one. Frames are compared and matched by their *atoms*: tags, words, holes,
runs of white space, and single signs.
"""

import re

import regex

from warmturn.chat.tools.scanner import SPACE

NAME = "«name»"  # of the function
ID = "«id»"  # of the call
INDEX = "«index»"  # the call's number
KEY = "«key»"  # of an argument
LABEL = "«label»"  # a word that gives an argument's type
HOLE = re.compile(r"«\w+»")

TAG = re.compile(r"<[^<>«\s]+(?: [^<>«\s]+)*>|\[/?[A-Z_]+\]")
_TAG_BEGINNING = r"<[^<>«\s=\"]+"  # of a tag that has a hole in it
_ATOM = re.compile(rf"{HOLE.pattern}|{TAG.pattern}|{_TAG_BEGINNING}|```|\w+|\s+|.")
_NAME_CHARACTER = r"""[^\s<>"'`(){}\[\],]"""
_HOLE_PATTERNS = {
    NAME: rf"(?P<name>{_NAME_CHARACTER}{{1,256}}?)",
    ID: r"[\w.:-]{1,256}+",
    INDEX: r"\d{1,9}+",
    KEY: r"""(?P<key>[^\s<>"'/][^\n<>"]{0,255}?)""",
    LABEL: r"(?P<label>\w{1,16}+)",
}
_LAST_NAME = rf"(?P<name>{_NAME_CHARACTER}{{1,256}}+)"
# Models mix up `<function=f>` and `<function name="f">`, with quotes and without.
_ATTRIBUTE = re.compile(rf"""({_TAG_BEGINNING})(?: name)?="?({HOLE.pattern})"?""")
_QUOTE = """["']?+"""


def atoms(text: str) -> list[str]:
    return _ATOM.findall(text)


def common_start(first: str, second: str) -> str:
    """Return the longest run of whole atoms that both texts begin with."""
    return "".join(_shared(atoms(first), atoms(second)))


def common_end(first: str, second: str) -> str:
    """Return the longest run of whole atoms that both texts end with."""
    return "".join(reversed(_shared(atoms(first)[::-1], atoms(second)[::-1])))


def without_next_start(text: str, next_frame: str) -> str:
    """Return `text` without an end that is the beginning of `next_frame`, and not all of it.

    MiniMax puts one token before every tag. So two frames can seem to share more than they do.
    """
    beginning = atoms(next_frame)[:-1]
    for count in range(len(beginning), 0, -1):
        candidate = "".join(beginning[:count])
        if has_tag(candidate) and text.endswith(candidate):
            return text.removesuffix(candidate)
    return text


def leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]


def has_tag(frame: str) -> bool:
    return "<" in frame or bool(TAG.search(frame))


def trigger(frame: str) -> str:
    """Return the text that every spelling of the frame begins with. It may be empty."""
    beginning = ""
    for atom in atoms(frame.lstrip()):
        if atom.isspace() or HOLE.fullmatch(atom):
            break
        beginning += atom
        if has_tag(atom):
            break
    return beginning


def pieces(frame: str) -> list[str]:
    """Split a frame into the pieces that a model may drop or double one by one."""
    solid = [atom for atom in atoms(frame) if not atom.isspace()]
    if all(TAG.fullmatch(atom) or atom in ("```", "]", "}") for atom in solid):
        return solid
    return [frame.strip()]


def pattern(frame: str) -> str:
    """Return a regular expression for a frame, in which white space and quotes may differ."""
    frame = _ATTRIBUTE.sub(r'\1«attribute»"\2"', frame.strip())
    solid = [atom for atom in atoms(frame) if not atom.isspace()]
    if set(solid) == {'"'}:
        return SPACE.join(solid)  # if these could be left out, the frame would match everywhere
    patterns = [_atom_pattern(atom) for atom in solid]
    if solid[-1:] == [NAME]:
        patterns[-1] = _LAST_NAME  # nothing follows that would make it grow
    return SPACE.join(patterns)


def _atom_pattern(atom: str) -> str:
    if atom == "«attribute»":
        return f"(?:name{SPACE})?="
    if atom == '"':
        return _QUOTE
    return _HOLE_PATTERNS.get(atom) or regex.escape(atom)


def _shared(first: list[str], second: list[str]) -> list[str]:
    shared = []
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        shared.append(one)
    return shared

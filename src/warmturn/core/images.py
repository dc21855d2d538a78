"""What a prompt's images mean to the cache and the scheduler. See docs/images.md.

In a prompt's tokens an image is a *placeholder*: text in which one token is repeated. At those
positions the model reads the rows that its vision tower makes of the image, the *features*.

Two images of one size have the same placeholder, so the cache must be shown more. It sees five
tokens from an image's first position on, the *head*, replaced by a digest of the image, the *tags*.
Every tier then tells images apart without knowing of them. A prompt never resumes inside a head, so
a hit that has any of an image's state has matched all 145 bits of its tags.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from warmturn.core.spec import Tokens
from warmturn.errors import RequestError

# Stored keys depend on these three.
_VERSION = b"warmturn images 1"
HEAD_TOKENS = 5
# A tag is this bit and 29 bits of the digest: above every token id, and below blending's tags.
_TAGGED = 1 << 29


@dataclass(frozen=True, eq=False)
class Image:
    """An image as the client sent it. Its pixels are decoded only if the tower must run."""

    data: bytes = field(repr=False)  # the file, such as a PNG
    # In pixels, once it has been turned upright.
    width: int
    height: int
    name: str = "the image"  # what an error calls it

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.data).digest()


class Placeholder(NamedTuple):
    """What stands for an image of some size in a prompt."""

    text: str  # it replaces the chat template's marker
    features: int  # how often the image token occurs in it
    # The rows and columns of the features, if the model gives them positions on several axes.
    grid: tuple[int, int] | None = None


@dataclass(frozen=True, eq=False)
class PlacedImage:
    """An image in a prompt. `ImageFormat.place` makes it."""

    image: Image
    # A digest of all that decides its features: its bytes, the tower and the processor's settings.
    key: bytes
    runs: tuple[range, ...]  # the positions of its features, ascending. Text lies between tiles.
    grid: tuple[int, int] | None = None  # as in `Placeholder`
    is_bidirectional: bool = False  # whether the tokens of a run attend to later ones of that run

    @property
    def start(self) -> int:
        return self.runs[0].start

    @property
    def end(self) -> int:
        return self.runs[-1].stop


class ImageFormat(Protocol):
    """How a model wants images in its prompts. Any thread may use it, and it reads no pixels."""

    @property
    def marker(self) -> str:
        """What the model's chat template writes for an image."""

    @property
    def token_id(self) -> int:
        """The token that is repeated in a placeholder."""

    def placeholder(self, image: Image) -> Placeholder:
        """Return an image's placeholder, or raise RequestError if the model cannot take it."""

    def place(self, image: Image, tokens: Tokens, start: int) -> PlacedImage:
        """Find an image's features among the first image tokens at or after `start`."""


def runs_of(token_id: int, count: int, tokens: Tokens, start: int) -> tuple[range, ...]:
    """Return where a token first occurs `count` times from `start` on, or all of them if fewer."""
    positions = start + np.flatnonzero(tokens[start:] == token_id)[:count]
    runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
    return tuple(range(int(run[0]), int(run[-1]) + 1) for run in runs if len(run))


def check_images(images: Sequence[PlacedImage], length: int) -> None:
    """Raise RequestError unless the images lie in order in a prompt of this length."""
    end = 0
    for placed in images:
        if placed.start < end:
            raise RequestError(f"{placed.image.name} overlaps the image before it", "prompt")
        if max(placed.end, placed.start + HEAD_TOKENS) > length:
            raise RequestError(
                f"the prompt ends too soon after {placed.image.name}: add some text", "prompt"
            )
        end = placed.end


def tag(tokens: Tokens, images: Sequence[PlacedImage]) -> Tokens:
    """Return a prompt's tokens as the cache is to see them.

    The head of a very small image reaches into the text after it, or into the next image's head.
    So the digest also covers the tokens and tags that it replaces.
    """
    tagged = tokens.copy()
    for placed in images:
        head = tagged[placed.start : placed.start + HEAD_TOKENS]
        bounds = [(run.start - placed.start, len(run)) for run in placed.runs]
        digest = hashlib.shake_256(_VERSION + placed.key + head.astype("<i4").tobytes())
        digest.update(np.array(bounds, "<i4").tobytes())
        values = np.frombuffer(digest.digest(4 * HEAD_TOKENS), "<u4")
        head[:] = _TAGGED + values % _TAGGED
    return tagged


def resume_position(images: Sequence[PlacedImage], position: int) -> int:
    """Move a position back to the nearest one at which a prompt may resume."""
    for index in reversed(range(bisect_left(images, position, key=lambda placed: placed.start))):
        placed = images[index]
        if run := whole_run_at([placed], position):
            position = run.start
        if position >= placed.start + HEAD_TOKENS:
            break
        position = placed.start
    return position


def whole_run_at(images: Sequence[PlacedImage], position: int) -> range | None:
    """Return the run that a cut at `position` would divide, if it must be computed in one span."""
    index = bisect_left(images, position, key=lambda placed: placed.start) - 1
    if index < 0 or not images[index].is_bidirectional:
        return None
    return next((run for run in images[index].runs if run.start < position < run.stop), None)

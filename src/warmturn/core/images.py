"""What a prompt's images mean to the cache and the scheduler. See docs/images.md.

In a prompt's tokens an image is a *placeholder*: text in which one token is repeated. At those
positions the model reads the rows that its vision tower makes of the image, the *features*.
`image_tags.py` says how the cache tells images apart.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from warmturn.core.spec import Tokens
from warmturn.errors import RequestError

# So many tokens carry an image's digest in the cache. Stored keys depend on it.
HEAD_TOKENS = 5
# A row for each image token, as the bytes of the model's type. With DeepStack, each row goes on
# with what is added after each of the first layers.
Features = NDArray[np.uint8]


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

    @property
    def rotary_shift(self) -> int:
        """How it moves later tokens' rotary positions. A grid takes up only its longer side."""
        return 0 if self.grid is None else max(self.grid) - (self.end - self.start)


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
        # The last token must be text, since a decode's span and drafts may be made of it.
        if max(placed.end, placed.start + HEAD_TOKENS) >= length:
            raise RequestError(
                f"the prompt ends too soon after {placed.image.name}: add some text", "prompt"
            )
        end = placed.end


def whole_run_at(images: Sequence[PlacedImage], position: int) -> range | None:
    """Return the run that a cut at `position` would divide, if it must be computed in one span."""
    index = bisect_left(images, position, key=lambda placed: placed.start) - 1
    if index < 0 or not images[index].is_bidirectional:
        return None
    return next((run for run in images[index].runs if run.start < position < run.stop), None)

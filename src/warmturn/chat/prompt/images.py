"""Writes images into a rendered prompt, as transformers' processor does.

A template that takes an image as a part of a message writes a *marker* for it, such as `<image>`.
That is replaced by the image's placeholder. In a role whose images the template refuses or leaves
out, the image stays in the message's text, and is written as the template writes a user's. No
message is added or moved, so the template keeps whatever reasoning it would have kept.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from warmturn.chat import probes
from warmturn.chat.conversation import ImagePart, Message, Role, ShownImage
from warmturn.chat.prompt.image_tags import (
    TAG_IN_TEXT,
    TAG_OF_PART,
    as_blocks,
    tagged_parts,
    without_tags,
)
from warmturn.chat.prompt.renderer import Renderer
from warmturn.chat.tokens.markers import PromptImages

_CACHED_PLACEHOLDERS = 256
_BEFORE = "ProbeBefore"
_AFTER = "ProbeAfter"
_PROBE_TEXT = "".join(tagged_parts([_BEFORE, "", _AFTER], [ImagePart(1, "0" * 64)]))
# For each role: a conversation, and the index of its message of that role.
_PROBES: dict[Role, tuple[list[Message], int]] = {
    "system": ([probes.SYSTEM, probes.USER], 0),
    "developer": ([replace(probes.SYSTEM, role="developer"), probes.USER], 0),
    "user": ([probes.USER], 0),
    "assistant": ([probes.USER, probes.ANSWER, probes.USER], 1),
    "tool": ([probes.USER, probes.FULL_CALL, probes.FULL_RESULT], 2),
}


class ImageTokens(NamedTuple):
    """The two added tokens with which a model's prompts hold images. They may be the same."""

    marker: str  # what the template writes for an image
    feature: str  # what is repeated in a placeholder
    feature_id: int


class _ShortPlaceholder(NamedTuple):
    stamped: str  # with each run of the repeated token written once
    runs: tuple[int, ...]  # the length of each run


class ImageWriter:
    """Owns what probes have shown of how one template takes images."""

    def __init__(self, renderer: Renderer, tokens: ImageTokens) -> None:
        self._renderer = renderer
        self._tokens = tokens
        self._marker = renderer.markers.stamp(tokens.marker)
        self._places = re.compile(f"{re.escape(self._marker)}|{TAG_IN_TEXT.pattern}")
        self._run = re.compile(f"(?:{re.escape(tokens.feature)})+")
        self._shortened = lru_cache(_CACHED_PLACEHOLDERS)(self._shorten)
        self.roles_with_parts = frozenset(filter(self._takes_parts, _PROBES))
        self.roles_with_trimmed_parts = frozenset(filter(self._trims_parts, self.roles_with_parts))
        user_text = without_tags(self._probe("user", as_blocks(_PROBE_TEXT)))
        written = user_text.partition(_BEFORE)[2].partition(_AFTER)[0]
        # What the template writes on either side of the marker.
        self._opening, marker, self._closing = written.partition(self._marker)
        self.shows_images = bool(marker)

    def write(self, stamped: str, images: Mapping[str, ShownImage]) -> tuple[str, PromptImages]:
        """Return a rendered text with placeholders for its markers and tags, and its images.

        Raise ValueError if the template has not written one marker for each part that is an image.
        """
        keys_of_parts = TAG_OF_PART.findall(stamped)
        stamped = TAG_OF_PART.sub("", stamped)
        if stamped.count(self._marker) != len(keys_of_parts):
            raise ValueError(f"it does not write {self._tokens.marker} once for each image")
        next_keys = iter(keys_of_parts)
        shown = []
        runs: list[int] = []

        def placeholder_for(place: re.Match[str]) -> str:
            key_in_text = place[1]
            image = images[key_in_text or next(next_keys)]
            short = self._shortened(image.placeholder.text)
            shown.append(image)
            runs.extend(short.runs)
            return self._opening + short.stamped + self._closing if key_in_text else short.stamped

        text = self._places.sub(placeholder_for, stamped)
        return text, PromptImages(tuple(shown), self._tokens.feature_id, tuple(runs))

    def _shorten(self, placeholder: str) -> _ShortPlaceholder:
        feature = self._tokens.feature
        runs = tuple(len(run) // len(feature) for run in self._run.findall(placeholder))
        short = self._run.sub(lambda _: feature, placeholder)
        return _ShortPlaceholder(self._renderer.markers.stamp(short), runs)

    def _takes_parts(self, role: Role) -> bool:
        """Return whether the template shows an image as a part, and a tag changes nothing else."""
        before, image, tag, after = as_blocks(_PROBE_TEXT)
        usual = self._probe(role, [before, image, after])
        tagged = self._probe(role, [before, image, tag, after])
        shows_all = _BEFORE in usual and _AFTER in usual and usual.count(self._marker) == 1
        return shows_all and tagged.count(tag["text"]) == 1 and without_tags(tagged) == usual

    def _trims_parts(self, role: Role) -> bool:
        blocks = [{"type": "text", "text": text} for text in (f"{_BEFORE} ", f" {_AFTER}")]
        return _BEFORE + _AFTER in self._probe(role, blocks)

    def _probe(self, role: Role, content: list[dict[str, Any]]) -> str:
        """Render a conversation in which a message of this role has this content."""
        messages, index = _PROBES[role]
        fields = self._renderer.fields(messages)
        fields[index] = {**fields[index], "content": content}
        return self._renderer.try_render(fields, [probes.TOOL] if role == "tool" else [])

"""Translates the reasoning effort, and the switch for reasoning, into a template's own variables.

The API dialects set `reasoning_effort` and `enable_thinking`. A template may know only some levels
of effort, and may have other names for both variables.
"""

from functools import cached_property
from typing import Any

from warmturn.chat import probes
from warmturn.chat.prompt.adapting import notes
from warmturn.chat.prompt.fields import Fields
from warmturn.chat.prompt.renderer import Renderer

_EFFORT = "reasoning_effort"
_THINKING = "enable_thinking"
_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_EFFORT_NAMES = (_EFFORT, "thinking_effort", "reasoning_strength")
_NO_THINKING = "no_think"  # another spelling of the level "none"
# Each switch's name, its value for on, and its value for off.
_SWITCHES: tuple[tuple[str, Any, Any], ...] = (
    ("thinking", True, False),
    ("reasoning", True, False),
    ("disable_reasoning", False, True),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_option", "on", "off"),
    ("thinking_budget", -1, 0),
)
_NONSENSE = "probeeffort"


class EffortAdapter:
    """Owns what probes showed of one template's variables for reasoning."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer

    def adapt(self, variables: Fields, noted: set[str]) -> dict[str, Any]:
        """Return the variables in the template's terms. The client's own use of those wins."""
        others = dict(variables)
        effort = others.pop(_EFFORT) if isinstance(others.get(_EFFORT), str) else None
        level = None if effort is None else effort.strip().lower()
        thinking = others.get(_THINKING, False if level == "none" else None)
        translated: dict[str, Any] = {}
        if isinstance(thinking, bool):
            if self._switch:
                translated.update(self._switch[thinking])
            elif "none" in self._levels and not thinking:
                effort = level = "none"
            elif "none" in self._levels and level is None and self._is_off_by_default:
                translated.update(self._levels[self._nearest("medium")])
        is_switched_off = level == "none" and thinking is False and bool(self._switch)
        if effort is not None and level is not None and not is_switched_off:
            translated.update(self._for_effort(effort, level, noted))
        return {**translated, **others}

    def _for_effort(self, effort: str, level: str, noted: set[str]) -> Fields:
        if name := self._printed_name:
            # The template takes any word. The lowest that every such model knows is "low".
            if level == "none":
                noted.add(notes.EFFORT_CHANGED)
                return {name: "low"}
            return {name: effort}
        if not self._levels:
            return {_EFFORT: effort}
        if level not in _LEVELS:
            # The template may have a word of its own.
            if self._renderer.has_string(effort) and self._render({_EFFORT: effort}):
                return {_EFFORT: effort}
            noted.add(notes.EFFORT_UNKNOWN)
            return {}
        if level not in self._levels:
            noted.add(notes.EFFORT_CHANGED)
        return self._levels[self._nearest(level)]

    def _nearest(self, level: str) -> str:
        """Return the nearest level that the template knows. Of two, it is the higher."""
        wanted = _LEVELS.index(level)
        known = [each for each in reversed(_LEVELS) if each in self._levels]
        return min(known, key=lambda each: abs(_LEVELS.index(each) - wanted))

    @cached_property
    def _switch(self) -> dict[bool, Fields]:
        """The variables that turn reasoning on and off. It is empty if there are none."""
        if self._renderer.reads(_THINKING):
            return {True: {_THINKING: True}, False: {_THINKING: False}}
        for name, on, off in _SWITCHES:
            texts = [self._renderer.probe([probes.USER], [], {name: value}) for value in (on, off)]
            if all(texts) and texts[0] != texts[1]:
                return {True: {name: on}, False: {name: off}}
        return {}

    @cached_property
    def _printed_name(self) -> str | None:
        """The variable for the effort, if the template prints whatever word that holds."""
        for name in _EFFORT_NAMES:
            if _NONSENSE in self._render({name: _NONSENSE}).lower():
                return name
        return None

    @cached_property
    def _levels(self) -> dict[str, Fields]:
        """The variables that select each level that the template knows."""
        if self._printed_name:
            return {}
        for name in _EFFORT_NAMES:
            if levels := self._levels_of(name):
                return levels
        # A template may instead have a flag, such as `low_effort`, that lowers its default.
        default = self._render({})
        flags: dict[str, Fields] = {level: {f"{level}_effort": True} for level in _LEVELS}
        levels = {level: flag for level, flag in flags.items() if self._render(flag) != default}
        return {"high": {}, **levels} if levels else {}

    def _levels_of(self, name: str) -> dict[str, Fields]:
        for_nonsense = self._render({name: _NONSENSE})
        levels: dict[str, Fields] = {}
        defaults: dict[str, Fields] = {}  # named in the template, but rendered as nonsense is
        for word in (_NO_THINKING, *_LEVELS):
            text = self._render({name: word})
            level = "none" if word == _NO_THINKING else word
            if text and text != for_nonsense:
                levels[level] = {name: word}
            elif text and level != "none" and self._renderer.has_string(word):
                defaults[level] = {name: word}
        if levels.keys() <= {"none"} and for_nonsense:
            return {}
        if for_nonsense:
            # The template falls back on a level of its own. If it has no name, it is taken to be
            # the middle one.
            return {**(defaults or {"medium": {name: "medium"}}), **levels}
        return levels

    @cached_property
    def _is_off_by_default(self) -> bool:
        return self._render({}) == self._render(self._levels["none"])

    def _render(self, variables: Fields) -> str:
        """Return a probe's text with reasoning on, since only then may the effort be shown."""
        on = self._switch.get(True, {})
        return self._renderer.probe([probes.USER], [], {**on, **variables})

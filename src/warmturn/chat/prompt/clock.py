"""Decides which date a template is given. Many print it near the start of every prompt."""

from collections.abc import Callable

from warmturn.chat import probes
from warmturn.chat.prompt.compiled import strftime_now
from warmturn.chat.prompt.fields import Fields
from warmturn.chat.prompt.renderer import FIXED_DATE, Renderer

# A stable prompt says that the date is not known, which is never false. Only a template that
# calculates with the date is given one, `FIXED_DATE`.
_UNKNOWN = "unknown"


class Clock:
    """Owns what probes showed of how one template uses the date."""

    def __init__(self, renderer: Renderer, stable: bool) -> None:
        self._renderer = renderer
        self._formats: set[str] = set()
        self.variables: Fields = {}  # for the template
        with_date = self._probe(self._record_format)
        # Each text that a probe has for the date, which must not reach a real prompt.
        self.probe_dates = [FIXED_DATE.strftime(date_format) for date_format in self._formats]
        if not stable:
            return
        expected = with_date
        for date_format in sorted(self._formats, key=len, reverse=True):
            expected = expected.replace(FIXED_DATE.strftime(date_format), _UNKNOWN)
        only_prints_it = self._probe(_unknown) == expected
        self.variables = {"strftime_now": _unknown if only_prints_it else FIXED_DATE.strftime}
        self._formats = set()

    def dates(self) -> tuple[str, ...]:
        """Return each text that the template now gets for the date, unless that never changes."""
        return tuple(strftime_now(date_format) for date_format in self._formats)

    def _record_format(self, date_format: str) -> str:
        self._formats.add(date_format)
        return FIXED_DATE.strftime(date_format)

    def _probe(self, now: Callable[[str], str]) -> str:
        variables = {"strftime_now": now}
        bare = self._renderer.probe([probes.USER], [], variables)
        return bare + self._renderer.probe([probes.SYSTEM, probes.USER], [probes.TOOL], variables)


def _unknown(date_format: str) -> str:
    return _UNKNOWN

"""Validates a request's history, but not again the entries that an earlier request had."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeVar

from pydantic import BaseModel

from warmturn.api.options import validate
from warmturn.chat.memo import Memo, exact_bytes, measure
from warmturn.errors import RequestError

_MIN_ENTRIES = 8  # a shorter history is validated as quickly as it is found
_ENTRY_BYTES = 256  # for an entry's place in the table
# A larger entry usually holds an image. It is validated as quickly as it is found, and a history of
# them would push every other out of the memo.
_MAX_ENTRY_BYTES = 64 << 10

_Model = TypeVar("_Model", bound=BaseModel)


@dataclass(frozen=True, eq=False)
class _Batch:
    """The entries that one request was the first to send. They are measured together."""

    nbytes: int


def validate_history(model: type[_Model], data: Any, field: str, memo: Memo) -> _Model:
    """As `validate`, for parsed JSON whose `field` is a list of entries that are valid one by one.

    The caller must have checked the length of that list. Requests share the validated entries, so
    nothing may change one.
    """
    entries = data.get(field) if isinstance(data, dict) else None
    if memo.store is None or not isinstance(entries, list) or len(entries) < _MIN_ENTRIES:
        return validate(model, data)
    keys = list(map(exact_bytes, entries))
    if None in keys:
        return validate(model, data)
    # Claude Code's first line varies, and a proxy may make a message of it.
    work = memo.open(f"entries of {model.model_fields[field].annotation}", [*map(hash, keys[1:])])
    earlier = work.get("entries") or {}
    # The last entry is always validated, because the list may not be empty.
    known = {key: earlier[key] for key in keys[:-1] if key in earlier}
    new = {key: entry for key, entry in zip(keys, entries, strict=True) if key not in known}
    new[keys[-1]] = entries[-1]
    try:
        request = validate(model, data | {field: list(new.values())})
    except RequestError:
        return validate(model, data)  # for an error that has the entry's place in the whole list
    validated = getattr(request, field)
    for entry in validated:
        entry_type: type = type(entry)
        for name in _cached_properties(entry_type):
            getattr(entry, name)  # so that its value is measured too
    fresh = dict(zip(new, validated, strict=True))
    kept = {key: entry for key, entry in fresh.items() if len(key or b"") <= _MAX_ENTRY_BYTES}
    batch = _Batch(measure([*kept, *kept.values()]) + _ENTRY_BYTES * len(kept))
    known.update((key, (entry, batch)) for key, entry in kept.items())
    batches = {batch for _, batch in known.values()}
    work.put("entries", known, sum(batch.nbytes for batch in batches))
    work.keep()
    whole = [fresh[key] if key in fresh else known[key][0] for key in keys]
    return request.model_copy(update={field: whole})


@cache
def _cached_properties(model: type) -> list[str]:
    """Return the names of the properties in which an entry keeps what has been read from it."""
    members = (member for base in model.__mro__ for member in vars(base).items())
    return [name for name, value in members if isinstance(value, cached_property)]

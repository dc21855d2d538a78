"""Reads WEKA, Mooncake and recorded traces, and tells them apart by their fields."""

import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from io import BytesIO
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct, field

from warmturn.errors import ConfigError
from warmturn.recording import VERSION, Count, Entry, Header, Positive, Seconds
from warmturn.request import Hints, Mark
from warmturn.sim.files import texts
from warmturn.sim.trace import Live, Trace, Turn, runs_of
from warmturn.spec import Tokens

T = TypeVar("T")
_SMALL = 2**24  # ids below this stand for themselves
_LONGEST = 2**24  # tokens in a reply, or in a recorded request
_MOONCAKE_BLOCKS = (512, 256, 128, 64, 32, 16, 1024, 2048)

Length = Annotated[int, Meta(ge=0, le=_LONGEST)]


class _WekaRequest(Struct):
    t: Seconds
    out: Length | None = None
    hash_ids: list[int] | None = None
    stop: str | None = None
    # A sub-agent has these instead.
    requests: list["_WekaRequest"] = field(default_factory=list)
    tool_tokens: Count | None = None
    system_tokens: Count | None = None


class _Weka(Struct):
    requests: list[_WekaRequest]
    block_size: Annotated[int, Meta(ge=1, le=2**16)] = 64
    hash_id_scope: Literal["local", "global"] = "local"
    tool_tokens: Count | None = None
    system_tokens: Count | None = None


class _Mooncake(Struct):
    timestamp: Seconds  # milliseconds
    input_length: Positive
    output_length: Length
    hash_ids: list[int]


class _Versioned(Struct):
    warmturn_trace: int | None = None


class _Item(NamedTuple):
    """A JSON value, and where it begins."""

    file: str
    line: int
    text: bytes

    def error(self, reason: object, offset: int = 0) -> ConfigError:
        line = self.line + self.text.count(b"\n", 0, offset)
        return ConfigError(f"{self.file}, line {line}: {reason}")

    def decode(self, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(self.text, type=kind, strict=False)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            byte = re.search(r"\(byte (\d+)\)", str(error))
            cut = len(self.text.rstrip()) if "truncated" in str(error) else 0
            raise self.error(error, int(byte[1]) if byte else cut) from error


class _Ids(dict[int, int]):
    """Numbers the block ids of one scope, which may be hashes of any size."""

    def units(self, ids: list[int]) -> Tokens:
        with suppress(OverflowError):
            units = np.frombuffer(array("I", ids), np.uint32)
            if units.max() < _SMALL:
                return units.view(np.int32)
        small = (i if 0 <= i < _SMALL else self.setdefault(i, _SMALL + len(self)) for i in ids)
        return np.fromiter(small, np.int32)


def read_traces(
    paths: Sequence[Path], progress: Callable[[], object] = lambda: None
) -> list[Trace]:
    """A trace for each WEKA session and each other file, in order of their files' names."""
    traces: list[Trace] = []
    shared = _Ids()
    for path in paths:
        found: list[Trace] = []
        for name, text in texts(path):
            found += parse(name, text, f"{len(traces) + len(found)}", shared)
            progress()
        if not found:
            raise ConfigError(f"{path} holds no traces")
        traces += sorted(found, key=lambda trace: trace.name)
    return traces


def parse(name: str, text: bytes, scope: str, shared: _Ids | None = None) -> list[Trace]:
    """The traces in one file. Those of different `scope` share no ids, unless they say so."""
    shared = _Ids() if shared is None else shared
    items = list(_items(name, text))
    if not items:
        return []
    fields = items[0].decode(dict[str, Raw])
    if "warmturn_trace" in fields:
        return [_recorded(name, items, scope)]
    if "requests" in fields:
        return [_weka(item, f"{scope}.{n}", shared) for n, item in enumerate(items)]
    if fields.keys() & set(_Mooncake.__struct_fields__):
        return [_mooncake(name, items, scope)]
    raise items[0].error("not a WEKA trace, a Mooncake trace or one that `serve` recorded")


def _items(name: str, text: bytes) -> Iterator[_Item]:
    """The values of a file: one on each line, one over many lines, or those of an array."""
    if b"\n" not in text:
        text = text.replace(b"\r", b"\n")
    if re.match(rb"\s*\[", text):
        at, line = 0, 1
        for raw in _Item(name, 1, text).decode(list[Raw]):
            found = text.index(bytes(raw), at)
            at, line = found + len(raw), line + text.count(b"\n", at, found)
            yield _Item(name, line, bytes(raw))
            line += text.count(b"\n", found, at)
    elif re.match(rb'\s*\{[^\n]*\n\s*"', text):
        yield _Item(name, 1, text)
    else:
        for number, content in enumerate(BytesIO(text), 1):
            if content := content.removeprefix(b"\xef\xbb\xbf").strip():
                yield _Item(name, number, content)


def _weka(item: _Item, scope: str, shared: _Ids) -> Trace:
    session = item.decode(_Weka)
    salt, ids = (scope, _Ids()) if session.hash_id_scope == "local" else ("", shared)

    def turns(agent: _Weka | _WekaRequest, start: float) -> Iterator[Turn]:
        tools, hints = agent.tool_tokens or 0, Hints(subagent=agent is not session)
        ends = {end // session.block_size for end in (tools, tools + (agent.system_tokens or 0))}
        anchors = [Mark(end, anchor=True) for end in sorted(ends - {0})]
        for request in agent.requests:
            time = start + request.t
            if blocks := request.hash_ids:
                marks = tuple(mark for mark in anchors if mark.position <= len(blocks))
                runs, reply = runs_of(ids.units(blocks)), request.out or 0
                yield Turn(time, runs, len(blocks), reply, request.stop or "", salt, marks, hints)
            yield from turns(request, time)  # a sub-agent's times count from its own start

    return Trace(item.file, session.block_size, list(turns(session, 0.0)))


def _mooncake(name: str, items: list[_Item], scope: str) -> Trace:
    rows = [item.decode(_Mooncake) for item in items]

    def fits(row: _Mooncake, block: int) -> bool:
        return abs(row.input_length - block * len(row.hash_ids)) < block

    block = max(_MOONCAKE_BLOCKS, key=lambda block: sum(fits(row, block) for row in rows))
    start, ids, turns = min(row.timestamp for row in rows), _Ids(), []
    for item, row in zip(items, rows, strict=True):
        if not fits(row, block):
            count = len(row.hash_ids)
            raise item.error(f"{row.input_length} tokens are not {count} blocks of {block}")
        if whole := row.hash_ids[: row.input_length // block]:
            time, runs = (row.timestamp - start) / 1000, runs_of(ids.units(whole))
            turns.append(Turn(time, runs, len(whole), row.output_length, "stop", scope))
    return Trace(name, block, turns)


def _recorded(name: str, items: list[_Item], scope: str) -> Trace:
    headers: list[Header] = []
    entries: list[tuple[float, Entry]] = []
    lengths: dict[str, int] = {}
    for item in items:
        version = item.decode(_Versioned).warmturn_trace
        if version is not None or not headers:
            if version != VERSION:
                raise item.error(f"this trace is of version {version}; warmturn reads {VERSION}")
            headers.append(item.decode(Header))
            continue
        entry = item.decode(Entry)
        total = sum(used for _, used in entry.runs)
        if not max(entry.prompt, entry.reached) <= total <= _LONGEST:
            raise item.error(f"its runs of {total} tokens do not fit its other lengths")
        entries.append((headers[-1].started - headers[0].started, entry))
        for run, used in entry.runs:
            lengths[run] = max(used, lengths.get(run, 0))
    if sum(lengths.values()) >= 2**31:
        raise ConfigError(f"{name} holds more than {2**31} different tokens: split it")
    firsts = dict(zip(lengths, accumulate(lengths.values(), initial=0), strict=False))
    turns = []
    for start, entry in entries:
        runs = np.array([(firsts[run], used) for run, used in entry.runs], np.int32)
        reply = int(runs[:, 1].sum()) - entry.prompt
        marks = tuple(Mark(*mark) for mark in entry.marks if 0 < mark[0] <= entry.prompt)
        hints = Hints(entry.session, entry.subagent)
        live = Live(start + entry.ended, entry.cached, entry.reached, entry.kept)
        time = start + entry.arrived
        turns.append(Turn(time, runs, entry.prompt, reply, entry.stop, scope, marks, hints, live))
    return Trace(name, 1, turns, headers[-1])

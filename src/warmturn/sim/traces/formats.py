"""Reads WEKA, Mooncake and recorded traces, and tells them apart by their fields.

Each object is checked before the next is read, so a bad file is refused at its first bad line.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate, chain
from pathlib import Path
from typing import Annotated, Literal, get_args

import numpy as np
from msgspec import Meta, Raw, Struct, field

from warmturn.core.request import Hints, Mark
from warmturn.core.spec import DType, Tokens
from warmturn.errors import ConfigError
from warmturn.settings import POLICIES
from warmturn.sim.traces import limits
from warmturn.sim.traces.files import Text, texts
from warmturn.sim.traces.limits import Allowances, LimitError
from warmturn.sim.traces.objects import Item, items
from warmturn.sim.traces.trace import Live, Trace, Turn, runs_of
from warmturn.telemetry.trace_format import LATEST, VERSION, Count, Entry, Header, Seconds

_SMALL = 2**24  # ids below this stand for themselves
_MOONCAKE_BLOCKS = (512, 256, 128, 64, 32, 16, 1024, 2048)

_ReplyLength = Annotated[int, Meta(ge=0, le=limits.REPLY_TOKENS)]


class _WekaRequest(Struct):
    t: Seconds
    out: _ReplyLength | None = None
    hash_ids: list[int] | None = None
    stop: str | None = None
    # A sub-agent has these instead.
    requests: list["_WekaRequest"] = field(default_factory=list)
    tool_tokens: Count | None = None
    system_tokens: Count | None = None


class _Weka(Struct):
    requests: list[_WekaRequest]
    block_size: Annotated[int, Meta(ge=1, le=limits.BLOCK_TOKENS)] = 64
    hash_id_scope: Literal["local", "global"] = "local"
    tool_tokens: Count | None = None
    system_tokens: Count | None = None


class _Mooncake(Struct):
    timestamp: Annotated[float, Meta(ge=0, le=1000 * LATEST)]  # milliseconds
    input_length: Annotated[int, Meta(ge=1, le=limits.PROMPT_TOKENS)]
    output_length: _ReplyLength
    hash_ids: list[int]


class _Signs(Struct):
    """The fields that tell the formats apart. One that is absent is empty."""

    warmturn_trace: Raw = Raw()
    requests: Raw = Raw()
    timestamp: Raw = Raw()
    input_length: Raw = Raw()
    output_length: Raw = Raw()
    hash_ids: Raw = Raw()


class _Versioned(Struct):
    warmturn_trace: Count | None = None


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
    shared, allowances = _Ids(), Allowances()
    for path in paths:
        found: list[Trace] = []
        for text in texts(path, allowances):
            found += _read(text, f"{len(traces) + len(found)}", shared, allowances)
            progress()
        if not found:
            raise ConfigError(f"{path} holds no traces")
        traces += sorted(found, key=lambda trace: trace.name)
    return traces


def parse(name: str, text: bytes, scope: str) -> list[Trace]:
    """The traces in a text that is in memory. Those of different `scope` share no ids."""
    return _read(Text(name, iter([text])), scope, _Ids(), Allowances())


def _read(text: Text, scope: str, shared: _Ids, allowances: Allowances) -> list[Trace]:
    rest = items(*text)
    if (first := next(rest, None)) is None:
        return []
    signs, every = first.decode(_Signs), chain([first], rest)
    if signs.warmturn_trace:
        return [_recorded(text.name, every, scope, allowances)]
    if signs.requests:
        return [_weka(item, f"{scope}.{n}", shared, allowances) for n, item in enumerate(every)]
    if signs.timestamp or signs.input_length or signs.output_length or signs.hash_ids:
        return [_mooncake(text.name, every, scope, allowances)]
    raise first.error("not a WEKA trace, a Mooncake trace or one that `serve` recorded")


@contextmanager
def _blaming(item: Item) -> Iterator[None]:
    try:
        yield
    except LimitError as error:
        raise item.error(error) from None


def _weka(item: Item, scope: str, shared: _Ids, allowances: Allowances) -> Trace:
    def turns(agent: _Weka | _WekaRequest, start: float, depth: int) -> Iterator[Turn]:
        if depth > limits.AGENT_DEPTH:
            raise LimitError(f"sub-agents are nested more than {limits.AGENT_DEPTH} deep")
        tools, hints = agent.tool_tokens or 0, Hints(subagent=agent is not session)
        ends = {end // session.block_size for end in (tools, tools + (agent.system_tokens or 0))}
        anchors = [Mark(end, anchor=True) for end in sorted(ends - {0})]
        for request in agent.requests:
            time = start + request.t
            if time > LATEST:
                raise LimitError(f"a sub-agent's request comes after {LATEST:,.0f} seconds")
            if blocks := request.hash_ids:
                _check_prompt(len(blocks) * session.block_size)
                allowances.blocks.take(len(blocks))
                marks = tuple(mark for mark in anchors if mark.position <= len(blocks))
                runs, reply = runs_of(ids.units(blocks)), request.out or 0
                yield Turn(time, runs, len(blocks), reply, request.stop or "", salt, marks, hints)
            if request.requests:  # a sub-agent's times count from its own start
                yield from turns(request, time, depth + 1)

    with _blaming(item):
        # Each request has one `t`. They are counted before they are decoded, which takes memory.
        allowances.requests.take(max(1, item.text.count(b'"t"')))
        session = item.decode(_Weka)
        salt, ids = (scope, _Ids()) if session.hash_id_scope == "local" else ("", shared)
        return Trace(item.file, session.block_size, list(turns(session, 0.0, 0)))


def _check_prompt(tokens: int) -> None:
    if tokens > limits.PROMPT_TOKENS:
        raise LimitError(f"a prompt of {tokens:,} tokens is longer than {limits.PROMPT_TOKENS:,}")


def _mooncake(name: str, lines: Iterable[Item], scope: str, allowances: Allowances) -> Trace:
    rows: list[_Mooncake] = []
    sizes = list(_MOONCAKE_BLOCKS)  # of a block: those that fit every row so far
    for item in lines:
        row = item.decode(_Mooncake)
        count = len(row.hash_ids)
        with _blaming(item):
            allowances.requests.take(1)
            allowances.blocks.take(count)
        fitting = [size for size in sizes if abs(row.input_length - size * count) < size]
        if not fitting:
            why = "the size that fits the requests before it" if rows else "or of any usual size"
            raise item.error(
                f"{row.input_length} tokens are not {count} blocks of {sizes[0]}, {why}"
            )
        sizes = fitting
        rows.append(row)
    block, start = sizes[0], min(row.timestamp for row in rows)
    ids, turns = _Ids(), []
    for row in rows:
        if whole := row.hash_ids[: row.input_length // block]:
            time, runs = (row.timestamp - start) / 1000, runs_of(ids.units(whole))
            turns.append(Turn(time, runs, len(whole), row.output_length, "stop", scope))
    return Trace(name, block, turns)


def _recorded(name: str, lines: Iterable[Item], scope: str, allowances: Allowances) -> Trace:
    headers: list[Header] = []
    entries: list[tuple[Header, Entry]] = []
    lengths: dict[str, int] = {}  # of each run
    different = 0  # tokens
    for item in lines:
        with _blaming(item):
            allowances.requests.take(1)
            version = item.decode(_Versioned).warmturn_trace
            if version is not None or not headers:
                headers.append(_header(item, version))
                continue
            entry = _entry(item, headers[-1])
            entries.append((headers[-1], entry))
            for run, used in entry.runs:
                known = lengths.get(run, 0)
                lengths[run] = max(used, known)
                different += lengths[run] - known
            if different > limits.RECORDED_TOKENS:
                raise LimitError(f"more than {limits.RECORDED_TOKENS:,} different tokens: split it")
    firsts = dict(zip(lengths, accumulate(lengths.values(), initial=0), strict=False))
    origin = min(header.started for header in headers)  # files may be joined in any order
    turns = []
    for header, entry in entries:
        start = header.started - origin
        runs = np.array([(firsts[run], used) for run, used in entry.runs], np.int32)
        reply = int(runs[:, 1].sum()) - entry.prompt
        marks = tuple(Mark(*mark) for mark in entry.marks if 0 < mark[0] <= entry.prompt)
        hints = Hints(entry.session, entry.subagent)
        live = Live(start + entry.ended, entry.cached, entry.reached, entry.kept)
        time = start + entry.arrived
        turns.append(Turn(time, runs, entry.prompt, reply, entry.stop, scope, marks, hints, live))
    return Trace(name, 1, turns, headers[-1])


def _header(item: Item, version: int | None) -> Header:
    if version != VERSION:
        raise item.error(f"this trace is of version {version}; warmturn reads {VERSION}")
    header = item.decode(Header)
    if header.policy not in POLICIES:
        raise item.error(f"its policy is not {' or '.join(POLICIES)}")
    if header.dtype not in ("auto", *get_args(DType)):
        raise item.error(f"its dtype is not auto, {', '.join(get_args(DType))}")
    return header


def _entry(item: Item, header: Header) -> Entry:
    entry = item.decode(Entry)
    total = sum(used for _, used in entry.runs)
    if total < max(entry.prompt, entry.reached):
        raise item.error(f"its runs of {total} tokens do not fit its other lengths")
    if (entry.cached or 0) > entry.prompt:
        raise item.error(f"{entry.cached} cached tokens are more than its prompt has")
    _check_prompt(entry.prompt)
    if (reply := total - entry.prompt) > limits.REPLY_TOKENS:
        raise LimitError(f"a reply of {reply:,} tokens is longer than {limits.REPLY_TOKENS:,}")
    if entry.prompt > limits.PREFILL_STEPS * header.step_tokens:
        raise LimitError(
            f"its prompt takes more than {limits.PREFILL_STEPS:,} steps "
            f"of {header.step_tokens} tokens"
        )
    return entry

"""Reads WEKA, Mooncake and recorded traces, and tells them apart by their fields.

Each JSON object is checked before the next is read, so a bad file is refused at its first bad line.

A `scope` is a string that is unique to one file or session. It becomes the salt of the prompts, so
that equal ids in unrelated traces do not hit each other.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, zip_longest
from pathlib import Path
from typing import Annotated, Literal, get_args

import numpy as np
from msgspec import Meta, Raw, Struct, field

from warmturn.core.request import Hints, Mark
from warmturn.core.spec import DType, Tokens
from warmturn.errors import ConfigError
from warmturn.settings import POLICIES, SCHEDULINGS
from warmturn.sim.traces import limits
from warmturn.sim.traces.files import Text, texts
from warmturn.sim.traces.limits import Allowances, LimitError
from warmturn.sim.traces.objects import JsonObject, items
from warmturn.sim.traces.trace import Recorded, Trace, Turn, runs_of
from warmturn.telemetry.trace_format import LATEST, VERSION, Count, Entry, Header, Seconds

_SMALL_ID_LIMIT = 2**24
_INSTANT = 1e-3  # seconds, and more than any rounding error in a time
# A Mooncake trace does not state its block size. The first of these that fits all rows is taken.
_MOONCAKE_BLOCK_SIZES = (512, 256, 128, 64, 32, 16, 1024, 2048)

_ReplyLength = Annotated[int, Meta(ge=0, le=limits.REPLY_TOKENS)]


class _WekaRequest(Struct):
    """A request in a WEKA session, or a sub-agent with requests of its own."""

    t: Seconds  # since the start of its session or sub-agent
    out: _ReplyLength | None = None
    hash_ids: list[int] | None = None
    stop: str | None = None
    api_time: float | None = None  # the seconds to the end of its reply
    # A sub-agent has these three fields instead of the four above.
    requests: list["_WekaRequest"] = field(default_factory=list)
    tool_tokens: Count | None = None
    system_tokens: Count | None = None


class _WekaSession(Struct):
    requests: list[_WekaRequest]
    block_size: Annotated[int, Meta(ge=1, le=limits.BLOCK_TOKENS)] = 64
    hash_id_scope: Literal["local", "global"] = "local"  # "global" ids hold across sessions
    tool_tokens: Count | None = None
    system_tokens: Count | None = None


class _MooncakeRow(Struct):
    timestamp: Annotated[float, Meta(ge=0, le=1000 * LATEST)]  # milliseconds
    input_length: Annotated[int, Meta(ge=1, le=limits.PROMPT_TOKENS)]
    output_length: _ReplyLength
    hash_ids: list[int]


class _FormatFields(Struct):
    """The fields that tell the formats apart, left undecoded. An absent field is empty."""

    warmturn_trace: Raw = Raw()
    requests: Raw = Raw()
    timestamp: Raw = Raw()
    input_length: Raw = Raw()
    output_length: Raw = Raw()
    hash_ids: Raw = Raw()


class _VersionField(Struct):
    """The field that a recording's header has, and its entries lack."""

    warmturn_trace: Count | None = None


class _BlockIds:
    """Maps the block ids of one scope, which may be hashes of any size, to units that fit an int32.

    A small id is its own unit, so that consecutive ids stay one run. This class owns the numbers
    that it has given to the other ids.
    """

    def __init__(self) -> None:
        self._large: dict[int, int] = {}

    def units(self, ids: list[int]) -> Tokens:
        # Usually every id is small, and they are converted without a loop in Python.
        with suppress(OverflowError):
            unsigned = np.frombuffer(array("I", ids), np.uint32)
            if unsigned.max() < _SMALL_ID_LIMIT:
                return unsigned.view(np.int32)
        return np.fromiter(map(self._unit, ids), np.int32)

    def _unit(self, block_id: int) -> int:
        if 0 <= block_id < _SMALL_ID_LIMIT:
            return block_id
        return self._large.setdefault(block_id, _SMALL_ID_LIMIT + len(self._large))


def read_traces(
    paths: Sequence[Path], progress: Callable[[], object] = lambda: None
) -> list[Trace]:
    """Return a trace for each WEKA session and for each file of another format.

    The traces of one path are in order of their files' names. `progress` is called after each file.
    """
    traces: list[Trace] = []
    global_ids = _BlockIds()
    allowances = Allowances()
    for path in paths:
        found: list[Trace] = []
        for text in texts(path, allowances):
            scope = str(len(traces) + len(found))
            found += _read_text(text, scope, global_ids, allowances)
            progress()
        if not found:
            raise ConfigError(f"{path} holds no traces")
        traces += sorted(found, key=lambda trace: trace.name)
    return traces


def parse(name: str, text: bytes, scope: str) -> list[Trace]:
    """Return the traces in a text that is in memory. Traces of different scopes share no ids."""
    return _read_text(Text(name, iter([text])), scope, _BlockIds(), Allowances())


def _read_text(
    text: Text, scope: str, global_ids: _BlockIds, allowances: Allowances
) -> list[Trace]:
    """Read one file, in the format that its first object shows."""
    remaining = items(text.name, text.chunks)
    first = next(remaining, None)
    if first is None:
        return []
    fields = first.decode(_FormatFields)
    objects = chain([first], remaining)
    if fields.warmturn_trace:
        return [_read_recording(text.name, objects, scope, allowances)]
    if fields.requests:
        return [
            _read_weka_session(session, f"{scope}.{index}", global_ids, allowances)
            for index, session in enumerate(objects)
        ]
    if fields.timestamp or fields.input_length or fields.output_length or fields.hash_ids:
        return [_read_mooncake(text.name, objects, scope, allowances)]
    raise first.error("not a WEKA trace, a Mooncake trace or one that `serve` recorded")


@contextmanager
def _reporting_limits(source: JsonObject) -> Iterator[None]:
    """Turn a LimitError into a ConfigError with the file and line of `source`."""
    try:
        yield
    except LimitError as error:
        raise source.error(error) from None


def _check_prompt(tokens: int) -> None:
    if tokens > limits.PROMPT_TOKENS:
        raise LimitError(f"a prompt of {tokens:,} tokens is longer than {limits.PROMPT_TOKENS:,}")


def _read_weka_session(
    source: JsonObject, scope: str, global_ids: _BlockIds, allowances: Allowances
) -> Trace:
    with _reporting_limits(source):
        # Decoding takes memory, so the requests are counted first, by their one `t` field each.
        allowances.requests.take(max(1, source.text.count(b'"t"')))
        session = source.decode(_WekaSession)
    block_size = session.block_size
    is_local = session.hash_id_scope == "local"
    salt = scope if is_local else ""
    block_ids = _BlockIds() if is_local else global_ids

    def turns(agent: _WekaSession | _WekaRequest, start: float, depth: int) -> Iterator[Turn]:
        """Yield the requests of an agent that starts at `start`, and those of its sub-agents."""
        if depth > limits.AGENT_DEPTH:
            raise LimitError(f"sub-agents are nested more than {limits.AGENT_DEPTH} deep")
        hints = Hints(subagent=depth > 0)
        anchors = _weka_anchors(agent, block_size)
        for request, took in zip(agent.requests, _weka_durations(agent), strict=True):
            time = start + request.t
            if time > LATEST:
                raise LimitError(f"a sub-agent's request comes after {LATEST:,.0f} seconds")
            if blocks := request.hash_ids:
                _check_prompt(len(blocks) * block_size)
                allowances.blocks.take(len(blocks))
                yield Turn(
                    time=time,
                    runs=runs_of(block_ids.units(blocks)),
                    length=len(blocks),
                    reply=request.out or 0,
                    stop=request.stop or "",
                    salt=salt,
                    marks=tuple(mark for mark in anchors if mark.position <= len(blocks)),
                    hints=hints,
                    session=scope,
                    took=took,
                )
            if request.requests:
                yield from turns(request, time, depth + 1)

    with _reporting_limits(source):
        return Trace(source.file, block_size, list(turns(session, 0.0, 0)))


def _weka_durations(agent: _WekaSession | _WekaRequest) -> list[float]:
    """Return how long each of an agent's requests took, or 0 where the trace does not say.

    Times are rounded, so a reply may seem to outlast what its agent did next. It is then cut short.
    """
    durations = []
    for request, following in zip_longest(agent.requests, agent.requests[1:]):
        room = following.t - request.t - _INSTANT if following else LATEST
        durations.append(max(0.0, min(request.api_time or 0.0, room)))
    return durations


def _weka_anchors(agent: _WekaSession | _WekaRequest, block_size: int) -> list[Mark]:
    """Return marks at the last whole block of an agent's tools, and of its system prompt."""
    tools_end = agent.tool_tokens or 0
    system_end = tools_end + (agent.system_tokens or 0)
    positions = {tools_end // block_size, system_end // block_size}
    return [Mark(position, anchor=True) for position in sorted(positions) if position > 0]


def _read_mooncake(
    name: str, lines: Iterable[JsonObject], scope: str, allowances: Allowances
) -> Trace:
    rows: list[_MooncakeRow] = []
    block_sizes = list(_MOONCAKE_BLOCK_SIZES)  # those that fit every row so far
    for line in lines:
        row = line.decode(_MooncakeRow)
        blocks = len(row.hash_ids)
        with _reporting_limits(line):
            allowances.requests.take(1)
            allowances.blocks.take(blocks)
        # A row may or may not have an id for its partial last block.
        fitting = [size for size in block_sizes if abs(row.input_length - size * blocks) < size]
        if not fitting:
            which = "the size that fits the requests before it" if rows else "or of any usual size"
            raise line.error(
                f"{row.input_length} tokens are not {blocks} blocks of {block_sizes[0]}, {which}"
            )
        block_sizes = fitting
        rows.append(row)

    block_size = block_sizes[0]
    start_ms = min(row.timestamp for row in rows)
    block_ids = _BlockIds()
    turns = []
    for row in rows:
        if whole_blocks := row.hash_ids[: row.input_length // block_size]:
            time = (row.timestamp - start_ms) / 1000
            runs = runs_of(block_ids.units(whole_blocks))
            turns.append(Turn(time, runs, len(whole_blocks), row.output_length, "stop", scope))
    return Trace(name, block_size, turns)


def _read_recording(
    name: str, lines: Iterable[JsonObject], scope: str, allowances: Allowances
) -> Trace:
    """Read a trace that `warmturn serve` recorded. It has a header for each start of the server."""
    headers: list[Header] = []
    entries: list[tuple[Header, Entry]] = []
    run_lengths: dict[str, int] = {}  # the most tokens that any entry uses of each named run
    distinct_tokens = 0  # the sum of those lengths
    for line in lines:
        with _reporting_limits(line):
            allowances.requests.take(1)
            version = line.decode(_VersionField).warmturn_trace
            if version is not None or not headers:
                headers.append(_decode_header(line, version))
                continue
            entry = _decode_entry(line, headers[-1])
            entries.append((headers[-1], entry))
            for run, used in entry.runs:
                known = run_lengths.get(run, 0)
                run_lengths[run] = max(used, known)
                distinct_tokens += run_lengths[run] - known
            if distinct_tokens > limits.RECORDED_TOKENS:
                raise LimitError(f"more than {limits.RECORDED_TOKENS:,} different tokens: split it")

    # Each named run gets its own range of units.
    first_units: dict[str, int] = {}
    next_unit = 0
    for run, length in run_lengths.items():
        first_units[run] = next_unit
        next_unit += length
    origin = min(header.started for header in headers)  # files may have been joined in any order
    turns = [
        _recorded_turn(entry, header.started - origin, first_units, scope)
        for header, entry in entries
    ]
    return Trace(name, 1, turns, headers[-1])


def _recorded_turn(entry: Entry, start: float, first_units: dict[str, int], scope: str) -> Turn:
    """Convert an entry whose server started `start` seconds into the trace."""
    runs = np.array([(first_units[run], used) for run, used in entry.runs], np.int32)
    marks = [
        Mark(position, anchor) for position, anchor in entry.marks if 0 < position <= entry.prompt
    ]
    return Turn(
        time=start + entry.arrived,
        runs=runs,
        length=entry.prompt,
        reply=int(runs[:, 1].sum()) - entry.prompt,
        stop=entry.stop,
        salt=scope,
        marks=tuple(marks),
        hints=Hints(entry.session, entry.subagent),
        recorded=Recorded(start + entry.ended, entry.cached, entry.reached, entry.kept),
        session=f"{scope}.{entry.session}" if entry.session else "",
        took=max(0.0, entry.ended - entry.arrived),
    )


def _decode_header(line: JsonObject, version: int | None) -> Header:
    if version != VERSION:
        raise line.error(f"this trace is of version {version}; warmturn reads {VERSION}")
    header = line.decode(Header)
    if header.policy not in POLICIES:
        raise line.error(f"its policy is not {' or '.join(POLICIES)}")
    if header.scheduling not in SCHEDULINGS:
        raise line.error(f"its scheduling is not {' or '.join(SCHEDULINGS)}")
    if header.dtype not in ("auto", *get_args(DType)):
        raise line.error(f"its dtype is not auto, {', '.join(get_args(DType))}")
    return header


def _decode_entry(line: JsonObject, header: Header) -> Entry:
    entry = line.decode(Entry)
    total = sum(used for _, used in entry.runs)
    if total < max(entry.prompt, entry.reached):
        raise line.error(f"its runs of {total} tokens do not fit its other lengths")
    if (entry.cached or 0) > entry.prompt:
        raise line.error(f"{entry.cached} cached tokens are more than its prompt has")
    _check_prompt(entry.prompt)
    reply = total - entry.prompt
    if reply > limits.REPLY_TOKENS:
        raise LimitError(f"a reply of {reply:,} tokens is longer than {limits.REPLY_TOKENS:,}")
    if entry.prompt > limits.PREFILL_STEPS * header.step_tokens:
        raise LimitError(
            f"its prompt takes more than {limits.PREFILL_STEPS:,} steps "
            f"of {header.step_tokens} tokens"
        )
    return entry

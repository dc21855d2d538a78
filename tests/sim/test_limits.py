"""A few bytes of a trace cannot make a command take much memory or loop for ever."""

import bz2
import gzip
import json
import lzma
import re
import tarfile
import tracemalloc
import zipfile
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import pytest
from typer.testing import CliRunner

from warmturn.bench.workload import Limits, Workload
from warmturn.cli import app
from warmturn.core.spec import Part, StateClass, StateSpec
from warmturn.errors import ConfigError
from warmturn.sim.machine import Shape
from warmturn.sim.replay import replay
from warmturn.sim.setup import Setup
from warmturn.sim.traces.files import zstd
from warmturn.sim.traces.formats import read_traces
from warmturn.sim.traces.prefixes import shared_prefixes
from warmturn.sim.traces.trace import merge

MIB = 2**20
ROW = {"timestamp": 0, "input_length": 512, "output_length": 1, "hash_ids": [0]}
HEADER = json.loads((Path(__file__).parent / "recorded_v1.jsonl").read_text().splitlines()[0])
ENTRY = {
    "arrived": 0,
    "ended": 1,
    "runs": [["a", 9]],
    "prompt": 8,
    "stop": "stop",
    "cached": 0,
    "reached": 8,
}
SHAPE = Shape("model", StateSpec((Part(0, "kv", StateClass.FULL, (64,), "float32"),)), 10**9, 10**5)


def lines(*values):
    """Return the values as JSON Lines."""
    return "".join(json.dumps(value) + "\n" for value in values).encode()


def session(block_size=64, **request):
    """Return a WEKA session with one request."""
    return {"block_size": block_size, "requests": [{"t": 0, "hash_ids": [1], **request}]}


def nested(depth, seconds=0):
    """Return a WEKA session whose one request lies inside `depth` sub-agents."""
    request = {"t": seconds, "hash_ids": [1]}
    for _ in range(depth):
        request = {"t": seconds, "requests": [request]}
    return {"requests": [request]}


def zipped(text, method=zipfile.ZIP_DEFLATED, names=("a.json",)):
    file = BytesIO()
    with zipfile.ZipFile(file, "w", method, compresslevel=1) as archive:
        for name in names:
            archive.writestr(name, text)
    return file.getvalue()


def tarred(text, names=("a.json",), kind=tarfile.REGTYPE):
    file = BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz", compresslevel=1) as archive:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size, member.type = len(text), kind
            archive.addfile(member, BytesIO(text))
    return file.getvalue()


@pytest.fixture
def load(tmp_path):
    def load(data):
        (tmp_path / "trace").write_bytes(data)
        return merge("trace", read_traces([tmp_path / "trace"]))

    return load


@contextmanager
def memory_below(size):
    """Assert that the block never has `size` bytes or more allocated."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


PACKINGS = {
    "gzip": gzip.compress,
    "xz": lambda text: lzma.compress(text, preset=0),
    "bzip2": lambda text: bz2.compress(text, 1),
    "zstd": zstd.compress,
    "tar": tarred,
    "zip": zipped,
    "bzip2 in a zip": lambda text: zipped(text, zipfile.ZIP_BZIP2),
    "zip in a gzip": lambda text: gzip.compress(zipped(text)),
    "utf-16": lambda text: gzip.compress(text.decode().encode("utf-16")),
}


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_bad_first_line_is_refused_before_the_rest_is_unpacked(load, packing):
    data = PACKINGS[packing](b"1\n" * 1000 + b"1" * 4 * MIB)
    with memory_below(2 * MIB), pytest.raises(ConfigError, match="line 1: "):
        load(data)


@pytest.mark.parametrize(
    ("start", "repeated", "line"),
    [
        (b"", b"1\n", 1),
        (b"", b"{}\n", 1),
        (b"", b"\0", 1),
        (b"[", b"1,", 1),
        (b"", b"[", 1),
        (b"", b'{"a":', 1),
        (b"\n" * 3 * MIB, b"x", 3 * MIB + 1),
        (b"[" + lines(ROW) + b",", b"{},", 2),
        (lines(ROW) + b'{"timestamp": 1, "hash_ids": [1,\n', lines(ROW), 2),
        (lines(ROW, ROW | {"input_length": 9999}), lines(ROW), 2),
        (lines(session(), session(), {}), lines(session()), 3),
        (lines(HEADER, ENTRY, ENTRY | {"prompt": 99}), lines(ENTRY), 3),
    ],
    ids=range(12),
)
def test_nothing_past_the_first_bad_line_is_held(load, start, repeated, line):
    data = gzip.compress(start + repeated * (3 * MIB // len(repeated)), 1)
    with memory_below(2 * MIB), pytest.raises(ConfigError, match=f"line {line}: "):
        load(data)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([ROW | {"timestamp": "nan"}], "`$.timestamp`"),
        ([ROW | {"timestamp": float("inf")}], "JSON is malformed"),
        ([ROW | {"output_length": 2**24}], "<= 1048576 - at `$.output_length`"),
        ([ROW | {"input_length": 2**30}], "<= 16777216 - at `$.input_length`"),
        ([session(t=1e13)], "`$.requests[0].t`"),
        ([session(t=-1)], "`$.requests[0].t`"),
        ([session(out=2**24)], "<= 1048576 - at `$.requests[0].out`"),
        ([session(2**16, hash_ids=[1] * 257)], "a prompt of 16,842,752 tokens"),
        ([session(0)], "`$.block_size`"),
        ([session() | {"hash_id_scope": "x" * 10**5}], "Invalid enum value"),
        ([nested(33)], "nested more than 32 deep"),
        ([nested(2, seconds=9e9)], "comes after 10,000,000,000 seconds"),
        ([HEADER | {"max_running": 2**31 - 1}], "`$.max_running`"),
        ([HEADER | {"page_tokens": 2**30}], "`$.page_tokens`"),
        ([HEADER | {"disk_cache": 10**400}], "`$.disk_cache`"),
        ([HEADER | {"policy": "oracle"}], "its policy is not"),
        ([HEADER | {"dtype": "int3"}], "its dtype is not"),
        ([HEADER, ENTRY | {"ended": 1e13}], "`$.ended`"),
        ([HEADER, ENTRY | {"cached": 9}], "9 cached tokens are more"),
        ([HEADER, ENTRY | {"runs": [["a", 2**24]]}], "a reply of 16,777,208 tokens"),
        ([HEADER, ENTRY | {"marks": [[1, True]] * (2**17 + 1)}], "`$.marks`"),
        (
            [HEADER | {"step_tokens": 1}, ENTRY | {"runs": [["a", 2**24]], "prompt": 2**24}],
            "more than 1,048,576 steps",
        ),
        (
            [HEADER, *(ENTRY | {"runs": [[f"{n}", 2**24]], "prompt": 2**24} for n in range(128))],
            "different tokens",
        ),
    ],
    ids=range(23),
)
def test_a_number_past_its_limit_is_refused_with_its_line(load, values, message):
    with pytest.raises(ConfigError, match=f"line {len(values)}: .*{re.escape(message)}") as caught:
        load(lines(*values))
    assert len(str(caught.value)) < 1000


NAMES = [f"{n}.json" for n in range(4)]
PADDED = lines(ROW) + b" " * 10**5


@pytest.mark.parametrize(
    ("limit", "data", "fitting", "message"),
    [
        ("OBJECT_BYTES", lines(ROW, ROW | {"note": "x" * 10**5}), 101_000, "line 2: a JSON object"),
        ("SPACE_BYTES", PADDED + lines(ROW), 101_000, "line 1: more than .* of white space"),
        ("UNPACKED_BYTES", gzip.compress(PADDED), 101_000, "when unpacked"),
        ("UNPACKED_BYTES", zipped(PADDED, names=NAMES), 404_000, "when unpacked"),
        ("UNPACKED_BYTES", tarred(PADDED, ["a.json", "notes.txt"]), 300_000, "when unpacked"),
        ("MEMBERS", zipped(lines(ROW), names=NAMES), 4, "2 archive members"),
        ("MEMBERS", tarred(lines(ROW), NAMES), 4, "2 archive members"),
        ("HELD_ZIP_BYTES", gzip.compress(zipped(lines(ROW))), 200, "a file of its own"),
        ("LAYERS", gzip.compress(gzip.compress(lines(ROW))), 2, "more than 1 layers"),
        ("REQUESTS", lines(*[ROW] * 4), 4, "line 3: the traces hold more than 2 requests"),
        ("REQUESTS", lines(nested(3)), 4, "line 1: the traces hold more than 2 requests"),
        ("REQUESTS", lines(HEADER, *[ENTRY] * 3), 4, "line 3: .* 2 requests"),
        ("REQUESTS", zipped(lines(ROW), names=NAMES), 4, "2.json, line 1: .* 2 requests"),
        ("BLOCKS", lines(*[session()] * 4), 4, "line 3: .* 2 block ids"),
    ],
    ids=range(14),
)
def test_a_file_fits_a_limit_and_not_half_of_it(load, monkeypatch, limit, data, fitting, message):
    monkeypatch.setattr(f"warmturn.sim.traces.limits.{limit}", fitting)
    assert load(data).turns
    monkeypatch.setattr(f"warmturn.sim.traces.limits.{limit}", fitting // 2)
    with pytest.raises(ConfigError, match=message):
        load(data)


@pytest.mark.parametrize("kind", [tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE])
def test_a_huge_tar_header_is_not_held(load, kind):
    data = tarred(b"a" * 16 * MIB, kind=kind)
    with (
        memory_below(4 * MIB),
        pytest.raises(ConfigError, match="a tar header is longer than 1 MiB"),
    ):
        load(data)


def test_a_members_name_cannot_steer_the_terminal(load):
    with pytest.raises(ConfigError, match=r"trace/\?\[2J.json, line 1"):
        load(zipped(b"1", names=["\x1b[2J.json"]))


def test_counting_shared_tokens_takes_memory_for_runs_and_not_for_tokens(load):
    length = 2**24
    entry = ENTRY | {"prompt": length, "reached": length}
    trace = load(lines(HEADER, *(entry | {"runs": [[name, length]]} for name in "abab")))
    with memory_below(4 * MIB):
        assert trace.reusable == 2 * (length - 1)
        assert shared_prefixes(trace.turns) == [(0, None), (0, None), (length, 0), (length, 1)]


def test_a_recorded_budget_is_not_allocated_past_the_limit(load):
    trace = load(lines(HEADER | {"device_cache": 2**50}, ENTRY))
    with memory_below(4 * MIB), pytest.raises(ConfigError, match="the most that is simulated"):
        replay(trace, SHAPE, Setup(trace.server.device_cache))


@pytest.mark.parametrize("serial", [True, False])
def test_the_clock_still_moves_at_the_latest_time(load, serial):
    requests = [{"t": time, "hash_ids": [1, 2, 3], "out": 9} for time in (0, 1e10 - 9, 1e10)]
    trace = load(lines({"requests": requests}))
    result = replay(trace, SHAPE, Setup(MIB, disk_cache=MIB, serial=serial))
    assert result.hits == [0, 192, 192]
    with pytest.raises(ConfigError, match="--spread must be at most"):
        merge("trace", [trace], spread=1e13)


def test_recordings_that_are_joined_out_of_order_have_no_negative_times(load):
    earlier = HEADER | {"started": HEADER["started"] - 500}
    assert [turn.time for turn in load(lines(HEADER, ENTRY, earlier, ENTRY)).turns] == [0, 500]


def test_bench_refuses_a_prompt_past_the_limit_unless_it_is_skipped(load):
    trace = load(lines(session(), session(hash_ids=[*range(257)])))
    with pytest.raises(ConfigError, match="16,842,752 tokens is longer"):
        Workload(trace, "ids", "", Limits(block_tokens=2**16))
    assert Workload(trace, "ids", "", Limits(block_tokens=2**16, max_prompt=2**16)).skipped == 1


def test_bench_does_not_set_out_to_wait_for_years(tmp_path):
    (tmp_path / "trace").write_bytes(lines(ROW, ROW | {"timestamp": 1e12}))
    # The URL names no server. That does not matter, since the trace's times are checked first.
    arguments = ["bench", "none://", str(tmp_path / "trace")]
    with pytest.raises(ConfigError, match="the most is 30: lower --time-scale"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)

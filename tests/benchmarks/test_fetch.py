"""The fetch command, on made-up traces and a loopback server."""

import gzip
import hashlib
import json
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from benchmarks import fetch
from benchmarks.workload import read_workload

WEKA_FILES = {
    f"trace_000{number}.json": json.dumps({"requests": [{"t": number, "hash_ids": [1, 2]}]})
    for number in (1, 3)
}
MOONCAKE = '{"timestamp": 0, "input_length": 512, "output_length": 1, "hash_ids": [0]}\n'


def sha256(*texts):
    return hashlib.sha256("".join(texts).encode()).hexdigest()


@pytest.fixture
def published(tmp_path, monkeypatch):
    """A folder of traces, served on loopback. The datasets' addresses point to that server."""
    folder = tmp_path / "published"
    folder.mkdir()
    others = {"trace_0002.json": "{}", "conversation_trace.jsonl": MOONCAKE}
    for name, text in (WEKA_FILES | others).items():
        (folder / name).write_text(text)
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        weka = fetch.Dataset("weka", address, tuple(WEKA_FILES), sha256(*WEKA_FILES.values()))
        mooncake = replace(fetch.MOONCAKE, address=address, sha256=sha256(MOONCAKE))
        monkeypatch.setattr(fetch, "DATASETS", (weka, mooncake))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield folder
        server.shutdown()
        thread.join()


@pytest.fixture
def traces(tmp_path):
    return tmp_path / "data" / "traces"


def run(traces, *arguments):
    fetch.main(["--dir", str(traces), *map(str, arguments)])


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_the_figures_use_355_sessions():
    assert len(set(fetch.WEKA.files)) == 355


def test_both_datasets_are_downloaded_once(published, traces):
    run(traces)
    assert contents(traces / "weka") == WEKA_FILES
    assert contents(traces / "mooncake") == {"conversation_trace.jsonl": MOONCAKE}
    assert len(read_workload(traces / "weka").trace.turns) == 2
    shutil.rmtree(published)
    run(traces)


def test_a_failed_download_leaves_nothing(published, traces):
    (published / "trace_0003.json").unlink()
    with pytest.raises(SystemExit, match=r"trace_0003\.json: HTTP 404"):
        run(traces)
    assert not list(traces.iterdir())


def test_other_contents_are_reported_and_fetched_again(published, traces):
    (published / "trace_0001.json").write_text("{}")
    with pytest.raises(SystemExit, match="other figures"):
        run(traces)
    (published / "trace_0001.json").write_text(WEKA_FILES["trace_0001.json"])
    run(traces)
    assert contents(traces / "weka") == WEKA_FILES


@pytest.mark.parametrize("packed", [False, True])
def test_the_sessions_are_picked_from_a_local_copy(published, traces, tmp_path, packed):
    source = published
    if packed:
        source = shutil.make_archive(tmp_path / "weka", "gztar", tmp_path, published.name)
    run(traces, "--weka", source)
    assert contents(traces / "weka") == WEKA_FILES
    assert not (traces / "mooncake").exists()


def test_a_single_local_file_may_have_any_name(published, traces, tmp_path):
    (tmp_path / "chat.gz").write_bytes(gzip.compress(MOONCAKE.encode()))
    run(traces, "--mooncake", tmp_path / "chat.gz")
    assert contents(traces / "mooncake") == {"conversation_trace.jsonl": MOONCAKE}


def test_a_local_copy_must_exist_and_be_whole(published, traces):
    with pytest.raises(SystemExit, match="cannot read"):
        run(traces, "--weka", published / "absent")
    with pytest.raises(SystemExit, match="lacks 1 of the files"):
        run(traces, "--weka", published / "trace_0001.json")

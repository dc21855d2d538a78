"""The engine's thread and its limits."""

import pytest
from rig import Waited, open_engine, words

from warmturn.errors import ConfigError, OverloadedError
from warmturn.settings import parse_size


def test_a_full_queue_refuses_all_of_a_batch_and_closing_ends_the_rest():
    engine = open_engine(max_running=1, max_queue=2)
    running, queued, *refused = (Waited(words(9, seed), 3000) for seed in range(4))
    engine.submit([running.request])
    assert running.started.wait(60)
    engine.submit([queued.request])
    with pytest.raises(OverloadedError, match="queue is full"):
        engine.submit([turn.request for turn in refused])
    engine.close()
    assert running.outcome.reason == queued.outcome.reason == "cancelled"
    assert [turn.outcome for turn in refused] == [None, None]
    with pytest.raises(OverloadedError, match="shutting down"):
        engine.submit([refused[0].request])


def test_a_bug_in_the_cache_stops_the_engine_and_answers_every_request():
    engine, turn = open_engine(), Waited(words(9, 1), 3)
    engine._loop.cache.advance = None
    engine.submit([turn.request])
    assert turn.ended.wait(60)
    assert "the engine has stopped" in str(turn.outcome)
    assert not engine.healthy
    engine.close()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device_cache": 1000}, "cannot hold one request"),
        ({"device_cache": 2**20, "max_context": 4000}, "fewer than max_context"),
        ({"max_context": 10**7}, "the model's is"),
        ({"step_tokens": 0}, "step_tokens must be at least 1"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        open_engine(**settings)


def test_a_cache_folder_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(ConfigError, match="cannot use the cache folder"):
        open_engine(disk_cache=None, cache_dir=tmp_path / "file")
    assert (tmp_path / "file").read_text() == "mine"


def test_sizes():
    sizes = {"0": 0, "4GiB": 4 << 30, "1.5 gib": 3 << 29, "500MB": 5 * 10**8, "12": 12, 7: 7}
    assert {text: parse_size(text) for text in sizes} == sizes
    for text in ("", "-1", "4 gigs", "1e9", "GiB", "1,5GiB"):
        with pytest.raises(ConfigError, match="is not a size"):
            parse_size(text)

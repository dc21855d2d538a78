"""Fixtures for both engines. `make test-engines` runs each engine's file in its own environment."""

import os
import sys
from pathlib import Path

import pytest

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1"}
sys.path.insert(0, str(Path(__file__).parent))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from chats import save_model

    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def checkpoint(tmp_path):
    """Return a model that the test may edit, too large for version 1's samples to cover."""
    from chats import save_model

    folder = tmp_path / "model"
    folder.mkdir()
    save_model(folder, weight_bytes=4 << 20)
    return folder


@pytest.fixture
def store(tmp_path):
    from stores import Redis

    store = Redis(tmp_path)
    yield store
    store.close()


@pytest.fixture(params=["disk", "remote"])
def tier(request, tmp_path):
    """Return a tier's name, and the options that enable that tier and no other."""
    options = {"cache_dir": str(tmp_path / "cache"), "disk_cache": "64MiB"}
    if request.param == "remote":
        options |= {"remote_cache": request.getfixturevalue("store").url, "disk_cache": 0}
    return request.param, options

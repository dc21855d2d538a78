"""`make test-engines` runs each engine's file in that engine's own environment."""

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


@pytest.fixture(params=["disk", "remote"])
def tier(request, tmp_path):
    """A tier's name, and the options that choose it alone."""
    from stores import Redis

    if request.param == "disk":
        yield "disk", {"cache_dir": str(tmp_path), "disk_cache": "64MiB"}
        return
    store = Redis(tmp_path)
    yield "remote", {"remote_cache": store.url, "disk_cache": 0}
    store.close()

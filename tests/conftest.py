import gc
import logging
import os
import sys

import pytest

# Test models are tiny and test processes many, so a second thread in each only gets in the way.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Some tests do ask for more threads than there are free cores. Those must not spin as they wait.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# By default Python looks for cycles after every 700 new objects, which is a few percent of a run.
gc.set_threshold(100_000, 20, 100)


@pytest.fixture(autouse=True, scope="module")
def frozen_libraries():
    """Keep each full collection from walking the libraries. Some commands thaw them again."""
    if not gc.get_freeze_count():
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def default_log_level():
    """A command that an earlier file ran in this process has turned on the lines of information."""
    logging.getLogger("warmturn").setLevel(logging.NOTSET)


@pytest.fixture(autouse=True, scope="module")
def released_ranks():
    """Open gloo groups hold many files, and their threads keep polling through all later tests."""
    yield
    if threaded_ranks := sys.modules.get("threaded_ranks"):
        threaded_ranks.release()


@pytest.fixture
def interpreter(monkeypatch):
    """Let Triton kernels run on the CPU, unless there is a GPU for them."""
    import torch
    from interpreter import interpret

    if not torch.cuda.is_available():
        interpret(monkeypatch)


def pytest_unconfigure():
    # Otherwise the last collection passes over Triton's objects, and it reports them as leaks.
    gc.unfreeze()

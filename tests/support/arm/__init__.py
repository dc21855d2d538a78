"""A pytest plug-in that puts the native kernels on an emulated Arm CPU: `-p arm --arm TARGET`.

Every `library.load()` then gives the cross-compiled kernels, so tests run on them unchanged.
"""

import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest


class Target(NamedTuple):
    compiler: str
    flag: str
    cpu: str  # qemu's. It has no more instructions than the flag allows.
    has_dot_products: bool


GCC = "aarch64-linux-gnu-gcc"
CLANG = "clang --target=aarch64-linux-gnu"
TARGETS = {
    # As on a Mac, with no OpenMP.
    "clang": Target(CLANG, "-march=armv8.2-a+dotprod", "neoverse-n1", has_dot_products=True),
    "gcc": Target(GCC, "-mcpu=neoverse-n1", "neoverse-n1", has_dot_products=True),
    "plain": Target(GCC, "-march=armv8-a", "cortex-a53", has_dot_products=False),
}
_EMULATOR = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--arm", choices=TARGETS, required=True, help="the Arm build to test")


def pytest_sessionstart(session):
    # These import torch, which has to wait until conftest.py has set its threads.
    from arm.emulator import Emulator
    from warmturn.ops.native import compiler, library

    config = session.config
    target = TARGETS[config.option.arm]
    scratch = tempfile.TemporaryDirectory()
    config.add_cleanup(scratch.cleanup)
    kernels, driver = Path(scratch.name) / "kernels.so", Path(scratch.name) / "driver"
    with patch.dict(os.environ, CC=target.compiler):
        command = compiler.find_command([target.flag])
    compiler.build_library(command, sorted(library._SOURCES.glob("*.c")), kernels)
    source = Path(__file__).parent / "driver.c"
    subprocess.run([GCC, "-O2", "-rdynamic", source, "-o", driver], check=True)
    emulator = config.stash[_EMULATOR] = Emulator(target.cpu, driver, kernels)
    config.add_cleanup(emulator.close)
    library.load = lambda target=None: emulator


def pytest_collection_modifyitems(items):
    """Drop the cases that are for torch's back ends, or for another of x86's instruction sets."""

    def is_for_this_cpu(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if item.path.parent.name == "ops" and not {"compiled", "backend"} & {*item.fixturenames}:
            return False
        return parameters.get("compiled", parameters.get("backend", "this CPU")) == "this CPU"

    items[:] = filter(is_for_this_cpu, items)


@pytest.fixture(autouse=True)
def arm_kernels(pytestconfig):
    emulator = pytestconfig.stash[_EMULATOR]
    before = emulator.calls
    yield emulator
    assert emulator.calls > before, "this test ran no Arm code"

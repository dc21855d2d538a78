"""Every Triton kernel compiles for every chip."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import warmturn

pytest.importorskip("triton")
import compiling


def launched_kernels():
    """The kernels that the source names as a launch's first argument."""
    sources = Path(warmturn.__file__).parent.glob("ops/**/*.py")
    text = "".join(path.read_text() for path in sources)
    kernels = set(re.findall(r"@triton\.jit\b[^@]*?\ndef (\w+)", text))
    return kernels & set(re.findall(r"launch\(\s*(?:\w+\.)?(\w+)", text))


@pytest.mark.slow
def test_every_kernel_compiles_for_every_chip(tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, compiling.__file__]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    compiled = {tuple(line.split()[:2]) for line in done.stdout.splitlines()}
    kernels = launched_kernels()
    assert len(kernels) >= 4
    assert {(chip, kernel) for chip in compiling.CHIPS for kernel in kernels} <= compiled

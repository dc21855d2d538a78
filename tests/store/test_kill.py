"""A process that is killed in the middle of a write leaves an older whole state."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from rig import Rig, words

VICTIM = """
import os, signal, sys
from pathlib import Path
from rig import Rig, words

rig = Rig(folder=Path(sys.argv[1]), save_delay=0)
rig.ask(words(40, 1), new=1)
rig.settle()
renames = []

def die_at_the_second_file(partial, path, replace=Path.replace):
    if renames:
        os.truncate(partial, partial.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)
    renames.append(replace(partial, path))

Path.replace = die_at_the_second_file
rig.ask(words(40, 1) + words(40, 2), new=1)
rig.settle()
"""


@pytest.mark.slow
def test_sigkill_during_a_write(tmp_path):
    command = [sys.executable, "-c", VICTIM, str(tmp_path)]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1] / "support", timeout=120, check=False
    )
    assert done.returncode == -signal.SIGKILL
    assert list(tmp_path.rglob("*.partial"))
    rig = Rig(folder=tmp_path)
    assert not list(tmp_path.rglob("*.partial"))
    assert rig.ask(words(40, 1) + words(40, 2)).reuse.restored == {"disk": 40}

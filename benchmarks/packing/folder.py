"""The size of a real server's cache folder, over the raw size of the state in it."""

import shlex
import tempfile
from pathlib import Path

from benchmarks.common.servers import serving, warmturn_command
from warmturn.core.spec import Tokens
from warmturn.store import inventory

TURNS = 8
REPLY_TOKENS = 8
BLOCK_BYTES = 512  # the unit of `st_blocks`


def report(model: Path, history: Tokens) -> None:
    """Send a history in several turns, stop the server, and measure what it saved."""
    with tempfile.TemporaryDirectory() as name:
        command = warmturn_command("--pack", "disk").replace("{dir}", shlex.quote(name))
        with serving(command, model) as server:
            for turn in range(1, TURNS + 1):
                prompt = history[: len(history) * turn // TURNS].tolist()
                body = {"model": server.model_name, "prompt": prompt, "max_tokens": REPLY_TOKENS}
                server.http.post("/v1/completions", json=body | {"seed": 0}).raise_for_status()
            server.stop()
        [model_folder] = inventory.models(Path(name))
        files = list(inventory.objects(model_folder, thorough=True))
        assert all(file.record for file in files)
        raw = sum(file.record.nbytes for file in files if file.record)
        stored = sum(file.size for file in files)
        allocated = sum(file.path.stat().st_blocks * BLOCK_BYTES for file in files)
    print(f"{len(files)} files hold {raw:,} bytes of raw state")
    print(f"their sizes are {stored / raw:.3f} of that, and their blocks {allocated / raw:.3f}")

"""Play the same agent sessions against warmturn and llama.cpp, one after the other.

MODEL is a Hugging Face folder that also holds the same weights as `model.gguf`. The player is
`agent_sessions.py`, which starts a server, plays its sessions and prints totals as JSON.
"""

import argparse
import json
import shlex
import sys
from pathlib import Path

from peak import run_watched

from warmturn.settings import format_size, parse_size

OVERHEAD = parse_size("1.5GiB")


def play(player: Path, model: Path, name: str, serve: str) -> dict[str, float]:
    output, peak = run_watched([sys.executable, str(player), str(model), "--serve", serve])
    print(f"{name}\n{output}", flush=True)
    return json.loads(output.splitlines()[-1]) | {"peak": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--player", type=Path, required=True, help="agent_sessions.py")
    parser.add_argument("--llama-server", type=Path, required=True, help="a native build")
    parser.add_argument("--device-cache", help="warmturn's budget; giving one checks its memory")
    args = parser.parse_args()

    ours = f"{shlex.quote(sys.executable)} -m warmturn serve {{model}} --cache-dir {{dir}}"
    if args.device_cache:
        ours += f" --device-cache {args.device_cache}"
    theirs = f"{shlex.quote(str(args.llama_server))} -m {{model}}/model.gguf -np 1 --offline"
    results = {
        name: play(args.player, args.model, name, f"{serve} --host 127.0.0.1 --port {{port}}")
        for name, serve in (("warmturn", ours), ("llama.cpp", theirs))
    }

    print(f"{'':12}{'avoidable':>10}{'seconds':>9}{'peak memory':>13}")
    for name, row in results.items():
        print(f"{name:12}{row['avoidable']:10}{row['seconds']:9.1f}{format_size(row['peak']):>13}")
    print(f"time ratio: {results['warmturn']['seconds'] / results['llama.cpp']['seconds']:.2f}")
    if args.device_cache:
        weights = sum(file.stat().st_size for file in args.model.glob("*.safetensors"))
        allowed = weights + parse_size(args.device_cache) + OVERHEAD
        print(f"weights, cache budget and {format_size(OVERHEAD)}: {format_size(allowed)}")


if __name__ == "__main__":
    main()

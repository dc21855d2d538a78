"""Compare warmturn with llama.cpp when both serve the same GGUF file.

    python -m benchmarks.same_file data/models/qwen35-moe/q4.gguf --depth 16000

Both servers run at once and are timed in turns, at the client. Each rate is a median over prompts
of 512 new tokens with replies of 64. The file's folder must also have the model's tokenizer.json.
"""

import random
import time
from pathlib import Path
from statistics import median

import torch

from benchmarks.common import paths
from benchmarks.common.cli import argument_parser, table_head, table_row
from benchmarks.common.client import Client, Vocabulary
from benchmarks.common.servers import serving, warmturn_command
from benchmarks.llama import Llama
from benchmarks.rates import PROMPT_TOKENS, REPLY_TOKENS

_SPARE_CONTEXT = 1024  # beyond the history, for a prompt and its reply


def show(name: str, ours: float, peer: float, digits: int = 1) -> None:
    cells = [name, f"{ours:,.{digits}f}", f"{peer:,.{digits}f}", f"{ours / peer:.2f}"]
    print(table_row(cells), flush=True)


def show_rates(ours: Client, peer: Client, history: list[int], rounds: int) -> None:
    pairs = [
        [c.generate(history + c.prompt(PROMPT_TOKENS), REPLY_TOKENS) for c in (ours, peer)]
        for _ in range(rounds)
    ]
    our_replies, peer_replies = zip(*pairs, strict=True)
    where = f" at depth {len(history):,}" if history else ""
    for name in ("prefill", "decode"):
        our_rate = median(getattr(reply, f"{name}_rate") for reply in our_replies)
        peer_rate = median(getattr(reply, f"{name}_rate") for reply in peer_replies)
        show(f"{name.capitalize()}{where}, tokens a second", our_rate, peer_rate)


def show_memory(name: str, ours: Client, peer: Client) -> None:
    show(name, ours.server.peak_memory() / 2**30, peer.server.peak_memory() / 2**30, digits=2)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--depth", type=int, default=0, help="tokens of history for more rates")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--llama", type=Path, default=paths.LLAMA / "bin", help="holds llama.cpp's programs"
    )
    args = parser.parse_args()
    folder = args.file.parent
    vocabulary = Vocabulary(folder)
    flags = ["-np", "1", "-c", args.depth + _SPARE_CONTEXT, "-t", torch.get_num_threads()]
    peer_command = Llama(args.llama).server_command(args.file.name, *map(str, flags))
    print(table_head([args.file.name, "warmturn", "llama.cpp", "Ratio"]))

    began = time.perf_counter()
    with serving(warmturn_command(), args.file) as our_server:
        first_start = time.perf_counter() - began
        our_server.stop()
        began = time.perf_counter()
        our_server.restart()
        second_start = time.perf_counter() - began
        began = time.perf_counter()
        with serving(peer_command, folder) as peer_server:
            peer_start = time.perf_counter() - began
            show("First start, seconds", first_start, peer_start)
            show("Second start, seconds", second_start, peer_start)
            ours = Client(our_server, vocabulary)
            peer = Client(peer_server, vocabulary)
            show_rates(ours, peer, [], args.rounds)
            show_memory("Peak memory, GiB", ours, peer)
            if args.depth:
                history = random.Random(1).choices(vocabulary.words, k=args.depth)
                rates = (ours.prefill_rate(history), peer.prefill_rate(history))
                show(f"Prefill of {args.depth:,}, tokens a second", *rates)
                show_rates(ours, peer, history, args.rounds)
                show_memory(f"Peak memory at depth {args.depth:,}, GiB", ours, peer)


if __name__ == "__main__":
    main()

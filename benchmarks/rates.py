"""Measure the start-up time, peak memory, prefill and decode of any OpenAI-compatible server.

    python -m benchmarks.rates MODEL --depth 16000
    python -m benchmarks.rates MODEL --serve 'llama-server -m {model}/model.gguf --port {port}'

Rates are tokens a second at the client. Each is the median of three prompts of 512 new tokens with
replies of 64, first on an empty history and then on one of --depth tokens. The output is JSON.
"""

import json
import time
from statistics import median

from benchmarks.common.cli import argument_parser
from benchmarks.common.client import REPEATS, Client, Vocabulary
from benchmarks.common.servers import SERVE_HELP, serving, warmturn_command
from warmturn.models import find_model

PROMPT_TOKENS = 512
REPLY_TOKENS = 64


def rates_after(client: Client, history: list[int]) -> tuple[float, float]:
    """Return the rates of prefill and of decode, for new prompts that follow `history`."""
    replies = [
        client.generate(history + client.prompt(PROMPT_TOKENS), REPLY_TOKENS)
        for _ in range(REPEATS)
    ]
    prefill = median(reply.prefill_rate for reply in replies)
    decode = median(reply.decode_rate for reply in replies)
    return round(prefill, 1), round(decode, 1)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model", help="a Hugging Face id or folder")
    parser.add_argument("--serve", default=warmturn_command(), help=SERVE_HELP)
    parser.add_argument("--depth", type=int, help="tokens of history for the second measurement")
    args = parser.parse_args()
    model = find_model(args.model)
    vocabulary = Vocabulary(model)
    started = time.perf_counter()
    with serving(args.serve, model) as server:
        result = {"start_seconds": round(time.perf_counter() - started, 1)}
        client = Client(server, vocabulary)
        result["prefill"], result["decode"] = rates_after(client, [])
        result["peak_gib"] = round(server.peak_memory() / 2**30, 2)
        if args.depth:
            history = client.prompt(args.depth)
            result["whole_prefill"] = round(client.prefill_rate(history), 1)
            result["deep_prefill"], result["deep_decode"] = rates_after(client, history)
    print(json.dumps(result))


if __name__ == "__main__":
    main()

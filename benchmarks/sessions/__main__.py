"""Play nine shapes of agent session against any OpenAI-compatible server.

    python -m benchmarks.sessions MODEL
    python -m benchmarks.sessions MODEL --serve 'llama-server -m {model}/model.gguf --port {port}'

For each shape this prints the prompt tokens that even a perfect cache would compute ("needed"),
the tokens that the server computed beyond those ("avoidable"), and the seconds. The server must
report usage.prompt_tokens_details.cached_tokens. The last line is JSON: the totals, and the
server's peak memory in bytes.
"""

import json

from benchmarks.common.cli import argument_parser
from benchmarks.common.servers import SERVE_HELP, ServerError, warmturn_command
from benchmarks.sessions.player import REPLY_TOKENS
from benchmarks.sessions.run import play_sessions
from benchmarks.sessions.script import Script
from benchmarks.sessions.shapes import SHAPES
from warmturn.models import find_model


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model", help="a Hugging Face id or folder")
    parser.add_argument("--serve", default=warmturn_command(), help=SERVE_HELP)
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies message lengths")
    parser.add_argument("--max-tokens", type=int, default=REPLY_TOKENS, help="of each reply")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    model = find_model(args.model)
    script = Script(args.seed, args.scale)
    try:
        totals = play_sessions(args.serve, model, script, args.only, args.max_tokens)
    except ServerError as error:
        raise SystemExit(str(error)) from None
    print(json.dumps(totals))


if __name__ == "__main__":
    main()

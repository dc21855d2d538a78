"""Measures a trained head on prompts that its training never saw.

    python -m benchmarks.eagle.measure

It compares the decode rates of three servers: without drafts, with n-gram drafts, and with the
head. It then counts accepted drafts in a cold run, and after a restore from disk. It fails if a
reply changes, or if those counts differ.
"""

import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

from transformers import AutoTokenizer

from benchmarks.common.cli import argument_parser, count, table_head, table_row
from benchmarks.common.client import REPEATS, Client, Reply, Vocabulary
from benchmarks.common.servers import serving, warmturn_command
from benchmarks.eagle import DEFAULT_FOLDER, DEFAULT_MODEL
from benchmarks.eagle.unseen import PROMPTS
from warmturn import LLM
from warmturn.engine.drafting.pacing import DraftPacer
from warmturn.models import find_model

_REPLY_TOKENS = 192
_LOOP_TOKENS = 12  # a reply is cut where it first repeats a run of its own that is this long
_FIXED_DRAFTS = 3


class Task(NamedTuple):
    kind: str
    prompt: list[int]
    tokens: int  # of the reply
    text: str  # of the reply, without drafts


class Timing(NamedTuple):
    tokens: int
    seconds: dict[str, float]  # by server
    same: bool  # whether every reply was the task's


class Acceptance(NamedTuple):
    restored: int  # prompt tokens that came from disk
    counts: list[tuple[int, int]]  # (drafted, accepted) for each task
    same: bool


def before_loop(tokens: Sequence[int]) -> int:
    """Return how many tokens come before the first run that repeats an earlier one.

    A small model often falls into a loop, which any drafter can guess.
    """
    seen = set()
    for start in range(len(tokens) - _LOOP_TOKENS + 1):
        run = tuple(tokens[start : start + _LOOP_TOKENS])
        if run in seen:
            return start
        seen.add(run)
    return len(tokens)


def make_tasks(model: Path) -> list[Task]:
    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    tasks = []
    with LLM(model, disk_cache=0) as llm:
        for kind, questions in PROMPTS.items():
            for question in questions:
                chat = [{"role": "user", "content": question}]
                prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)[
                    "input_ids"
                ]
                reply = llm.complete(prompt, max_tokens=_REPLY_TOKENS, temperature=0, logprobs=0)
                tokens = [logprob.id for logprob in reply.choices[0].logprobs]
                kept = tokens[: before_loop(tokens)]
                text = tokenizer.decode(kept, skip_special_tokens=True)
                tasks.append(Task(kind, prompt, len(kept), text))
    return tasks


def time_decode(model: Path, head: Path, tasks: list[Task], repeats: int) -> list[Timing]:
    """Return each task's median times. The servers take turns, so that drift falls on all."""
    flags = {"plain": (), "ngram": ("--speculate", "ngram"), "head": ("--draft-model", str(head))}
    vocabulary = Vocabulary(model)
    timings = []
    with ExitStack() as stack:
        clients = {
            name: Client(stack.enter_context(serving(warmturn_command(*own), model)), vocabulary)
            for name, own in flags.items()
        }
        for task in tasks:
            replies: dict[str, list[Reply]] = {name: [] for name in clients}
            for turn in range(repeats):
                for name, client in clients.items():
                    # With a new salt, no reply is drafted from an earlier one.
                    replies[name].append(
                        client.complete(task.prompt, task.tokens, cache_salt=str(turn))
                    )
            seconds = {
                name: median(reply.times[-1] - reply.times[0] for reply in own)
                for name, own in replies.items()
            }
            same = all(reply.text == task.text for own in replies.values() for reply in own)
            timings.append(Timing(task.tokens - 1, seconds, same))
    return timings


def count_accepted(model: Path, head: Path, tasks: list[Task], cache: Path) -> Acceptance:
    """Run the tasks on a new engine, which restores what it finds in `cache` and saves to it."""
    restored = 0
    totals = [(0, 0)]
    same = True
    # The number of drafts normally depends on the times of steps, so no two runs would agree.
    with (
        patch.object(DraftPacer, "threshold", return_value=0.0),
        LLM(model, draft_model=head, draft_tokens=_FIXED_DRAFTS, cache_dir=cache) as llm,
    ):
        for index, task in enumerate(tasks):
            # Each task has its own salt, so that a cold run shares no system prompt.
            reply = llm.complete(
                task.prompt, max_tokens=task.tokens, temperature=0, cache_salt=str(index)
            )
            restored += reply.usage.cache.restored.get("disk", 0)
            same &= reply.text == task.text
            account = llm._service.engine.status().result().ledger.speculation
            totals.append((account.drafted, account.accepted))
    counts = [(now[0] - before[0], now[1] - before[1]) for before, now in pairwise(totals)]
    return Acceptance(restored, counts, same)


def _print_rates(tasks: list[Task], timings: list[Timing]) -> None:
    titles = ["Tokens a second", "Tokens", "No drafts", "N-gram", "Head", "N-gram's ratio"]
    print(table_head([*titles, "Head's ratio", "Same replies"]))
    by_kind: dict[str, list[Timing]] = {}
    for task, timing in zip(tasks, timings, strict=True):
        by_kind.setdefault(task.kind, []).append(timing)
    for kind, own in (by_kind | {"all": timings}).items():
        tokens = sum(timing.tokens for timing in own)
        plain, ngram, head = (
            tokens / sum(timing.seconds[name] for timing in own) for name in own[0].seconds
        )
        rates = [f"{rate:.1f}" for rate in (plain, ngram, head)]
        ratios = [f"{rate / plain:.2f}" for rate in (ngram, head)]
        print(table_row([kind, tokens, *rates, *ratios, _yes(all(timing.same for timing in own))]))


def _print_acceptance(runs: dict[str, Acceptance]) -> None:
    titles = [f"{_FIXED_DRAFTS} drafts a step", "Prompt tokens from disk", "Drafted", "Accepted"]
    print(table_head([*titles, "Same replies"]))
    for name, run in runs.items():
        drafted, accepted = map(sum, zip(*run.counts, strict=True))
        print(table_row([name, run.restored, drafted, accepted, _yes(run.same)]))


def _yes(truth: bool) -> str:
    return "yes" if truth else "NO"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a hub id or a folder")
    parser.add_argument("--head", type=Path, default=DEFAULT_FOLDER / "head")
    parser.add_argument("--repeats", type=count, default=REPEATS, help="timings of each reply")
    options = parser.parse_args()
    if not (options.head / "config.json").is_file():
        parser.error(f"{options.head} has no head: run python -m benchmarks.eagle.train")
    model = find_model(options.model)
    tasks = make_tasks(model)
    timings = time_decode(model, options.head, tasks, options.repeats)
    _print_rates(tasks, timings)
    with tempfile.TemporaryDirectory() as cache:
        cold = count_accepted(model, options.head, tasks, Path(cache))
        restored = count_accepted(model, options.head, tasks, Path(cache))
    print()
    _print_acceptance({"Cold": cold, "After a restart": restored})

    if not (all(timing.same for timing in timings) and cold.same and restored.same):
        sys.exit("a reply changed")
    if not restored.restored:
        sys.exit("nothing was restored from disk")
    if cold.counts != restored.counts:
        sys.exit("the drafts after a restore differ from those of a cold run")


if __name__ == "__main__":
    main()

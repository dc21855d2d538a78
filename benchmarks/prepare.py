"""Measure the CPU time to prepare a short turn on a long history, against a fresh pass.

    python -m benchmarks.prepare HuggingFaceTB/SmolLM2-135M-Instruct

The time runs from a request's body to a prompt that has entered the prefix tree. The server's own
dialects, service and scheduler do the work, over the model's tokenizer and no weights. Each turn is
prepared three ways: with remembering off, as the first that the server sees, and after the turn
before it. All three must give the same prompt. The text is the source of Python's standard library.
"""

import gc
import json
import random
import statistics
import sysconfig
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.common.cli import argument_parser, table_head, table_row
from benchmarks.common.templates import trl_template
from warmturn.api import prompts, service
from warmturn.api.caller import Caller
from warmturn.api.results import Chunk
from warmturn.cache import CacheConfig, CacheManager, make_policy
from warmturn.chat.memo import NO_MEMO
from warmturn.chat.prompt.template import Template
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.core.layout import Layout
from warmturn.core.request import Prompt, Request
from warmturn.core.spec import Part, StateClass, StateSpec
from warmturn.core.tokens import TokenBuffer
from warmturn.engine import Engine
from warmturn.models import find_model
from warmturn.server.body import parse_body
from warmturn.server.dialects.anthropic import Messages
from warmturn.server.dialects.base import ServedModel, Translator
from warmturn.server.dialects.chat_completions import ChatCompletion
from warmturn.server.dialects.completions import Completion
from warmturn.server.dialects.responses import Responses
from warmturn.server.hints import read_caller
from warmturn.settings import Settings

Json = dict[str, Any]

# How many messages each kind of history has.
HISTORIES = {"agent": 400, "small": 4000, "huge": 2}
STAGES = ("parse", "adapt", "render", "tokenise", "outline", "marks", "digests", "tree", "other")
_TOOLS = 20
_ROUNDS_PER_QUESTION = 10


@cache
def _standard_library() -> str:
    folder = Path(sysconfig.get_path("stdlib"))
    return "".join(path.read_text("utf-8") for path in sorted(folder.glob("*.py")))


class Session:
    """Owns one made-up history, as a list of exchanges that every dialect can write."""

    def __init__(self, messages: int, characters: int) -> None:
        self._source = _standard_library()
        self._random = random.Random(0)
        self.system = self._text(min(8000, characters // 20))
        self.tools = [self._tool(number, characters // 4000) for number in range(_TOOLS)]
        exchanges = messages // 2 - 1
        self.question = self._text(200 if exchanges else characters)
        self.exchanges: list[Json] = []
        for _ in range(exchanges):
            self.add(int(characters / exchanges * self._random.uniform(0.2, 1.8)))

    def add(self, characters: int) -> None:
        """Add a call and its result, or now and then an answer and the user's next question."""
        number = len(self.exchanges)
        exchange = {"thought": self._text(characters // 10), "text": self._text(characters // 20)}
        if (number + 1) % _ROUNDS_PER_QUESTION:
            exchange |= {"id": f"call{number:05}", "path": self._text(characters // 20)}
        self.exchanges.append(exchange | {"input": self._text(characters * 8 // 10)})

    def _text(self, characters: int) -> str:
        start = self._random.randrange(len(self._source) - characters)
        return "So " + self._source[start : start + characters]

    def _tool(self, number: int, characters: int) -> Json:
        names = ("path", "pattern", "mode")
        fields = {name: {"type": "string", "description": self._text(characters)} for name in names}
        schema = {"type": "object", "properties": fields, "required": ["path"]}
        return {
            "name": f"tool{number}",
            "description": self._text(characters),
            "parameters": schema,
        }


def chat_body(session: Session) -> Json:
    messages: list[Json] = [
        {"role": "system", "content": session.system},
        {"role": "user", "content": session.question},
    ]
    for each in session.exchanges:
        reply = {"role": "assistant", "content": each["text"], "reasoning_content": each["thought"]}
        if "id" in each:
            function = {"name": "tool0", "arguments": json.dumps({"path": each["path"]})}
            reply["tool_calls"] = [{"id": each["id"], "type": "function", "function": function}]
            answer = {"role": "tool", "tool_call_id": each["id"], "content": each["input"]}
        else:
            answer = {"role": "user", "content": each["input"]}
        messages += [reply, answer]
    tools = [{"type": "function", "function": tool} for tool in session.tools]
    return {"messages": messages, "tools": tools}


def messages_body(session: Session) -> Json:
    turns: list[Json] = [{"role": "user", "content": [{"type": "text", "text": session.question}]}]
    for each in session.exchanges:
        thinking = {"type": "thinking", "thinking": each["thought"], "signature": ""}
        reply: list[Json] = [thinking, {"type": "text", "text": each["text"]}]
        if "id" in each:
            arguments = {"path": each["path"]}
            reply.append(
                {"type": "tool_use", "id": each["id"], "name": "tool0", "input": arguments}
            )
            answer = {"type": "tool_result", "tool_use_id": each["id"], "content": each["input"]}
        else:
            answer = {"type": "text", "text": each["input"]}
        turns += [{"role": "assistant", "content": reply}, {"role": "user", "content": [answer]}]
    turns[-1]["content"][0]["cache_control"] = {"type": "ephemeral"}  # as Claude Code moves it
    tools = [
        {
            "name": each["name"],
            "description": each["description"],
            "input_schema": each["parameters"],
        }
        for each in session.tools
    ]
    return {"system": session.system, "messages": turns, "tools": tools, "max_tokens": 1}


def responses_body(session: Session) -> Json:
    items: list[Json] = [{"role": "user", "content": session.question}]
    for each in session.exchanges:
        thought = {"type": "reasoning_text", "text": each["thought"]}
        items.append({"type": "reasoning", "content": [thought]})
        items.append({"role": "assistant", "content": each["text"]})
        if "id" in each:
            call = {"name": "tool0", "arguments": json.dumps({"path": each["path"]})}
            items.append({"type": "function_call", "call_id": each["id"], **call})
            result = {"call_id": each["id"], "output": each["input"]}
            items.append({"type": "function_call_output", **result})
        else:
            items.append({"role": "user", "content": each["input"]})
    tools = [{"type": "function", **tool} for tool in session.tools]
    return {"instructions": session.system, "input": items, "tools": tools}


def raw_body(session: Session) -> Json:
    texts = [text for exchange in session.exchanges for text in exchange.values()]
    return {"prompt": "\n\n".join([session.system, session.question, *texts])}


DIALECTS: dict[str, tuple[type[Translator], Callable[[Session], Json]]] = {
    "chat": (ChatCompletion, chat_body),
    "messages": (Messages, messages_body),
    "responses": (Responses, responses_body),
    "raw": (Completion, raw_body),
}


class Stopwatch:
    """Owns the CPU seconds of each stage. A stage that another calls counts as part of that one."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self._running = False

    def timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **keywords: Any) -> Any:
            if self._running:
                return function(*arguments, **keywords)
            self._running = True
            began = time.process_time()
            try:
                return function(*arguments, **keywords)
            finally:
                self.seconds[stage] += time.process_time() - began  # type: ignore[assignment]
                self._running = False

        return run


class IdleEngine:
    """Stands in for the engine: it lets each prompt into a real cache, and computes nothing."""

    context_length = 1 << 19
    has_requests = False
    image_format = None

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.last: Request
        spec = StateSpec((Part(0, "key", StateClass.FULL, (1, 8), "float32"),))
        config = CacheConfig(Layout(spec, 32), "benchmark", pages=1 << 16)
        self._cache = CacheManager(config, make_policy("default", config))

    def submit(self, requests: list[Request]) -> None:
        [self.last] = requests
        prompt = self.last.prompt
        allocation = self._cache.arrive(prompt, TokenBuffer(prompt.tokens), time.monotonic())
        self._cache.lookup(allocation, time.monotonic())
        self._cache.release(allocation, "stop", time.monotonic(), True)

    def prefill_when_idle(self, prompt: Prompt, after: Request) -> None:
        pass

    def close(self) -> None:
        pass


class Server:
    """Owns a service without weights, and takes requests through it as the routes do."""

    def __init__(self, folder: Path, template: Path | None) -> None:
        self._engine = IdleEngine(len(Tokenizer(folder).hf_tokenizer))
        with patch.object(Engine, "open", return_value=self._engine):
            self.service = service.Service(folder, Settings(chat_template=template))

    def prepare(self, dialect: str, body: Json, remembers: bool = True) -> tuple[Prompt, Json]:
        """Return a request's prompt, and the seconds of each stage, all, and the next turn."""
        translator_type, _ = DIALECTS[dialect]
        data = bytearray(json.dumps(body).encode())
        watch = Stopwatch()

        def parse() -> tuple[Translator, Caller]:
            parsed, _ = parse_body(data, translator_type.takes_token_ids)
            caller = read_caller("", {}, parsed)
            return translator_type(ServedModel(self.service, ""), parsed, caller), caller

        with ExitStack() as patches:
            for stage, owner, name in _TIMED:
                patches.enter_context(
                    patch.object(owner, name, watch.timed(stage, getattr(owner, name)))
                )
            if not remembers:
                patches.enter_context(patch.object(self.service, "memo", return_value=NO_MEMO))
            began = time.process_time()
            translator, caller = watch.timed("parse", parse)()
            generation = translator.start(lambda event: None, caller)
            total = time.process_time() - began
        seconds: Json = {**watch.seconds, "other": total - watch.seconds.total(), "total": total}

        # After an answer, and off the request's path, the server prepares the likely next prompt.
        began = time.process_time()
        answer = Chunk(0, "Done.", reasoning="Nothing is left.", finish_reason="stop")
        with patch.object(self.service._next_turn, "_worker", _AtOnce()):
            generation.call.completed(self._engine.last, [answer])
        return self._engine.last.prompt, seconds | {"next turn": time.process_time() - began}


class _AtOnce:
    def submit(self, job: Callable[..., None], *arguments: Any) -> None:
        job(*arguments)


_TIMED: list[tuple[str, Any, str]] = [
    ("adapt", Template, "adapt"),
    ("render", Template, "render"),
    ("tokenise", Tokenizer, "encode"),
    ("tokenise", Tokenizer, "encode_raw"),
    ("outline", prompts, "find_outline"),
    ("marks", prompts, "find_marks"),
    ("digests", prompts, "digest_conversation"),
    ("digests", service, "transcribe"),
    ("tree", IdleEngine, "submit"),
]


def sized_session(server: Server, dialect: str, messages: int, tokens: int) -> Session:
    """Return a history whose prompt has about this many tokens."""
    _, write = DIALECTS[dialect]
    characters = 2 * tokens
    for _ in range(3):
        prompt, _ = server.prepare(dialect, write(Session(messages, characters)), remembers=False)
        characters = max(messages, characters + 3 * (tokens - len(prompt.tokens)))
    return Session(messages, characters)


def measure(server: Server, dialect: str, session: Session, turns: int) -> dict[str, Json]:
    """Return the mean seconds of each stage for each way to prepare a turn, and the tokens."""
    _, write = DIALECTS[dialect]
    salt = f"{dialect} {len(session.exchanges)}"
    server.prepare(dialect, write(session) | {"cache_salt": salt})
    samples: dict[str, list[Json]] = {"fresh": [], "first": [], "appended": []}
    for turn in range(turns):
        session.add(400)
        body = write(session) | {"cache_salt": salt}
        prompt, seconds = server.prepare(dialect, body)
        samples["appended"].append(seconds | {"tokens": len(prompt.tokens)})
        # The slow ways are sampled less often, and always on the last turn.
        if (turns - turn) % _ROUNDS_PER_QUESTION == 1 or turn == 0:
            for way in ("fresh", "first"):
                unseen = body | {"cache_salt": f"{salt} {way} {turn}"}
                other, seconds = server.prepare(dialect, unseen, remembers=way == "first")
                if other.tokens.tolist() != prompt.tokens.tolist() or other.marks != prompt.marks:
                    raise AssertionError(f"turn {turn} differs from a fresh pass")
                samples[way].append(seconds | {"tokens": len(prompt.tokens)})
    names = (*STAGES, "total", "next turn", "tokens")
    return {
        way: {name: statistics.fmean(row.get(name, 0) for row in rows) for name in names}
        for way, rows in samples.items()
    }


def report(model: str, cases: list[tuple[str, str, str]], tokens: int, turns: int) -> Iterator[str]:
    """Yield the lines of a table. Each case is a template, a dialect and a kind of history."""
    folder = find_model(model)
    yield table_head(["Case", "Tokens", "Pass", *STAGES, "Total ms", "Of fresh", "Next turn ms"])
    for template, dialect, history in cases:
        with tempfile.TemporaryDirectory() as scratch:
            path = None
            if template != "own":
                path = Path(scratch, "template.jinja")
                path.write_text(trl_template(template), "utf-8")
            server = Server(folder, path)
        gc.freeze()  # as `warmturn serve` does, once it has loaded
        session = sized_session(server, dialect, HISTORIES[history], tokens)
        results = measure(server, dialect, session, turns)
        server.service.close()
        for way, result in results.items():
            milliseconds = [f"{1000 * result[name]:.1f}" for name in (*STAGES, "total")]
            ratio = f"{result['total'] / results['fresh']['total']:.3f}"
            case = [f"{template}, {dialect}, {history}", f"{result['tokens']:,.0f}", way]
            yield table_row([*case, *milliseconds, ratio, f"{1000 * result['next turn']:.1f}"])


_DEFAULT_CASES = [
    *(f"qwen3_5_think,{dialect},agent" for dialect in DIALECTS),
    *(f"{template},chat,agent" for template in ("own", "llama3_1", "gptoss", "gemma4", "glm4_7")),
    *(f"qwen3_5_think,{dialect},small" for dialect in ("chat", "messages", "responses")),
    "qwen3_5_think,chat,huge",
]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument(
        "--cases",
        nargs="+",
        default=_DEFAULT_CASES,
        metavar="TEMPLATE,DIALECT,HISTORY",
        help=f"one of trl's templates or 'own'; {', '.join(DIALECTS)}; {', '.join(HISTORIES)}",
    )
    parser.add_argument("--tokens", type=int, default=200_000)
    parser.add_argument("--turns", type=int, default=10)
    arguments = parser.parse_args()
    cases = [tuple(case.split(",")) for case in arguments.cases]
    for line in report(arguments.model, cases, arguments.tokens, arguments.turns):
        print(line, flush=True)


if __name__ == "__main__":
    main()

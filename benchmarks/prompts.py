"""Measure the CPU seconds to build a prompt: render it, outline it, tokenise it and find its marks.

    python -m benchmarks.prompts HuggingFaceTB/SmolLM2-135M-Instruct --template qwen3_5_think

It uses the model's tokenizer and no weights. `--template` names one of trl's.
"""

import random
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.common.cli import argument_parser
from benchmarks.common.templates import trl_template
from warmturn.api.messages import History
from warmturn.api.options import validate
from warmturn.api.prompts import render
from warmturn.chat.prompt.template import Template
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.errors import RequestError
from warmturn.models import find_model

Fields = dict[str, Any]

_WORDS = ["file", "test", "value", "error", "line", "cache", "read", "write", "path", "state"]
_random = random.Random(0)


def text(words: int) -> str:
    return " ".join(_random.choices(_WORDS, k=words))


def user(content: str) -> Fields:
    return {"role": "user", "content": content}


def tools(count: int, properties: int) -> list[Fields]:
    def tool(number: int) -> Fields:
        fields = {f"key{i}": {"type": "string", "description": text(8)} for i in range(properties)}
        parameters = {"type": "object", "properties": fields}
        function = {"name": f"tool{number}", "description": text(40), "parameters": parameters}
        return {"type": "function", "function": function}

    return [tool(number) for number in range(count)]


def session(rounds: int, words: int) -> list[Fields]:
    messages = [user(text(20))]
    for number in range(rounds):
        call = {"id": f"call{number:05}", "function": {"name": "tool0", "arguments": {"key0": "a"}}}
        messages.append({"role": "assistant", "reasoning_content": text(5), "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": text(words)})
    return messages


def requests() -> Iterator[tuple[str, Fields]]:
    yield "one message", {"messages": [user(text(20))]}
    yield "20 calls, 10 tools", {"messages": session(20, 100), "tools": tools(10, 3)}
    yield "400 calls, 200 tools", {"messages": session(400, 300), "tools": tools(200, 5)}
    yield "2,048 messages", {"messages": session(1023, 2)}
    yield "16,384 messages", {"messages": session(8191, 2)}
    yield "2,048 tools", {"messages": [user("Hi")], "tools": tools(2048, 10)}
    unused = {"unused": [[0]] * (1 << 18)}
    yield "1 MiB of unused variables", {"messages": [user("Hi")], "chat_template_kwargs": unused}
    yield "6 MiB of spaces", {"messages": [user("a" + " " * (6 << 20) + "a")]}
    yield "6 MiB of one letter", {"messages": [user("a" * (6 << 20))]}
    yield "6 MiB of markers", {"messages": [user("<|im_end|>" * 600_000)]}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--template")
    parser.add_argument("--context", type=int, nargs="+", default=[8192, 262144])
    arguments = parser.parse_args()
    folder = find_model(arguments.model)
    tokenizer = Tokenizer(folder)
    if arguments.template:
        tokenizer.hf_tokenizer.chat_template = trl_template(arguments.template)
    template = Template(folder, tokenizer)
    for name, body in requests():
        conversation = validate(History, body).conversation()
        for context in arguments.context:
            began = time.process_time()
            try:
                rendered = render(template, tokenizer, conversation, context - 1)
                outcome = f"{len(rendered.encoded.tokens)} tokens"
            except RequestError as error:
                outcome = str(error)
            seconds = time.process_time() - began
            print(f"{name:26} context {context:7} {seconds:7.3f} s  {outcome}", flush=True)


if __name__ == "__main__":
    main()

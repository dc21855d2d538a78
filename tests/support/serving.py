"""Tiny model folders with real chat templates, and a live server on loopback."""

import json
import random
import ssl
import threading
import time
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import tiny
import tokenizers
import torch
import transformers

VOCAB = 640
END = 2
# Request fields for a greedy reply that runs to its max_tokens.
GREEDY = {"temperature": 0, "logit_bias": {str(END): -100}}
# For HTTP clients. They share one TLS context, since building one reads every certificate.
LOOPBACK = {"trust_env": False, "verify": ssl.create_default_context()}
WORDS = ["file", "test", "value", "error", "line", "cache", "read", "write", "path", "state"]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "read_file",
            "description": "Read one file.",
            "parameters": {"type": "object", "properties": {"path": {"type": "string"}}},
        },
    }
]
_SPECIAL = """<pad> <s> <|im_end|> <|im_start|> <|start|> <|end|> <|message|> <|channel|> <|call|>
<start_of_turn> <end_of_turn> <|start_header_id|> <|end_header_id|> <|eot_id|>"""
_ADDED = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
# Like the published tokenizers, this keeps line breaks together and a space with its word.
_SPLIT = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def trl_template(name):
    return Path(distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")).read_text()


@cache
def _trained():
    pre = tokenizers.pre_tokenizers
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre.Sequence(
        [
            pre.Split(tokenizers.Regex(_SPLIT), "isolated"),
            pre.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB - 16,  # the rest is added tokens, and padding as in real checkpoints
        special_tokens=_SPECIAL.split(),
        initial_alphabet=pre.ByteLevel.alphabet(),
        show_progress=False,
    )
    common = [" ".join(WORDS * 2), *WORDS, "\n\n", "user\n", "assistant\n", "system\n"]
    backend.train_from_iterator([*common * 50, trl_template("qwen3_5_think")], trainer)
    backend.add_tokens(_ADDED.split())
    return backend


def save_tokenizer(folder, template):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=_trained(), bos_token="<s>", eos_token="<|im_end|>", pad_token="<pad>"
    )
    tokenizer.chat_template = template and trl_template(template)
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_model(folder, family="lara_mini", template="qwen3_5_think", **config):
    """Write a servable folder, and return it with transformers' model and tokenizer."""
    hf_model = tiny.save(family, folder, vocab_size=VOCAB, **config)
    return SimpleNamespace(
        folder=folder, hf_model=hf_model, tokenizer=save_tokenizer(folder, template)
    )


class Writer:
    """Seeded messages in OpenAI's form."""

    def __init__(self, seed=0):
        self.random = random.Random(seed)

    def text(self, words=12):
        return " ".join(self.random.choices(WORDS, k=words))

    def say(self, role, words=12):
        return {"role": role, "content": self.text(words)}

    def tool_round(self):
        function = {"name": "read_file", "arguments": f'{{"path": "{self.text(1)}"}}'}
        call = {"id": "call00001", "type": "function", "function": function}
        return [
            {"role": "assistant", "reasoning_content": self.text(6), "tool_calls": [call]},
            {**self.say("tool"), "tool_call_id": "call00001"},
        ]


@contextmanager
def live_server(model, access=None, **settings):
    """Serve `model` from a thread, and yield an `openai` client, an httpx one and the service."""
    from warmturn.api.service import Service
    from warmturn.server.address import listen, url_of
    from warmturn.server.run import Server
    from warmturn.settings import Settings

    defaults = {"device": "cpu", "dtype": "float32", "device_cache": 64 << 20, "disk_cache": 0}
    service = Service(model, Settings(**defaults | settings))
    server = Server(service, "served", access)
    with (
        listen("127.0.0.1", 0) as listener,
        httpx.Client(base_url=url_of(listener), timeout=60, **LOOPBACK) as http,
        openai.OpenAI(
            base_url=f"{url_of(listener)}/v1",
            api_key="none",
            max_retries=0,
            timeout=60,
            http_client=openai.DefaultHttpxClient(**LOOPBACK),
        ) as client,
    ):
        live = SimpleNamespace(
            client=client, http=http, service=service, server=server, address=listener.getsockname()
        )
        thread = threading.Thread(target=server.run_until_stopped, args=[listener])
        thread.start()
        try:
            yield live
        finally:
            server.should_exit = True
            thread.join()


def prompt_ids(model, messages, tools=None, **variables):
    """The prompt for OpenAI-style messages, built by transformers alone."""
    messages = json.loads(json.dumps(messages))
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return model.tokenizer.apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, return_dict=False, **variables
    )


def greedy(model, ids, count):
    """The next `count` tokens and their log probabilities, each from a one-shot forward."""
    ids, logprobs = list(ids), []
    for _ in range(count):
        logits = tiny.oracle(model.hf_model, ids)[-1]
        ids.append(int(logits.index_fill(0, torch.tensor(END), -torch.inf).argmax()))
        logprobs.append(logits.log_softmax(-1)[ids[-1]].item())
    return ids[-count:], logprobs


def shared(a, b):
    """The length of two prompts' common prefix."""
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def head(path, length, **headers):
    """The start of a POST, for a test that writes to a socket itself."""
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Length: {length}"]
    lines += [f"{name.replace('_', '-')}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode()


def post(path, body, **headers):
    data = json.dumps(body).encode()
    return head(path, len(data), **headers) + data


def read_to_end(connection):
    received = b""
    with suppress(ConnectionResetError):
        while piece := connection.recv(1 << 16):
            received += piece
    return received

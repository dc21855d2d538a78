"""Checkpoints with seeded random weights at published shapes, and the cases to run on them."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import torch
import transformers
from torch import Tensor

from benchmarks.gpu.timing import SAMPLES
from warmturn.core.spec import StateClass, StateSpec
from warmturn.models import read_spec

Tokens = list[int]

# Three of every four layers are gated DeltaNet, which is the default of these model types.
_QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262144,
    "tie_word_embeddings": True,
}
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-4B": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "tie_word_embeddings": True,
    },
    "Qwen3.5-4B": _QWEN3_5
    | {
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
    },
    "Qwen3.5-0.8B": _QWEN3_5
    | {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    "Qwen3.5-35B-A3B-8-layers": _QWEN3_5
    | {
        "model_type": "qwen3_5_moe_text",
        "hidden_size": 2048,
        "num_hidden_layers": 8,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    # To try these scripts on a CPU.
    "tiny": _QWEN3_5
    | {
        "vocab_size": 4096,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
}
# Turn n of a history finds its state in SOURCES[n], and is TURN_TOKENS longer than turn n - 1.
SOURCES = ("cold", "host", "disk", "device")
TURN_TOKENS = 64


class Case(NamedTuple):
    streams: int
    depth: int  # the tokens in each stream's prompt

    def __str__(self) -> str:
        return f"{self.streams} x {self.depth}"


class Cases(NamedTuple):
    """The sizes that a model is run at."""

    shallow: int = 512
    deep: int = 8192
    many: int = 32  # streams
    reply: int = 128  # the tokens that a whole request generates

    @property
    def prefill(self) -> list[Case]:
        return [Case(1, self.shallow), Case(self.many, self.shallow), Case(1, self.deep)]

    @property
    def decode(self) -> list[Case]:
        return [*self.prefill, Case(max(2, self.many // 4), self.deep)]

    @property
    def whole(self) -> list[Case]:
        return [Case(1, self.shallow), Case(self.many, self.shallow)]


_TINY_CASES = Cases(shallow=64, deep=256, many=2, reply=4)


class Model:
    """Owns a checkpoint with random weights, its prompts, and transformers' answers to them."""

    def __init__(self, name: str, folder: Path, device: torch.device) -> None:
        self.folder = folder
        self.device = device
        self.cases = _TINY_CASES if name == "tiny" else Cases()
        self.config: Any = transformers.AutoConfig.for_model(**SHAPES[name])
        self._random = np.random.default_rng(0)
        longest = self.cases.deep + len(SOURCES) * TURN_TOKENS
        self._histories = [self.new_prompt(longest) for _ in range(SAMPLES)]
        self.expected_logprobs: dict[str, Tensor] = {}  # of the first history, by source
        self.parameters = 0
        self.expert_parameters = 0  # those of them that are in routed experts

    def new_prompt(self, length: int) -> Tokens:
        tokens: Tokens = self._random.integers(self.config.vocab_size, size=length).tolist()
        return tokens

    def new_prompts(self, case: Case) -> list[Tokens]:
        return [self.new_prompt(case.depth) for _ in range(case.streams)]

    def turn(self, history: int, source: str) -> Tokens:
        return self._histories[history][: self.cases.deep + SOURCES.index(source) * TURN_TOKENS]

    @property
    def spec(self) -> StateSpec:
        return read_spec(str(self.folder))

    def state_bytes(self, depth: int) -> int:
        """Return the size of the KV and the recurrent state after this many tokens."""
        spec = self.spec
        return depth * spec.nbytes(StateClass.FULL) + spec.nbytes(StateClass.RECURRENT)

    @torch.inference_mode()
    def create(self) -> Any:
        """Write the checkpoint, note transformers' answers, and return its model on the device."""
        torch.manual_seed(0)
        with self.device:
            peer = transformers.AutoModelForCausalLM.from_config(self.config, dtype=torch.bfloat16)
        peer.eval().save_pretrained(self.folder)
        self.parameters = peer.num_parameters()
        experts = [weight for name, weight in peer.named_parameters() if ".experts." in name]
        self.expert_parameters = sum(weight.numel() for weight in experts)
        # Every token is a word of its own, so a stream has one chunk for each token.
        words = {f"w{token}": token for token in range(self.config.vocab_size)}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(words, []))
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(self.folder)

        ends = torch.tensor([len(self.turn(0, source)) - 1 for source in SOURCES])
        ids = torch.tensor([self.turn(0, SOURCES[-1])], device=self.device)
        logits = peer(ids, logits_to_keep=ends.to(self.device), use_cache=False).logits[0]
        logprobs = logits.float().log_softmax(-1).cpu()
        self.expected_logprobs = dict(zip(SOURCES, logprobs, strict=True))
        return peer

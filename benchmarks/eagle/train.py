"""Trains an EAGLE-3 head on a model's own text, on a CPU.

    python -m benchmarks.eagle.train
    warmturn serve HuggingFaceTB/SmolLM2-135M-Instruct --draft-model data/eagle/head

The model first writes conversations to FOLDER/text. Files that are there already are kept.
The head is then saved in FOLDER/head, in the format of the `speculators` package.
"""

import argparse
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.common.cli import argument_parser, count
from benchmarks.eagle import DEFAULT_FOLDER, DEFAULT_MODEL
from benchmarks.eagle.copying import teach_copying
from benchmarks.eagle.corpus import Rows, grouped, label_shares, read_conversations
from benchmarks.eagle.export import head_config, save_head
from benchmarks.eagle.fit import BATCH_ROWS, fit
from benchmarks.eagle.generate import Writer
from benchmarks.eagle.head import Head, Shape
from benchmarks.eagle.objective import Objective, acceptance
from warmturn.errors import ConfigError, WarmturnError
from warmturn.models import find_model, load_model

log = logging.getLogger(__name__)

_MODEL_TYPES = ("llama", "qwen2", "qwen3")
_HELD_OUT_EVERY = 64  # one conversation in this many is kept out of training, to measure it
_SAMPLED_CONVERSATIONS = 128  # about this many give the statistics of the hidden states


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a hub id or a folder")
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER)
    counts = {
        "--shards": (8, "files of text"),
        "--conversations": (256, "in each file"),
        "--epochs": (3, "passes over the text"),
        "--mlp-width": (1536, "of the head's layer"),
        "--draft-vocabulary": (12288, "the commonest tokens, which alone can be drafted"),
    }
    for flag, (default, meaning) in counts.items():
        parser.add_argument(flag, type=count, default=default, help=f"{meaning} ({default})")
    options = parser.parse_args(arguments)
    if options.shards * options.conversations < 2:
        parser.error("there must be at least two conversations, since one is held out")
    try:
        path = find_model(options.model)
        config = _supported_config(path)
        shards = _write_text(path, config, options)
    except (WarmturnError, OSError) as error:
        parser.error(str(error))
    _train(path, config, read_conversations(shards), options)


def _supported_config(path: Path) -> Any:
    if not path.is_dir():
        raise ConfigError(f"{path} is a file: give the model's folder or hub id")
    config = AutoConfig.from_pretrained(path)
    if config.model_type not in _MODEL_TYPES or getattr(config, "sliding_window", None):
        raise ConfigError(
            f"the model is of type {config.model_type}, and must be one of "
            f"{', '.join(_MODEL_TYPES)}, with no sliding window"
        )
    return config


def _tapped_layers(config: Any) -> list[int]:
    """Return an early layer, two in the middle, and the number that stands for the last output."""
    count = config.num_hidden_layers
    return sorted({min(2, count), count * 7 // 15, count * 23 // 30, count})


def _write_text(path: Path, config: Any, options: argparse.Namespace) -> list[Path]:
    """Return the files of text, having written those that are missing."""
    tokenizer = AutoTokenizer.from_pretrained(path)
    if not tokenizer.chat_template:
        raise ConfigError(f"{options.model} has no chat template: give a model tuned for chat")
    folder = options.folder / "text"
    _claim(folder, {"model": options.model, "conversations": options.conversations})
    shards = [folder / f"{seed:03}.safetensors" for seed in range(options.shards)]
    missing = {seed: shard for seed, shard in enumerate(shards) if not shard.exists()}
    if missing:
        # 8-bit weights are faster, and hardly change the hidden states.
        writer = Writer(
            load_model(path, "cpu", quantization="int8"), tokenizer, _tapped_layers(config)
        )
        for seed, shard in missing.items():
            records = writer.write(options.conversations, seed)
            partial = shard.with_suffix(".partial")
            save_file(records, partial)
            partial.replace(shard)
            log.info("wrote %d tokens to %s", len(records["tokens"]), shard)
    return shards


def _claim(folder: Path, origin: dict[str, object]) -> None:
    """Note how the folder's text is made, and refuse to mix it with any other."""
    folder.mkdir(parents=True, exist_ok=True)
    note = folder / "origin.json"
    if not note.exists():
        note.write_text(json.dumps(origin))
    elif json.loads(note.read_text()) != origin:
        raise ConfigError(f"{folder} has text from {note.read_text()}: give another --folder")


def _train(path: Path, config: Any, conversations: list[Rows], options: argparse.Namespace) -> None:
    held_out = [
        Rows.joined(group) for group in grouped(conversations[::_HELD_OUT_EVERY], BATCH_ROWS, 0)
    ]
    training = [rows for index, rows in enumerate(conversations) if index % _HELD_OUT_EVERY]
    shares = label_shares(training, config.vocab_size)
    commonest = shares.argsort(descending=True, stable=True)[: options.draft_vocabulary]
    vocabulary = commonest.sort().values
    sample = Rows.joined(training[:: max(1, len(training) // _SAMPLED_CONVERSATIONS)])
    states = sample.states[sample.has_labels].float()

    torch.manual_seed(0)
    head = _new_head(path, config, options.mlp_width, shares, states)
    teach_copying(head, sample.tokens[sample.has_labels], states)
    objective = Objective(shares, states[:, -config.hidden_size :])
    saved_config = head_config(head, options.model, config, _tapped_layers(config), len(vocabulary))
    log.info("training on %d tokens", sum(len(rows.tokens) for rows in training))
    for _ in fit(head, objective, training, options.epochs):
        save_head(options.folder / "head", head, saved_config, vocabulary)
        by_depth = ", ".join(f"{share:.1%}" for share in acceptance(head, held_out, vocabulary))
        log.info("saved. Right drafts on held-out text, by depth: %s", by_depth)


def _new_head(
    path: Path, config: Any, mlp_width: int, shares: torch.Tensor, states: torch.Tensor
) -> Head:
    target: Any = AutoModelForCausalLM.from_pretrained(path)
    embedding = target.get_input_embeddings().weight.detach().float()
    unembedding = target.get_output_embeddings().weight.detach().float()
    head_dim = target.base_model.layers[0].self_attn.head_dim
    shape = Shape(config.hidden_size, head_dim, mlp_width, config.rms_norm_eps)
    return Head(shape, embedding, unembedding, shares, states)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    logging.getLogger("httpx").setLevel(logging.WARNING)
    torch.set_flush_denormal(True)  # a softmax's tiny gradients would slow every product
    main()

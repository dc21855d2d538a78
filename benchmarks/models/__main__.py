"""Write the models that the benchmarks run, each into a folder of its name under data/models.

    python -m benchmarks.models smollm2 qwen35-0.8b qwen3-next-80b

smollm2         the pretrained SmolLM2-135M-Instruct
qwen35-0.8b     Qwen3.5-0.8B's layer shapes, with seeded random weights
qwen35-tiny     the same architecture, small enough for functional checks
qwen35-tiny64   qwen35-tiny with the linear heads of 64 that vLLM's CPU kernel needs
qwen35-moe      the first layers of Qwen3.5-35B-A3B's shapes; four take 6.5 GiB
qwen3-next-80b  only a config, which is all that `warmturn simulate` reads

The first four also get model.gguf, the same weights in F16 for llama.cpp. For qwen35-moe,
`python -m benchmarks.llama convert` writes the GGUF files.
"""

from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import paths
from benchmarks.common.cli import argument_parser
from benchmarks.models import qwen
from benchmarks.models.gguf_file import write_gguf

NAMES = ("smollm2", *qwen.DENSE_SHAPES, "qwen35-moe", "qwen3-next-80b")


def write_in_both_formats(model: Any, tokenizer: Any, folder: Path) -> None:
    tokenizer.model_max_length = model.config.max_position_embeddings
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_gguf(model, tokenizer, folder / "model.gguf")


def write(name: str, folder: Path, moe_layers: int) -> None:
    if name == "qwen3-next-80b":
        qwen.write_qwen3_next_config(folder)
    elif name == "qwen35-moe":
        qwen.write_moe_model(folder, moe_layers)
    elif name == "smollm2":
        model = AutoModelForCausalLM.from_pretrained(qwen.SMOLLM2)
        write_in_both_formats(model, AutoTokenizer.from_pretrained(qwen.SMOLLM2), folder)
    else:
        tokenizer = qwen.qwen_tokenizer()
        write_in_both_formats(qwen.random_dense_model(name, tokenizer), tokenizer, folder)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("names", nargs="+", choices=NAMES, metavar="NAME")
    parser.add_argument("--dir", type=Path, default=paths.MODELS, help="holds the models' folders")
    parser.add_argument("--layers", type=int, default=4, help="of qwen35-moe")
    args = parser.parse_args()
    for name in args.names:
        write(name, args.dir / name, args.layers)
        print(args.dir / name)


if __name__ == "__main__":
    main()

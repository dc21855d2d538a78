"""Measures what quantisation costs in perplexity, beside llama.cpp on the same tokens.

python benchmarks/perplexity.py MODEL --gguf F16.gguf --llama-bin FOLDER

The text is Python's own language reference. As in llama-perplexity, it is cut into chunks, and the
second half of each is scored.
"""

import argparse
import math
import platform
import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoTokenizer

from warmturn.core.spec import StateClass
from warmturn.core.step import Span
from warmturn.models import find_model, load_model
from warmturn.ops.memory import Memory

CHUNK, PAGE = 512, 16
PAIRS = {None: "F16", "int8": "Q8_0", "int4": "Q4_0"}


def chunk_logits(model, tokens):
    """Those of the chunk's second half, in fresh memory."""
    tensors = {
        (part.layer, part.name): torch.zeros(
            (1 if part.kind is StateClass.RECURRENT else CHUNK, *part.shape),
            dtype=getattr(torch, part.dtype),
        )
        for part in model.spec.parts
    }
    pages = np.arange(CHUNK // PAGE)[:, None]
    span = Span(0, tokens, CHUNK // 2, 0, pages, pages, 0, ())
    return model.forward([span], Memory(PAGE, tensors, dict.fromkeys(tensors, 0)))


def ours(folder, chunks, quantization, exact):
    """Perplexity, mean KL divergence, and size. The first call fills `exact`, the reference."""
    model = load_model(folder, "cpu", quantization=quantization)
    losses, divergences = [], []
    for index, tokens in enumerate(chunks):
        scores = chunk_logits(model, tokens)[:-1].log_softmax(-1)
        targets = torch.from_numpy(tokens[CHUNK // 2 + 1 :]).long()
        losses.append(-scores.gather(1, targets[:, None]).mean().item())
        base = exact.setdefault(index, scores)
        divergences.append((base.exp() * (base - scores)).sum(-1).mean().item())
    return math.exp(np.mean(losses)), np.mean(divergences), model.weight_bytes


def theirs(tools, gguf, kind, scratch, count):
    """The same three figures. F16 comes first, and leaves its logits in `scratch`."""
    command = [tools / "llama-perplexity", "-f", scratch / "text", "--no-escape"]
    command += ["-c", CHUNK, "-b", CHUNK, "--chunks", count, "-t", torch.get_num_threads()]
    command += ["--kl-divergence-base", scratch / "logits"]
    if kind == "F16":
        report = run(*command, "-m", gguf)
        return figure(r"Final estimate: PPL =", report), 0.0, gguf.stat().st_size
    narrow = scratch / f"{kind}.gguf"
    run(tools / "llama-quantize", gguf, narrow, kind)
    report = run(*command, "-m", narrow, "--kl-divergence")
    found = figure(r"Mean PPL\(Q\) +:", report), figure(r"Mean +KLD:", report)
    return *found, narrow.stat().st_size


def their_tokens(scratch, count):
    """The file of logits begins with a tag of eight bytes, three counts, and the tokens."""
    return np.fromfile(scratch / "logits", np.int32, count * CHUNK, offset=20).reshape(-1, CHUNK)


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def figure(label, report):
    return float(re.search(rf"{label} *([\d.]+)", report)[1])


def show(name, perplexity, divergence, size):
    print(f"| {name} | {perplexity:.3f} | {divergence:.4f} | {size / 1e6:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--gguf", type=Path, help="the same weights, in F16")
    parser.add_argument("--llama-bin", type=Path, help="holds llama-perplexity and llama-quantize")
    parser.add_argument("--chunks", type=int, default=8)
    args = parser.parse_args()
    if bool(args.gguf) != bool(args.llama_bin):
        parser.error("--gguf and --llama-bin go together")
    folder = find_model(args.model)
    # Without its line breaks and indents, on which the two tokenizers differ.
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    text = text[: 8 * CHUNK * args.chunks]
    tokens = AutoTokenizer.from_pretrained(folder)(text, verbose=False).input_ids
    if not 2 <= args.chunks <= len(tokens) // CHUNK:
        parser.error(f"--chunks must be from 2 to {len(tokens) // CHUNK}")
    chunks = np.array(tokens[: args.chunks * CHUNK], np.int32).reshape(-1, CHUNK)
    print(f"{chunks.size} tokens of Python {platform.python_version()}'s reference\n")
    print("| Weights | Perplexity | KL divergence | MB |\n|---|---|---|---|")
    exact = {}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "text").write_text(text, encoding="utf-8")
        for quantization, kind in PAIRS.items():
            show(
                f"warmturn {quantization or 'unquantised'}",
                *ours(folder, chunks, quantization, exact),
            )
            if args.gguf:
                figures = theirs(args.llama_bin, args.gguf, kind, scratch, args.chunks)
                if not np.array_equal(their_tokens(scratch, args.chunks), chunks):
                    raise SystemExit("llama.cpp split the text into other tokens")
                show(f"llama.cpp {kind}", *figures)


if __name__ == "__main__":
    main()

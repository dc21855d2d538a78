"""Measure what quantisation costs in perplexity, beside llama.cpp on the same tokens.

    python -m benchmarks.perplexity data/models/smollm2 --gguf data/models/smollm2/model.gguf

The text is Python's own language reference. As in llama-perplexity, it is cut into chunks, and the
second half of each is scored. Without --gguf, only warmturn is measured. With it, both engines also
score one Q4_K_M file that llama.cpp makes.
"""

import math
import platform
import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoTokenizer

from benchmarks.common import paths
from benchmarks.common.cli import argument_parser, table_head, table_row
from benchmarks.llama import Llama
from warmturn.core.spec import StateClass, Tokens
from warmturn.core.step import Span
from warmturn.models import find_model, load_model
from warmturn.ops.memory import Memory

CHUNK = 512
PAGE = 16
# warmturn's quantisations, and llama.cpp's of the same width. The unquantised pair must be first.
PAIRS = {None: "F16", "int8": "Q8_0", "int4": "Q4_0"}
SHARED_KIND = "Q4_K_M"
LOGITS_HEADER_BYTES = 20  # in llama-perplexity's file: a tag of eight bytes, and three counts


class Quality(NamedTuple):
    perplexity: float
    divergence: float  # the mean KL divergence from the same engine's unquantised logits
    weight_bytes: int


class WarmturnScorer:
    """Owns the unquantised model's log-probabilities, which the first measurement supplies."""

    def __init__(self, chunks: Tokens) -> None:
        self._chunks = chunks
        self._unquantised: dict[int, torch.Tensor] = {}

    def measure(self, checkpoint: Path, quantization: str | None = None) -> Quality:
        model = load_model(checkpoint, "cpu", quantization=quantization)
        losses = []
        divergences = []
        for index, tokens in enumerate(self._chunks):
            scores = _second_half_logits(model, tokens)[:-1].log_softmax(-1)
            next_tokens = torch.from_numpy(tokens[CHUNK // 2 + 1 :]).long()
            losses.append(-scores.gather(1, next_tokens[:, None]).mean().item())
            exact = self._unquantised.setdefault(index, scores)
            divergences.append(kl_divergence(exact, scores))
        return Quality(math.exp(fmean(losses)), fmean(divergences), model.weight_bytes)


def kl_divergence(exact: torch.Tensor, scores: torch.Tensor) -> float:
    """Return the mean KL divergence of rows of log-probabilities from the exact ones."""
    return (exact.exp() * (exact - scores)).sum(-1).mean().item()


def reference_text(folder: Path, count: int) -> tuple[str, Tokens]:
    """Return the start of Python's reference, and its first `count` tokens if it has as many."""
    # Line breaks and indents are dropped, because the two tokenizers split them differently.
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    text = text[: 8 * count]  # a token has fewer than eight characters, on average
    tokens = AutoTokenizer.from_pretrained(folder)(text, verbose=False).input_ids
    return text, np.array(tokens[:count], np.int32)


def _second_half_logits(model: Any, tokens: Tokens) -> torch.Tensor:
    """Run one chunk in fresh memory, and return the logits of its second half."""
    tensors = {}
    for part in model.spec.parts:
        rows = 1 if part.kind is StateClass.RECURRENT else CHUNK
        dtype = getattr(torch, part.dtype)
        tensors[part.layer, part.name] = torch.zeros((rows, *part.shape), dtype=dtype)
    pages = np.arange(CHUNK // PAGE)[:, None]
    span = Span(
        start=0, tokens=tokens, logits=CHUNK // 2, slot=0, full=pages, window=pages, window_start=0
    )
    logits: torch.Tensor = model.forward([span], Memory(PAGE, tensors, dict.fromkeys(tensors, 0)))
    return logits


class LlamaScorer:
    """Owns a scratch folder with the text, and the F16 logits that the first measurement writes."""

    def __init__(self, llama: Llama, gguf: Path, text: str, chunks: Tokens, scratch: Path) -> None:
        self._llama = llama
        self._gguf = gguf
        self._chunks = chunks
        self._scratch = scratch
        (scratch / "text").write_text(text, encoding="utf-8")

    def measure(self, kind: str) -> Quality:
        if kind == "F16":
            report = self._score(self._gguf)
            self._check_tokens()
            return Quality(_figure("Final estimate: PPL =", report), 0.0, self._gguf.stat().st_size)
        quantized = self.file_of(kind)
        self._llama.quantize(self._gguf, quantized, kind)
        report = self._score(quantized, "--kl-divergence")
        perplexity = _figure(r"Mean PPL\(Q\) +:", report)
        return Quality(perplexity, _figure("Mean +KLD:", report), quantized.stat().st_size)

    def file_of(self, kind: str) -> Path:
        """Return the quantised file that `measure` writes."""
        return self._scratch / f"{kind}.gguf"

    def _score(self, weights: Path, *flags: str) -> str:
        return self._llama.run(
            "llama-perplexity",
            *("-m", weights, "-t", torch.get_num_threads()),
            *("-f", self._scratch / "text", "--no-escape"),
            *("-c", CHUNK, "-b", CHUNK, "--chunks", len(self._chunks)),
            *("--kl-divergence-base", self._scratch / "logits", *flags),
        )

    def _check_tokens(self) -> None:
        file = self._scratch / "logits"  # the tokens follow its header
        tokens = np.fromfile(file, np.int32, self._chunks.size, offset=LOGITS_HEADER_BYTES)
        if not np.array_equal(tokens, self._chunks.ravel()):
            raise SystemExit("llama.cpp split the text into other tokens")


def _figure(label: str, report: str) -> float:
    """Return the number that follows the regular expression `label`."""
    if not (match := re.search(rf"{label} *([\d.]+)", report)):
        raise SystemExit(f"llama-perplexity printed no {label!r}:\n{report[-2000:]}")
    return float(match[1])


def show(name: str, quality: Quality) -> None:
    megabytes = quality.weight_bytes / 1e6
    cells = [name, f"{quality.perplexity:.3f}", f"{quality.divergence:.4f}", f"{megabytes:.0f}"]
    print(table_row(cells), flush=True)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--gguf", type=Path, help="the same weights in F16, for llama.cpp")
    parser.add_argument(
        "--llama", type=Path, default=paths.LLAMA / "bin", help="holds llama.cpp's programs"
    )
    parser.add_argument("--chunks", type=int, default=8)
    args = parser.parse_args()
    folder = find_model(args.model)
    if args.chunks < 2:
        parser.error("--chunks must be at least 2")
    text, tokens = reference_text(folder, CHUNK * args.chunks)
    if len(tokens) < CHUNK * args.chunks:
        parser.error(f"--chunks must be from 2 to {len(tokens) // CHUNK}")
    chunks = tokens.reshape(-1, CHUNK)
    print(f"{chunks.size} tokens of Python {platform.python_version()}'s reference\n")
    print(table_head(["Weights", "Perplexity", "KL divergence", "MB"]))
    with tempfile.TemporaryDirectory() as scratch:
        ours = WarmturnScorer(chunks)
        peer = None
        if args.gguf:
            peer = LlamaScorer(Llama(args.llama), args.gguf, text, chunks, Path(scratch))
        for quantization, kind in PAIRS.items():
            show(f"warmturn {quantization or 'unquantised'}", ours.measure(folder, quantization))
            if peer:
                show(f"llama.cpp {kind}", peer.measure(kind))
        if peer:
            peer_quality = peer.measure(SHARED_KIND)
            show(f"warmturn {SHARED_KIND}", ours.measure(peer.file_of(SHARED_KIND)))
            show(f"llama.cpp {SHARED_KIND}", peer_quality)


if __name__ == "__main__":
    main()

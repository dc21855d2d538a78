"""Measure warmturn on one GPU, beside transformers' `generate` and the GPU's own ceilings.

The models have seeded random weights at published shapes, so nothing is downloaded. Linux only,
since the disk tier's files must be dropped from the page cache. docs/cuda.md gives the method.
"""

import json
import logging
import shutil
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.common.cli import argument_parser
from benchmarks.gpu.ceilings import Ceilings, best_possible, measure_ceilings
from benchmarks.gpu.engine import DEFAULT, VARIANTS, measure_warmturn
from benchmarks.gpu.link import load_rate
from benchmarks.gpu.models import SHAPES, Model
from benchmarks.gpu.peer import measure_transformers
from benchmarks.gpu.report import Figures, table
from benchmarks.gpu.timing import free_gpu_memory
from warmturn.core.spec import StateClass
from warmturn.errors import ConfigError
from warmturn.models.loading import resolve_device

_PEER = "transformers"
_MODELS = ["Qwen3-4B", "Qwen3.5-4B", "Qwen3.5-35B-A3B-8-layers"]
# Rounding in bfloat16 stays well below this, and logits from other state differ by about 1 or more.
_MOST_LOGPROB_GAP = 0.5


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    engines = [*VARIANTS, _PEER]
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=_MODELS)
    parser.add_argument("--engines", nargs="+", choices=engines, default=engines)
    parser.add_argument("--folder", type=Path, help="on the drive to measure, with 25 GiB free")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args(argv)
    try:
        device = resolve_device(arguments.device)
    except ConfigError as error:
        sys.exit(str(error))
    if device.type == "cuda":
        torch.cuda.set_device(device)

    problems = []
    with tempfile.TemporaryDirectory(dir=arguments.folder) as temporary:
        ceilings = measure_ceilings(Path(temporary), device)
        print(ceilings, flush=True)
        report: dict[str, Any] = {"ceilings": ceilings._asdict()}
        for name in arguments.models:
            folder = Path(temporary) / name
            model = Model(name, folder / "model", device)
            results = _measure(name, model, ceilings, arguments)
            problems += _problems(name, results)
            report[name] = {engine: asdict(figures) for engine, figures in results.items()}
            if arguments.json:
                arguments.json.write_text(json.dumps(report, indent=1))
            shutil.rmtree(folder)
    if problems:
        sys.exit("\n".join(problems))


def _measure(
    name: str, model: Model, ceilings: Ceilings, arguments: Namespace
) -> dict[str, Figures]:
    """Measure each engine, and print the table. It is also printed if one fails or is stopped."""
    results = {}
    free_gpu_memory()
    peer = model.create()
    if _PEER in arguments.engines:
        results[_PEER] = measure_transformers(model, peer)
    del peer
    rate = load_rate(model)
    share = rate / ceilings.link
    print(f"{name}: a load from host RAM moves {rate / 1e9:.3g} GB/s ({share:.0%} of the link)")
    variants = [engine for engine in arguments.engines if engine != _PEER]
    if not model.spec.of(StateClass.RECURRENT):
        variants = [variant for variant in variants if variant != "replayssm"]
    try:
        for variant in variants:
            free_gpu_memory()
            started = time.perf_counter()
            results[variant] = measure_warmturn(model, variant, model.folder.with_name("cache"))
            print(f"{name}, {variant}: took {time.perf_counter() - started:.0f} s", flush=True)
    finally:
        print(f"\n{table(name, results, best_possible(model, ceilings))}\n", flush=True)
    return results


def _problems(name: str, results: dict[str, Figures]) -> list[str]:
    if DEFAULT not in results:
        return []
    problems = []
    for source, gap in results[DEFAULT].logprob_gap.items():
        if not gap <= _MOST_LOGPROB_GAP:
            problems.append(f"{name}: the {source} turn differs from transformers by {gap:.2f}")
        if source not in results[DEFAULT].first_token_ms:
            problems.append(f"{name}: no {source} turn found its state where it should have")
    return problems


if __name__ == "__main__":
    # warmturn's log says which kernels it chose, and which fell back.
    logging.basicConfig(format="%(message)s", stream=sys.stdout)
    logging.getLogger("warmturn.runner").setLevel(logging.INFO)
    logging.getLogger("warmturn.api").setLevel(logging.ERROR)  # the models have no chat template
    transformers.logging.disable_progress_bar()
    main()

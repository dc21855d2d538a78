"""Each codec's ratio and speed on the objects that an engine stores.

Window KV is the model's own, served as a Mistral with a window. Recurrent state comes from
Qwen3.5-0.8B's shapes with seeded random weights, so a trained model's may pack differently.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.common.cli import table_head, table_row
from benchmarks.common.stepped import SteppedEngine
from benchmarks.models import qwen
from warmturn.core.spec import StateClass, Tokens
from warmturn.models import load_model
from warmturn.store.disk import DiskTier
from warmturn.store.extents import CPU
from warmturn.store.packing.codecs import ZSTD, Codec, ExponentCodec
from warmturn.store.packing.runs import Run, runs_of

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

WINDOW = 256
HYBRID_LAYERS = 4
CODECS: dict[str, Codec] = {"byte planes": ZSTD, "exponents": ExponentCodec(CPU)}


class Sample(NamedTuple):
    raw: Tensor
    runs: list[Run]


def stored_sample(folder: Path, tokens: Tokens, kind: StateClass, dtype: str = "auto") -> Sample:
    """Run a prompt, and return the last of the largest objects of one class that it leaves."""
    model = load_model(folder, "cpu", dtype)
    with tempfile.TemporaryDirectory() as name:
        engine = SteppedEngine(model, Path(name), pack="none")
        engine.ask(tokens, 1)
        engine.cache.save_all()
        engine.finish_copies()
        engine.loop.close()
        disk = DiskTier(Path(name), model.fingerprint, 2**40)
        records = [record for record in disk.scan() if record.kind is kind]
        record = max(records, key=lambda record: (record.nbytes, record.end))
        raw = disk.read(record)
    assert isinstance(raw, Tensor)
    return Sample(raw, runs_of(engine.cache.config.layout, record))


def in_bfloat16(sample: Sample) -> Sample:
    """Return the same state as a model that kept it all in bfloat16 would store it."""
    pieces = []
    runs = []
    offset = 0
    for run in sample.runs:
        numbers = sample.raw[run.offset : run.offset + run.nbytes].view(run.dtype)
        pieces.append(numbers.bfloat16().view(torch.uint8))
        runs.append(run._replace(offset=offset, dtype=torch.bfloat16))
        offset += len(pieces[-1])
    return Sample(torch.cat(pieces), runs)


def samples(model: Path, tokens: Tokens) -> Iterator[tuple[str, Sample]]:
    yield "Full KV, bfloat16", stored_sample(model, tokens, StateClass.FULL)
    yield "Full KV, float32", stored_sample(model, tokens, StateClass.FULL, "float32")
    with tempfile.TemporaryDirectory() as name:
        config = json.loads((model / "config.json").read_text())
        config |= {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
        Path(name, "config.json").write_text(json.dumps(config | {"sliding_window": WINDOW}))
        for weights in model.glob("*.safetensors*"):
            Path(name, weights.name).symlink_to(weights.resolve())
        yield "Window KV, bfloat16", stored_sample(Path(name), tokens, StateClass.WINDOW)
    with tempfile.TemporaryDirectory() as name:
        tokenizer = qwen.qwen_tokenizer()
        hybrid = qwen.random_dense_model("qwen35-0.8b", tokenizer, num_hidden_layers=HYBRID_LAYERS)
        hybrid.save_pretrained(name)
        snapshot = stored_sample(Path(name), tokens, StateClass.RECURRENT)
    yield "Recurrent, float32 (random weights)", snapshot
    yield "Recurrent, bfloat16 (random weights)", in_bfloat16(snapshot)


def rate(work: Callable[[], object], nbytes: int, rounds: int) -> str:
    """Return the best rate in GB/s, by this thread's CPU time."""
    times = []
    for _ in range(rounds):
        started = time.thread_time()
        work()
        times.append(time.thread_time() - started)
    return f"{nbytes / min(times) / 1e9:.2f}"


def rows(sample: Sample, rounds: int) -> Iterator[list[str]]:
    """Yield each codec's name, ratio and rates. Plain zstd comes first, as the baseline."""
    raw, runs = sample
    nbytes = len(raw)
    compress = partial(zstd.compress, raw.numpy().data, 1)
    frame = compress()
    rates = [rate(work, nbytes, rounds) for work in (compress, partial(zstd.decompress, frame))]
    yield ["zstd level 1", f"{len(frame) / nbytes:.3f}", *rates]
    for name, codec in CODECS.items():
        pack = partial(codec.pack, raw, runs)
        packed = pack()
        assert packed is not None
        unpack = partial(codec.unpack, packed, nbytes)
        assert torch.equal(unpack(), raw)
        rates = [rate(work, nbytes, rounds) for work in (pack, unpack)]
        yield [name, f"{packed.nbytes / nbytes:.3f}", *rates]


def report(model: Path, tokens: Tokens, rounds: int) -> None:
    named_samples = list(samples(model, tokens))
    torch.set_num_threads(1)
    print(table_head(["State", "Codec", "Packed over raw", "Pack, GB/s", "Unpack, GB/s"]))
    for name, sample in named_samples:
        for row in rows(sample, rounds):
            print(table_row([name, *row]))

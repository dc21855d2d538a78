"""Both codecs give back any bytes, and the durable one refuses bytes that it did not write."""

import math
import random
import struct
import tracemalloc

import numpy as np
import pytest
import torch
from xxhash import xxh3_64_intdigest

from warmturn.core.commands import Record
from warmturn.core.layout import Layout
from warmturn.core.spec import Part, StateClass, StateSpec
from warmturn.store.extents import CPU
from warmturn.store.format import DamagedError
from warmturn.store.packing import byte_planes, exponents
from warmturn.store.packing.byte_planes import zstd
from warmturn.store.packing.calibration import unpack_rate
from warmturn.store.packing.codecs import ZSTD, ExponentCodec
from warmturn.store.packing.runs import Run, runs_of

CODECS = {"zstd": ZSTD, "exponents": ExponentCodec(CPU)}
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, 3e38]


def numbers(run, generator, spread=1.0):
    scales = torch.randn(run.channels, generator=generator).mul(spread).exp()
    return torch.randn(run.lines, run.channels, generator=generator) * scales


def random_bytes(run, rng, generator):
    """Bytes that are like state, or state with special values, or leftovers of another kind."""
    kind = rng.choice(["state"] * 4 + ["special", "wide", "noise", "poison", "zeros"])
    if kind == "noise":
        return torch.randint(256, (run.nbytes,), dtype=torch.uint8, generator=generator)
    if kind in ("poison", "zeros"):
        return torch.full((run.nbytes,), 255 * (kind == "poison"), dtype=torch.uint8)
    values = numbers(run, generator).view(-1)
    if kind == "wide":
        values *= torch.randn(len(values), generator=generator).mul(2).exp()
    if kind == "special":
        for value in SPECIAL:
            values[rng.randrange(len(values))] = value
    return values.to(run.dtype).view(torch.uint8)


def random_object(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    kind = rng.choice(list(StateClass))
    shapes = [(rng.randint(1, 40), rng.choice([1, 3, 8, 64])) for _ in range(2)]
    dtypes = rng.choices(["bfloat16", "bfloat16", "float32", "float16"], k=2)
    parts = [
        Part(layer, "scan", kind, shapes[choice], dtypes[choice])
        for layer, choice in enumerate(rng.choices([0, 1], k=rng.randint(1, 6)))
    ]
    spec = StateSpec(tuple(parts), window=8)
    if rng.random() < 0.2:
        spec = spec.narrowed(rng.choice(["fp8", "int8"]), "int8")
    layout = Layout(spec)
    tokens = rng.choice([1, 2, 7, 33])
    size = layout.object_bytes(kind, tokens)
    runs = runs_of(layout, Record(b"", b"", b"", kind, 5, 5 + tokens, np.zeros(0, np.int32), size))
    assert [run.offset for run in runs[1:]] + [size] == [run.offset + run.nbytes for run in runs]
    return torch.cat([random_bytes(run, rng, generator) for run in runs]), runs


@pytest.mark.parametrize("name", CODECS)
def test_any_object_comes_back_bit_for_bit_or_stays_raw(name, monkeypatch):
    monkeypatch.setattr(byte_planes, "_CHUNK_BYTES", 2**16)
    monkeypatch.setattr(exponents, "_BLOCK_BYTES", 2**14)
    codec, packed_count, bits = CODECS[name], 0, set()
    for seed in range(150):
        raw, runs = random_object(seed)
        original = raw.clone()
        packed = codec.pack(raw, runs)
        assert torch.equal(raw, original)
        if packed is not None:
            assert 0 < packed.nbytes < len(raw)
            assert torch.equal(codec.unpack(packed, len(raw)), original), seed
            packed_count += 1
            bits |= {block.bits for block in packed.blocks}
    assert packed_count > 60
    assert name == "zstd" or bits == {0, 3, 4}


@pytest.mark.parametrize("name", CODECS)
def test_every_bfloat16_comes_back(name):
    run = Run(0, torch.bfloat16, 4096, 256)
    values = numbers(run, torch.Generator().manual_seed(0)).bfloat16().view(torch.int16)
    values[1::16] = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(256, 256)
    raw = values.view(torch.uint8).view(-1)
    assert torch.equal(CODECS[name].unpack(CODECS[name].pack(raw, [run]), len(raw)), raw)


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize(("dtype", "most"), [(torch.bfloat16, 0.72), (torch.float32, 0.86)])
def test_numbers_like_kv_pack_nearly_to_their_entropy(name, dtype, most):
    run = Run(0, dtype, 512, 128)
    values = numbers(run, torch.Generator().manual_seed(0), spread=0.5)
    raw = values.to(dtype).view(torch.uint8).view(-1)
    assert CODECS[name].pack(raw, [run]).nbytes < most * len(raw)


@pytest.mark.parametrize("name", CODECS)
def test_an_empty_object_stays_raw(name):
    empty = torch.zeros(0, dtype=torch.uint8)
    assert CODECS[name].pack(empty, [Run(0, torch.bfloat16, 0, 8)]) is None


def test_changed_packed_bytes_are_refused_or_change_nothing():
    run = Run(0, torch.bfloat16, 8, 32)
    raw = (
        numbers(run, torch.Generator().manual_seed(0)).bfloat16().view(torch.uint8).numpy().ravel()
    )
    packed = byte_planes.pack(raw, [(len(raw), 2)])
    variants = [packed[:size] for size in range(len(packed))] + [np.append(packed, packed[:1])]
    for at in range(len(packed)):
        variants.append(packed.copy())
        variants[-1][at] ^= 1 << at % 8
    refused = 0
    for variant in variants:
        into = np.empty_like(raw)
        try:
            byte_planes.unpack(variant, into)
        except DamagedError:
            refused += 1
        else:
            assert np.array_equal(into, raw)
    assert refused > 0.99 * len(variants)


@pytest.mark.parametrize("window_log", [17, 27])
@pytest.mark.parametrize("claimed", [2**16, 2**26])
def test_a_frame_that_expands_too_far_is_refused_in_little_memory(window_log, claimed):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: window_log})
    frame = b"".join(compressor.compress(bytes(2**20)) for _ in range(64)) + compressor.flush()
    chunk = struct.pack("<BIQI", 1, claimed, xxh3_64_intdigest(bytes(2**16)), len(frame)) + frame
    tracemalloc.start()
    try:
        with pytest.raises(DamagedError):
            byte_planes.check(np.frombuffer(chunk, np.uint8), claimed)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_calibration_gives_a_rate_unless_the_type_stays_raw():
    for dtype in (torch.bfloat16, torch.float32, torch.float16, torch.float8_e4m3fn, torch.int8):
        assert 0 < unpack_rate(ZSTD, 4, dtype) < math.inf
    assert 0 < unpack_rate(CODECS["exponents"], 4) < math.inf
    assert unpack_rate(CODECS["exponents"], 4, torch.float16) == math.inf

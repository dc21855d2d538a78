"""Joining and choosing a weight's rows, whose numbers are a range wherever they can be."""

import random

import pytest
import torch
from torch.overrides import TorchFunctionMode

from warmturn.ops.backend import Backend
from warmturn.ops.native import library
from warmturn.ops.native.backend import NativeBackend
from warmturn.ops.weights import Source, Weight


def _named(name, matrix):
    return Weight.of(Source(name, tuple(matrix.shape), matrix.dtype, lambda _, rows: matrix[rows]))


def _random_weight(rng, depth):
    """Return a weight that is made by joins and choices, and the values that it must have."""
    if not depth:
        seed = rng.randrange(4)
        matrix = torch.arange(3.0 * (seed + 2)).view(-1, 3) + 20 * seed
        return _named(f"matrix {seed}", matrix.half() if seed == 3 else matrix), matrix
    weights, matrices = zip(*(_random_weight(rng, depth - 1) for _ in range(2)), strict=True)
    weight, matrix = Weight.concatenate(weights), torch.cat(matrices)
    for _ in range(rng.randrange(3)):
        first = rng.randrange(len(matrix))
        rows = range(first, rng.randint(first + 1, len(matrix)), rng.randint(1, 2))
        if rng.random() < 0.4:
            rows = torch.tensor(rng.choices(range(len(matrix)), k=rng.randint(1, 9)))
        weight, matrix = weight.take(rows), matrix[torch.as_tensor(rows)]
    return weight, matrix


def test_any_joins_and_choices_give_their_rows_under_a_name_of_their_own():
    rng = random.Random(0)
    by_name = {}  # packed weights are found again by it
    for _ in range(200):
        weight, matrix = _random_weight(rng, rng.randint(1, 2))
        assert weight.floats().equal(matrix)
        for part in weight.parts():
            values = matrix[part.outputs]
            assert by_name.setdefault(part.source.name, values).equal(values)


@pytest.mark.parametrize("rows", [range(2, 5), range(-1, 2), torch.tensor([4]), torch.tensor([-1])])
def test_rows_that_a_weight_lacks_are_refused(rows):
    with pytest.raises(IndexError, match="4 outputs"):
        Weight.of(torch.ones(9, 2)).take(range(3, 7)).take(rows)


class LargestIndex(TorchFunctionMode):
    """Notes the size of the largest int64 tensor that is made."""

    size = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype == torch.int64:
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize("is_native", [False, True])
def test_a_table_in_shards_is_cut_and_read_without_a_number_for_each_row(is_native, monkeypatch):
    """qwen4_exp's published table has 320 million rows, so each such list would take 2.4 GiB."""
    if is_native and library.load() is None:
        pytest.skip("needs the native kernels")
    backend = NativeBackend(torch.float32, library.load()) if is_native else Backend()
    monkeypatch.setattr("warmturn.ops.weights._TILE_ELEMENTS", 256 * 8)
    matrix = torch.randn(4000, 8)
    with LargestIndex() as largest:
        shards = [_named(f"shard {n}", shard) for n, shard in enumerate(matrix.split(300))]
        table = backend.embedding(Weight.concatenate(shards).take(range(1000, 4000)))
    assert largest.size <= 256
    assert table.rows(torch.arange(3000)).equal(matrix[1000:])

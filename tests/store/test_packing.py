"""KV parts of different widths share rows without touching each other."""

import random

import pytest
import torch

from warmturn.core.layout import Layout
from warmturn.core.spec import Part, StateClass, StateSpec
from warmturn.store.device_pool import DevicePool


@pytest.mark.parametrize("seed", range(10))
def test_parts_of_any_widths_never_overlap(seed):
    rng = random.Random(seed)
    kinds = (StateClass.FULL, StateClass.WINDOW)
    parts = [
        Part(layer, "k", rng.choice(kinds), (2, rng.choice([1, 3, 8, 20, 64])), dtype)
        for layer, dtype in enumerate(rng.choices(["float32", "bfloat16"], k=12))
    ]
    layout = Layout(StateSpec(tuple(parts), window=8), page_tokens=4)
    pool = DevicePool(layout, 1 + layout.window_columns, 1, torch.device("cpu"))

    def page(part):
        key = part.layer, part.name
        number = pool.columns[key] + (part.kind is StateClass.WINDOW)
        return pool.tensors[key][4 * number : 4 * number + 4]

    for part in parts:
        page(part).fill_(part.layer)
    for part in parts:
        assert page(part).shape == (4, *part.shape) and (page(part) == part.layer).all()
    for kind in kinds:
        assert layout.token_bytes[kind] < 2 * layout.spec.nbytes(kind) + layout.row_bytes

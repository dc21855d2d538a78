import random

import numpy as np
import torch

from warmturn.store.extents import Extents


def test_planes_are_paired_with_their_bytes_wherever_the_object_is_cut():
    rng = random.Random(0)
    for seed in range(200):
        count, stride = rng.randint(1, 6), rng.randint(1, 9)
        offset = rng.randrange(stride)
        width = rng.randint(1, stride - offset)
        sizes = np.random.default_rng(seed).multinomial(count * stride, [1 / 4] * 4)
        # Each part has memory of its own, so that a pair that runs past its part's end fails.
        data = Extents([torch.zeros(n).byte() for n in sizes if n])
        planes = torch.arange(1, count * width + 1).byte().view(count, width)
        for paged, flat in data.pair(planes, offset, stride):
            flat.copy_(paged)
        expected = torch.zeros(count, stride).byte()
        expected[:, offset : offset + width] = planes
        assert torch.equal(data.joined(), expected.flatten())

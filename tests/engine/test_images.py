"""Prompts with images, through the real step loop, against transformers' multimodal forward."""

import pytest
import seeing
from seeing import Rig, picture, words


@pytest.mark.parametrize("kernels", ["auto", pytest.param("torch", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", seeing.families())
def test_a_history_with_images_hits_from_each_tier(family, kernels, tmp_path):
    rig = Rig(
        family, tmp_path, kernels=kernels, host_cache=2**24, separate_host=True, step_tokens=13
    )
    first = rig.ask([*words(9, 1), picture(1), *words(6, 2), picture(2, 24, 50), *words(5, 3)])
    assert (first.cached, first.encoded) == (0, 2)
    parts, length = first.parts + first.reply, len(first.history)
    for seed, tier in enumerate(("device", "host", "disk")):
        if tier == "host":
            rig.push_down(1)
            rig.settle()
        elif tier == "disk":
            rig.restart()
        turn = rig.ask([*parts, *words(7, 4 + seed)])
        assert turn.reuse.restored == {tier: length - 1}
        assert turn.encoded == 0
        parts, length = turn.parts + turn.reply, len(turn.history)
    rig.close()

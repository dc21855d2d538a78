"""Two and four ranks against one, for every kind of layer."""

import pytest
import tiny
from sharded import Sharded, gap

from warmturn.models.config import read_config
from warmturn.models.shape import spec_from

# Falcon-H1's tiny config has 6 recurrent heads, which four ranks cannot divide.
_FOR_FOUR = {"falcon_h1": {"mamba_n_heads": 12}}


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("family", tiny.families())
def test_ranks_give_the_logits_of_transformers(tmp_path, drive, tokens, family, size):
    hf_model = tiny.save(family, tmp_path, **_FOR_FOUR.get(family, {}))
    sharded = Sharded(tmp_path, size)
    assert gap(sharded.logits(drive, tokens), tiny.oracle(hf_model, tokens)) < 1e-4
    assert sharded.spec == spec_from(read_config(tmp_path / "config.json"), "auto", size)

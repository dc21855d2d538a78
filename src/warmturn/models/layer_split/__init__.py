"""LayerSplit: ranks divide a prefill's tokens, and each keeps the state of only its own layers.

`core/layer_split.py` says which rank owns which layer. Start at `model.split_layers`.

- model.py: one rank's model, and the wrappers around the operators that touch state
- passes.py: what those operators do in a forward pass, and what the ranks exchange for them
- division.py: which rank computes which tokens, and how their rows are gathered again
- histories.py: broadcasts each layer's KV into a scratch buffer, ahead of its attention
- scratch.py: the scratch buffers, and which of their pages stand for which of the pool's
"""

from warmturn.models.layer_split.model import (
    SplitModel,
    reserve_scratch,
    split_layers,
    take_broadcast_bytes,
)

__all__ = ["SplitModel", "reserve_scratch", "split_layers", "take_broadcast_bytes"]

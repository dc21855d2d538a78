"""Makes transformers' layers run in few launches, on a back end with fused element-wise kernels.

It keeps transformers' modules, and gives those that it knows another `forward`. So their hooks
still run, and a module of any other class works as before. Start at `model.py`.

`joining.py` turns several linear layers into one product. `norms.py`, `attention.py`, `mlps.py`,
`recurrent.py` and `decoder.py` each have one kind of module.
"""

from warmturn.models.fusing.model import fuse_layers

__all__ = ["fuse_layers"]

"""Tensor parallelism: makes transformers' model into one rank's share of it.

Each part of a layer keeps some of its heads or channels, with the rows of the matrices that compute
them and the columns of the matrix that reads them. The ranks' outputs then add up to the whole.

    model.py      `Sharding`: the two steps of loading, to cut the model and to join the ranks
    sizes.py      the numbers of ranks that a model's config allows
    parts.py      finds the parts of the decoder layers, and tells what kind each is
    share.py      which heads, channels and tokens a rank has
    attention.py  cuts attention
    recurrent.py  cuts recurrent layers
    mlps.py       cuts MLPs and experts
    matrices.py   cuts one matrix or small parameter
    modules.py    the modules that only a sharded model has
"""

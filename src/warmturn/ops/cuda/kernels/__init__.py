"""The Triton kernels. Only a model's shapes are compiled in: lengths come from `Step`.

Activations are contiguous. Pools have a stride between rows, and may hold NaN wherever nothing has
been written, so no load reaches such a place. Sizes that end in _BLOCK are powers of two.
"""

"""The Triton kernels. Only a model's shapes are compiled in. Lengths come from `StepMetadata`.

Activations are contiguous, and the pools of pages and slots have a stride between their rows. A
pool may hold NaN wherever nothing has been written, so every load masks such places out. Sizes
that end in _BLOCK are those of tiles, and are powers of two.
"""

"""The Triton kernels. Only a model's shapes are compiled in. Lengths come from `StepMetadata`.

A tensor is contiguous unless the kernel takes its strides, as it does for the pools of pages and
slots. A pool may hold NaN wherever nothing has been written, so every load masks such places out.
Sizes that end in _BLOCK are those of tiles, and are powers of two.
"""

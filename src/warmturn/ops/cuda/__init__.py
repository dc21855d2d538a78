"""Triton kernels and CUDA graphs. Importing the kernels needs the `cuda` extra."""

"""The launches that the compile test compiles for each chip.

Each module has `launch_all(backend, published)`, which calls operators on CPU tensors. Nothing is
computed. With `published` it uses published models' shapes, and otherwise one small case a kernel.
"""

"""Measures and checks warmturn on one GPU. docs/cuda.md gives the method.

__main__  the benchmark
check     `make check-gpu`: the machine, the tests and a part of the benchmark
machine   describes the machine, for a bug report
models    checkpoints with random weights, and the cases to run on them
ceilings  what the device can do, and so what a model could
link      loads from host RAM, without a model
engine    warmturn's figures
peer      transformers' figures
timing    clocks
report    the table
"""

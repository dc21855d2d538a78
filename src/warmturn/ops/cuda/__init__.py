"""The back end for NVIDIA's and AMD's GPUs. Importing it needs Triton.

`backend.py` joins the operators. Each has a file that chooses its kernel, and files with the same
first word for its candidates and trials: `attention.py`, `recurrent.py`, `products.py` and
`elementwise.py`. `choice.py` holds the candidates against torch.

Our Triton kernels are in `kernels/`. `launch.py` launches them, and `chip.py` has the limits that
their tiles depend on. `stacks.py` holds narrow and experts' weights, and `slots.py` copies slots.

`graphs.py` replays decodes, `graph_inputs.py` has the graphs' buffers, and `capture.py` captures.
"""

"""The operators that hold state or take most of the time: attention, scans and matrix products.

They know tensors and spans, and nothing of any model family. `backend.py` is the interface, and
`select.py` chooses among its implementations: `reference/` (torch), `native/` (C) and `cuda/`.
`narrow.py` defines how they all keep KV in one byte a value. `weights.py` and `columns.py`
describe, join and cut matrices that have not been read yet. `batch.py` holds one step's inputs,
which `metadata.py` lays out for the kernels and `uploads.py` sends to the device. `elementwise.py`
has the norms, rotations, gates and routers between the products.
"""

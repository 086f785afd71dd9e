"""Kernels: the arithmetic inside one task. They know nothing of Dask or of stores.

`backend.Backend` lists every kernel that depends on the device, and says how to add one. `cpu/` and `cuda/`
implement it, and `dispatch` picks the one that a task uses. The other modules serve both.
"""

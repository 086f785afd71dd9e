"""Dask's private names by which the layers of an array are recognised.

Without one of them, the operations that it stands for are left to Dask, which computes their blocks.
"""

from __future__ import annotations

from typing import Any

from daskblas._compat import Private

_STORED = "stored arrays are read by Dask's own tasks, which is slower and misses a change during a run"
_ELEMENTWISE = "element-wise operations on operands are left to Dask, which is slower"

BLOCKWISE = Private("dask.blockwise:Blockwise", _STORED)
ARRAY_SLICE_DEP = Private("dask.layers:ArraySliceDep", _STORED)
GETTER = Private("dask.array.core:getter", _STORED)
GETTER_INLINE = Private("dask.array.core:getter_inline", _STORED)
GETTER_NOFANCY = Private("dask.array.core:getter_nofancy", _STORED)
BLOCKWISE_TOKEN = Private("dask.blockwise:blockwise_token", _ELEMENTWISE)
ENFORCE_DTYPE = Private("dask.array.core:_enforce_dtype", f"some {_ELEMENTWISE}")
ASTYPE = Private("dask.array.chunk:astype", "casts of operands are left to Dask, which is slower")
GETITEM = Private("dask.array.chunk:getitem", "slices of operands are left to Dask, which is slower")
KEY_SPLIT = Private("dask.utils:key_split", "arrays and tasks are shown by their full names")


def is_function(item: Any, *names: Private) -> bool:
    return item is not None and any(item is name.value for name in names)


def is_instance(item: Any, kind: Private) -> bool:
    return isinstance(item, kind.value or ())


def short_name(name: Any) -> str:
    """The name of a dask array or a task, without its hash."""
    return (KEY_SPLIT.value or str)(name)

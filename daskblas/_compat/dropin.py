"""What `accelerate` needs of Dask's internals."""

from __future__ import annotations

from typing import Any

from daskblas._compat import Private

META = Private("dask.array:Array._meta", "accelerate() leaves all dask arrays to Dask")


def empty_chunk(array: Any) -> Any:
    """An empty array of the type and dtype of a dask array's chunks; None if Dask does not tell."""
    return None if META.value is None else array._meta

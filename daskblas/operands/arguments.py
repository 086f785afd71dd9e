"""What callers pass, as checked dask arrays."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass, replace
from typing import Any

import dask
import dask.array as da
import numpy as np
import zarr
from dask.array.core import normalize_chunks

from daskblas.errors import DtypeError, ShapeError, UsageError
from daskblas.kernels.cuda import is_device_array
from daskblas.operands.expression import Apply, Operand
from daskblas.operands.opened import warn_if_packed
from daskblas.operands.sources import Stored
from daskblas.operands.tracing import trace
from daskblas.operands.upstream import opened_layers
from daskblas.plan.grid import halve
from daskblas.storage.encoding import document_of, is_regular
from daskblas.storage.reader import PACKING_ATTRIBUTES, StoredArray

Chunks = tuple[tuple[Any, ...], ...]


@dataclass(frozen=True)
class Argument:
    name: str
    array: da.Array
    chunks: Chunks
    """The chunks that `dask.array` would see; those of a NumPy array are cut smaller to suit the budget."""

    @property
    def is_sized(self) -> bool:
        return not any(map(math.isnan, self.array.shape))

    def conjugate(self) -> Argument:
        return replace(self, array=da.conj(self.array)) if self.array.dtype.kind == "c" else self

    def operand(self) -> Operand:
        if not self.is_sized:
            raise ShapeError(f"{self.name} has unknown chunk sizes: call compute_chunk_sizes() on it first")
        return trace(self.array)


def refuse_query_planning() -> None:
    if dask.config.get("array.query-planning", None):
        raise UsageError("daskblas builds its own graphs: turn off Dask's array.query-planning")


def stored_as_dask(array: StoredArray) -> da.Array:
    refuse_query_planning()
    meta = np.empty((0,) * array.ndim, array.dtype)
    chunks = array.encoding.chunk.shape
    return da.from_array(array, chunks, name=f"from-zarr-{array.token}", fancy=False, asarray=True, meta=meta)


def argument(value: Any, name: str, memory: int) -> Argument:
    """Check `value` without computing or reading any of it. `memory` is what a task may use."""
    refuse_query_planning()
    if "xarray" in sys.modules and isinstance(value, sys.modules["xarray"].DataArray):
        warn_if_packed(name, [key for key in PACKING_ATTRIBUTES if key in value.attrs])
        if value.chunks is None and not value.variable._in_memory:
            value = value.chunk(value.encoding.get("preferred_chunks") or "auto")
        value = value.data
    if isinstance(value, zarr.Array):
        # Dask would name the array by pickling it, which empties a zip store that is open for writing.
        regular = is_regular(document_of(value))
        value = _adopted(value) if regular else da.from_zarr(value)
    if is_device_array(value):
        value = da.from_array(value, _small_chunks(value, memory), asarray=False)
    if isinstance(value, da.Array):
        _check_plain(value._meta, name)
        _warn_of_raw_arrays(value)
        return Argument(name, value, value.chunks)
    if dask.is_dask_collection(value) or isinstance(value, str | bytes | zarr.Group | dict):
        raise DtypeError(f"{name} must be a dask, NumPy, zarr or xarray array, not a {type(value).__name__}")
    _check_plain(value, name)
    return _from_numpy(np.asarray(value), name, memory)


def _adopted(array: zarr.Array[Any]) -> da.Array:
    stored = StoredArray.adopt(array)
    warn_if_packed(stored.folder, stored.packing)
    return stored_as_dask(stored)


def _check_plain(chunk: Any, name: str) -> None:
    if isinstance(chunk, np.ma.MaskedArray):
        raise DtypeError(f"{name} is a masked array, and its mask would be lost: fill it first (ma.filled)")
    foreign = hasattr(chunk, "__array_function__") or hasattr(chunk, "toarray")
    if foreign and not (isinstance(chunk, np.ndarray) or is_device_array(chunk)):
        kind = f"{type(chunk).__module__.split('.')[0]}.{type(chunk).__name__}"
        raise DtypeError(f"{name} has chunks of type {kind}, but daskblas needs dense NumPy or CuPy chunks")


def _warn_of_raw_arrays(array: da.Array) -> None:
    for _, source, operand in opened_layers(array.dask):
        [leaf] = operand.leaves
        if isinstance(source, StoredArray) or not isinstance(leaf.source, Stored):
            continue  # from_zarr has warned
        decoded = any(isinstance(node, Apply) and node.label.startswith("xarray.") for node in operand.nodes)
        # xarray has nothing to decode where the fill value of floats is NaN.
        harmless = not isinstance(source, zarr.Array) and leaf.dtype.kind in "fc"
        if not decoded:
            names = [key for key in leaf.source.array.packing if not (harmless and key == "_FillValue")]
            warn_if_packed(leaf.source.array.folder, names)


def _small_chunks(values: Any, memory: int) -> Any:
    return halve(values.shape, min(memory // 32, 2**25) // values.itemsize) if values.size else -1


def _from_numpy(values: np.ndarray[Any, Any], name: str, memory: int) -> Argument:
    if values.dtype.hasobject or not values.itemsize:
        raise DtypeError(f"{name} has dtype {values.dtype}, which daskblas does not support")
    # Going by memory order gives x and x.T one source, so that their product is seen to be symmetric.
    turned = values.flags.f_contiguous and not values.flags.c_contiguous
    base = values.T if turned else values
    array = da.from_array(base, _small_chunks(base, memory))
    chunks = normalize_chunks("auto" if values.size else -1, values.shape, dtype=values.dtype)
    return Argument(name, array.T if turned else array, chunks)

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

from daskblas.core.grid import halve
from daskblas.core.limits import check_chunks
from daskblas.core.machine import Machine
from daskblas.errors import DtypeError, ShapeError, UsageError
from daskblas.kernels.cuda.backend import is_device_array
from daskblas.operands.expression import Apply, Operand
from daskblas.operands.opened import is_dataset, warn_if_packed
from daskblas.operands.sliceable import as_dask
from daskblas.operands.sources.file import File
from daskblas.operands.sources.hdf5 import Hdf5
from daskblas.operands.sources.mapped import Mapped
from daskblas.operands.sources.stored import Stored
from daskblas.operands.sparse.arrays import from_memory, with_dense_blocks
from daskblas.operands.sparse.csr import is_sparse
from daskblas.operands.tracing.surface import trace
from daskblas.operands.upstream import opened_layers
from daskblas.storage.encoding import document_of, is_regular
from daskblas.storage.labels import packing_in
from daskblas.storage.reader import StoredArray

Chunks = tuple[tuple[Any, ...], ...]
_LARGEST_COPIED = 2**28  # bytes of a map that is open for writing, and so may change before it is read


@dataclass(frozen=True)
class Argument:
    """An array that the user passed as the parameter `name`."""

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


def numeric_dtype(requested: Any) -> np.dtype[Any]:
    try:
        dtype = np.dtype(requested).newbyteorder("=")
    except TypeError:
        raise DtypeError(f"dtype {requested!r} is not a NumPy dtype") from None
    if dtype.kind not in "biufc":
        raise DtypeError(f"dtype is {dtype}, but daskblas needs numbers or booleans")
    return dtype


def stored_as_dask(array: StoredArray) -> da.Array:
    refuse_query_planning()
    meta = np.empty((0,) * array.ndim, array.dtype)
    chunks = array.encoding.chunk.shape
    return da.from_array(array, chunks, name=f"from-zarr-{array.token}", fancy=False, asarray=True, meta=meta)


def argument(value: Any, name: str, machine: Machine) -> Argument:
    """Check `value` without computing any of it."""
    refuse_query_planning()
    memory = machine.memory
    if "xarray" in sys.modules and isinstance(value, sys.modules["xarray"].DataArray):
        warn_if_packed(name, packing_in(value.attrs))
        if value.chunks is None and not value.variable._in_memory:
            stored = value.encoding.get("preferred_chunks") or {}
            value = value.chunk({dim: stored.get(dim, "auto") for dim in value.dims})
        value = value.data
    if isinstance(value, zarr.Array):
        # Dask would name the array by pickling it, which empties a zip store that is open for writing.
        regular = is_regular(document_of(value))
        value = _adopted(value) if regular else da.from_zarr(value)
    if is_device_array(value):
        value = da.from_array(value, _small_chunks(value, memory), asarray=False)
    if is_sparse(value):
        value = from_memory(value, name, memory)
    elif isinstance(value, da.Array) and is_sparse(value._meta):
        value = with_dense_blocks(value)
    if isinstance(value, da.Array):
        check_chunks(name, math.prod(value.numblocks))
        _check_plain(value._meta, name)
        _warn_of_raw_arrays(value)
        return Argument(name, value, value.chunks)
    if dask.is_dask_collection(value) or isinstance(value, str | bytes | zarr.Group | dict):
        raise DtypeError(f"{name} must be a dask, NumPy, zarr or xarray array, not a {type(value).__name__}")
    _check_plain(value, name)
    # Workers on other machines may not see the file, unless the user has set up storage that all share.
    if machine.shares_scratch and (found := _from_file(value, name, memory)) is not None:
        return found
    return _from_numpy(_unmasked(value, name), name, memory)


def _unmasked(value: Any, name: str) -> np.ndarray[Any, Any]:
    """`numpy.asarray` would drop a mask, and leave whatever lies under it."""
    values = None if _holds_mask(value) else np.asanyarray(value)
    if values is None or np.ma.is_masked(values):
        raise DtypeError(f"{name} has masked entries, and its mask would be lost: fill it first (ma.filled)")
    return np.asarray(values)


def _holds_mask(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(_holds_mask(item) for item in value if not isinstance(item, int | float))
    return isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value)


def _from_file(value: Any, name: str, memory: int) -> Argument | None:
    """A memory map or an HDF5 dataset, which tasks read from its file."""
    source: File | None
    transposed, source = False, Hdf5.of(value) if is_dataset(value) else None
    if isinstance(value, np.memmap) and (value.mode == "r" or value.nbytes > _LARGEST_COPIED):
        transposed = _is_transposed(value)
        source = Mapped.of(value.T if transposed else value)
    if source is None:
        return None
    array = as_dask(source, "file", _small_chunks(source, memory))
    return Argument(name, array.T if transposed else array, _default_chunks(value))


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
        raise DtypeError(
            f"{name} has chunks of type {kind}, but daskblas needs NumPy, CuPy, SciPy or `sparse` chunks"
        )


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
    return -1 if 0 in values.shape else halve(values.shape, min(memory // 32, 2**25) // values.dtype.itemsize)


def _default_chunks(values: Any) -> Chunks:
    return da.empty(values.shape, dtype=values.dtype, chunks="auto" if values.size else -1).chunks


def _is_transposed(values: np.ndarray[Any, Any]) -> bool:
    """Going by memory order gives x and x.T one source, so that their product is seen to be symmetric."""
    return values.flags.f_contiguous and not values.flags.c_contiguous


def _from_numpy(values: np.ndarray[Any, Any], name: str, memory: int) -> Argument:
    if values.dtype.hasobject or not values.itemsize:
        raise DtypeError(f"{name} has dtype {values.dtype}, which daskblas does not support")
    transposed = _is_transposed(values)
    base = values.T if transposed else values
    array = da.from_array(base, _small_chunks(base, memory))
    return Argument(name, array.T if transposed else array, _default_chunks(values))

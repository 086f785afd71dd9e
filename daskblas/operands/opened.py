"""Recognising the stored array in what Dask slices: daskblas's own, zarr's, h5py's, or xarray's wrappers."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import zarr

from daskblas.core.grid import Shape
from daskblas.errors import PackedDataWarning
from daskblas.operands.expression import Operand, Pick
from daskblas.operands.sliceable import Sliceable
from daskblas.operands.sources.hdf5 import Hdf5
from daskblas.operands.sources.netcdf import WRAPPERS, NetCdf
from daskblas.operands.sources.stored import Stored
from daskblas.operands.tracing.functions import applied, astype, labelled
from daskblas.storage.encoding import document_of, is_regular
from daskblas.storage.reader import StoredArray

_TRANSPARENT = {"ImplicitToExplicitIndexingAdapter", "CopyOnWriteArray", "MemoryCachedArray"}
_CASTS = {"NativeEndiannessArray", "BooleanTypeArray"}
_DECODERS = {"_apply_mask", "_scale_offset_decoding", "asarray"}
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the line of the user's code that called daskblas."""
    frame: Any = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def warn_if_packed(what: object, attributes: Iterable[str]) -> None:
    if names := ", ".join(attributes):
        message = f"{what} carries {names}, but is read raw: open it with xarray.open_zarr to decode it"
        warn(message, PackedDataWarning)


def is_dataset(value: Any) -> bool:
    return "h5py" in sys.modules and type(value) is sys.modules["h5py"].Dataset


def opened_operand(source: Any, files: bool = False) -> Operand | None:
    """The operand that slicing `source` reads, if that is a zarr array or, with `files`, one in a file."""
    if isinstance(source, Sliceable):
        return Operand.of(source.source)
    if files and (is_dataset(source) or type(source).__name__ in WRAPPERS):
        found = Hdf5.of(source) if is_dataset(source) else NetCdf.of(source)
        return None if found is None else Operand.of(found)
    if isinstance(source, StoredArray):
        return Operand.of(Stored(source))
    if type(source) is zarr.Array:
        return opened_operand(StoredArray.adopt(source)) if is_regular(document_of(source)) else None
    if not type(source).__module__.startswith("xarray."):
        return None
    kind = type(source).__name__
    if kind == "ZarrArrayWrapper":
        return opened_operand(source.get_array())
    inner = opened_operand(getattr(source, "array", None), files)
    if inner is None or kind in _TRANSPARENT:
        return inner
    if kind == "LazilyIndexedArray":
        return _indexed(inner, source.key.tuple)
    if kind in _CASTS:
        return astype(inner, np.dtype(source.dtype))
    function = getattr(source, "func", None)
    if kind == "_ElementwiseFunctionArray" and isinstance(function, partial) and not function.args:
        name, module = function.func.__name__, function.func.__module__
        is_decoder = name in _DECODERS and module.split(".")[0] in ("xarray", "numpy")
        if is_decoder and (label := labelled(f"xarray.{name}", function.keywords)):
            return applied(label, function, {}, [inner], inner.shape)
    return None


def _indexed(inner: Operand, index: tuple[Any, ...]) -> Operand | None:
    """inner[index], if that has only slices and integers."""
    picks: list[Pick] = []
    shape: Shape = ()
    for item, length in zip(index, inner.shape, strict=True):
        if isinstance(item, slice):
            span = range(length)[item]
            picks.append(Pick(len(shape), span.start, span.step))
            shape += (len(span),)
        elif isinstance(item, int | np.integer):
            picks.append(Pick(None, range(length)[item]))
        else:
            return None
    return inner.view(picks, shape)

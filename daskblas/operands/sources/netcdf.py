"""A variable of a NetCDF or HDF5 file that xarray has opened."""

from __future__ import annotations

import os
import sys
import threading
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from daskblas.core.grid import Box
from daskblas.operands.sources.file import File, Place, slices

WRAPPERS = {"NetCDF4ArrayWrapper", "H5NetCDFArrayWrapper", "ScipyArrayWrapper"}
_MOST_OPEN = 8

_open: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""By xarray's manager of a file, the lock that its readers hold. The one that was read last is at the end."""
_lock = threading.Lock()


@dataclass(frozen=True, eq=False)
class NetCdf(File):
    """It is read through xarray's own wrapper, which holds the locks that the libraries need."""

    wrapper: Any = field(repr=False)

    @classmethod
    def of(cls, wrapper: Any) -> NetCdf | None:
        """None unless the variable lies in a file that is named by a path, and open only for reading."""
        store = wrapper.datastore
        path, *_ = getattr(store._manager, "_args", None) or [None]
        if not isinstance(path, str) or not os.path.isabs(path) or store._manager._mode != "r":
            return None
        place = Place.of(path, f"{getattr(store, '_group', None) or ''}/{wrapper.variable_name}")
        if place.state is None or 0 in wrapper.shape or wrapper.dtype.kind not in "biufc":
            return None
        chunk = None
        if hasattr(wrapper, "get_array"):
            with store.lock:
                variable = wrapper.get_array(needs_lock=False)
                chunk = variable.chunking() if hasattr(variable, "chunking") else variable.chunks
        chunk = tuple(map(int, chunk)) if isinstance(chunk, list | tuple) else None
        return cls(place, tuple(map(int, wrapper.shape)), np.dtype(wrapper.dtype.str), chunk, wrapper)

    def fetch(self, box: Box, out: NDArray[Any]) -> None:
        out[...] = self.wrapper[sys.modules["xarray.core.indexing"].BasicIndexer(slices(box))]
        store = self.wrapper.datastore
        if hasattr(self.wrapper, "get_array") and type(store.lock).__name__ != "DummyLock":
            _close_all_but_the_latest(store._manager, store.lock)


def _close_all_but_the_latest(manager: Any, lock: Any) -> None:
    """xarray keeps 128 files open, and HDF5 has caches of up to tens of megabytes for each variable."""
    with _lock:
        _open[manager] = _open.pop(manager, lock)
        old = [(x, _open.pop(x)) for x in list(_open)[:-_MOST_OPEN]]
    for other, reading in old:
        with reading:
            other.close(needs_lock=False)  # it opens again when it is next read

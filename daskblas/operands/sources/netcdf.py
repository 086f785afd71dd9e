"""A variable of a NetCDF or HDF5 file that xarray has opened."""

from __future__ import annotations

import os
import sys
import threading
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from numpy.typing import NDArray

from daskblas.core.grid import Box
from daskblas.operands.sources.file import File, slices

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
        name = f"{getattr(store, '_group', None) or ''}/{wrapper.variable_name}"
        if (found := cls.at(path, name, wrapper, None, wrapper)) is None or not hasattr(wrapper, "get_array"):
            return found
        with store.lock:
            variable = wrapper.get_array(needs_lock=False)
            chunk = variable.chunking() if hasattr(variable, "chunking") else variable.chunks
        return replace(found, chunk=tuple(map(int, chunk))) if isinstance(chunk, list | tuple) else found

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

"""A variable of a NetCDF or HDF5 file that xarray has opened."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.operands.sources.file import File, Place, slices
from daskblas.plan.grid import Box

WRAPPERS = {"NetCDF4ArrayWrapper", "H5NetCDFArrayWrapper", "ScipyArrayWrapper"}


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

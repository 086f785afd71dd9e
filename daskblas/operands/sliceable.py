"""A source as a dask array, in which tracing finds it again."""

from __future__ import annotations

from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.tokenize import tokenize
from numpy.typing import NDArray

from daskblas.core.grid import ceil_div
from daskblas.core.limits import check_chunks
from daskblas.operands.source import Inputs, Source
from daskblas.storage.reader import LANES_OF_A_DASK_CHUNK, read_index


class Sliceable:
    """A source with the NumPy-like face that `dask.array.from_array` needs. It reads from `inputs`."""

    def __init__(self, source: Source, inputs: Inputs | None = None) -> None:
        self.source, self.shape, self.dtype, self.ndim = source, source.shape, source.dtype, len(source.shape)
        self._inputs = {source.attachment_key: source.attachment, **(inputs or {})}

    def __getitem__(self, index: Any) -> NDArray[Any]:
        reader = partial(self.source.read, inputs=self._inputs, lanes=LANES_OF_A_DASK_CHUNK)
        return read_index(self.shape, self.dtype, reader, index)


def as_dask(source: Source, label: str, chunks: Any, inputs: Inputs | None = None) -> da.Array:
    if isinstance(chunks, tuple):
        check_chunks(source.label, max(map(ceil_div, source.shape, chunks), default=1), " along one axis")
    meta, name = np.empty((0,) * len(source.shape), source.dtype), f"{label}-{source.token}"
    name += f"-{tokenize(chunks)[:8]}"
    return da.from_array(Sliceable(source, inputs), chunks, name=name, fancy=False, asarray=True, meta=meta)

"""A dataset of h5py's."""

from __future__ import annotations

import os
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from daskblas.core.grid import Box
from daskblas.operands.source import ON_CLIENT
from daskblas.operands.sources.file import File, Place, slices


@dataclass(frozen=True, eq=False)
class Hdf5(File):
    """A dataset cannot be pickled, so a worker opens the file itself."""

    dataset: Any = field(repr=False, metadata=ON_CLIENT)

    @classmethod
    def of(cls, dataset: Any) -> Hdf5 | None:
        """None unless all its values lie in one file that is open only for reading."""
        file = dataset.file
        if (
            file.mode != "r"
            or file.driver != "sec2"
            or dataset.is_virtual
            or dataset.external
            or not dataset.name
        ):
            return None
        if not dataset.size or not dataset.ndim or dataset.dtype.kind not in "biufc":
            return None
        place = Place.of(file.filename, dataset.name)
        if place.state is not None and not os.path.samestat(
            os.fstat(file.id.get_vfd_handle()), os.stat(place.path)
        ):
            return None  # another file has taken its name
        return (
            None if place.state is None else cls(place, dataset.shape, dataset.dtype, dataset.chunks, dataset)
        )

    def fetch(self, box: Box, out: NDArray[Any]) -> None:
        import h5py

        is_open = bool(self.dataset)
        with nullcontext(self.dataset.file) if is_open else h5py.File(self.place.path, "r") as file:
            out[...] = file[self.place.name][slices(box)]

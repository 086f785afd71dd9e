"""A dataset of h5py's."""

from __future__ import annotations

import os
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from daskblas.core.grid import Box
from daskblas.operands.source import ON_CLIENT
from daskblas.operands.sources.file import File, slices


@dataclass(frozen=True, eq=False)
class Hdf5(File):
    """A dataset cannot be pickled, so a worker opens the file itself."""

    dataset: Any = field(repr=False, metadata=ON_CLIENT)

    @classmethod
    def of(cls, dataset: Any) -> Hdf5 | None:
        """None unless all its values lie in one file that is open only for reading."""
        file, is_elsewhere = dataset.file, dataset.is_virtual or dataset.external
        if file.mode != "r" or file.driver != "sec2" or is_elsewhere or not dataset.name or not dataset.ndim:
            return None
        found = cls.at(file.filename, dataset.name, dataset, dataset.chunks, dataset)
        # Another file may have taken its name.
        is_same = found and os.path.samestat(os.fstat(file.id.get_vfd_handle()), os.stat(found.path))
        return found if is_same else None

    def fetch(self, box: Box, out: NDArray[Any]) -> None:
        import h5py

        is_open = bool(self.dataset)
        with nullcontext(self.dataset.file) if is_open else h5py.File(self.path, "r") as file:
            out[...] = file[self.name][slices(box)]

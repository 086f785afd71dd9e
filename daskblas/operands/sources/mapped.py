"""An array behind a memory map, such as that of `numpy.load(path, mmap_mode="r")`."""

from __future__ import annotations

import mmap
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core import grid as g
from daskblas.core.grid import Box, Shape
from daskblas.kernels.buffers import recycled
from daskblas.operands.sources.file import File, slices

_PROBES = 16
_LONGEST_GAP = 4096  # bytes that are quicker to read than to skip


@dataclass(frozen=True, eq=False)
class Mapped(File):
    """Tasks read the file, and do not map it: mapped pages count towards a worker's memory."""

    offset: int
    strides: Shape

    @classmethod
    def of(cls, array: np.memmap[Any, Any]) -> Mapped | None:
        """None if the file may not hold what the map shows."""
        root = array
        while isinstance(root.base, np.memmap):
            root = root.base
        if not isinstance(root.base, mmap.mmap) or root.filename is None or root.mode == "c":
            return None
        if min(array.strides, default=0) <= 0:
            return None
        offset, strides = root.offset + array.ctypes.data - root.ctypes.data, array.strides
        if (
            found := cls.at(root.filename, f"at {offset} by {strides}", array, None, offset, strides)
        ) is None:
            return None
        # A map does not tell which file it shows, and another may have taken its name: compare some values.
        probe = np.empty((1,) * array.ndim, array.dtype)
        for index in np.linspace(0, np.subtract(array.shape, 1), _PROBES, dtype=int):
            with suppress(OSError):
                found.fetch(box := tuple(range(i, i + 1) for i in index), probe)
                if probe.tobytes() == array[slices(box)].tobytes():
                    continue
            return None
        return found

    @cached_property
    def order(self) -> Shape:
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis]))

    def fetch(self, box: Box, out: NDArray[Any]) -> None:
        start = self.offset + sum(span.start * stride for span, stride in zip(box, self.strides, strict=True))
        steps = [box[axis].step * self.strides[axis] for axis in self.order]
        out = out.transpose(self.order)
        run, outer = self.stored.itemsize, out.ndim
        while outer and (out.shape[outer - 1] == 1 or steps[outer - 1] <= run + _LONGEST_GAP):
            outer -= 1
            run += (out.shape[outer] - 1) * steps[outer]
        first = out[g.as_view([0] * outer)]
        is_direct = out.dtype == self.stored and first.flags.c_contiguous and first.nbytes == run
        space = None if is_direct else recycled((run,), np.dtype(np.uint8))
        with open(self.path, "rb") as file:
            for index in np.ndindex(out.shape[:outer]):
                target = out[g.as_view(index)]
                file.seek(start + sum(i * step for i, step in zip(index, steps, strict=False)))
                if file.readinto((target.reshape(-1).view(np.uint8) if space is None else space).data) != run:
                    raise OSError("it is cut short")
                if space is not None:
                    target[...] = np.ndarray(target.shape, self.stored, space, 0, steps[outer:])

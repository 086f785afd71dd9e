"""The inverse of the diagonal blocks of a matrix."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.errors import LinAlgError


class DiagonalSolver:
    """`band` (n, size) has the blocks one above the other; the last may be smaller. It is overwritten.

    Blocks are inverted, so that a solve is one batched product. An iteration that corrects by the true
    residual loses no accuracy to that.
    """

    def __init__(self, band: NDArray[Any]) -> None:
        n, size = band.shape
        if not (finite := np.isfinite(band)).all():
            row, column = np.argwhere(~finite)[0]
            raise LinAlgError(f"a has NaN or infinity in row {row}, column {row // size * size + column}")
        if size == 1 and not band.all():
            zeros = np.flatnonzero(band == 0)
            raise LinAlgError(
                f"a has a zero on its diagonal in row {zeros[0]} ({len(zeros)} in all), and Jacobi's method "
                "divides by it: reorder the rows, or raise block_size"
            )
        for start in range(0, n if size > 1 else 0, size):
            if not _invert(band[start : start + size, : n - start]):
                raise LinAlgError(
                    f"the diagonal block of a in rows {start} to {min(n, start + size) - 1} is singular to "
                    "working precision: reorder the rows, or change block_size"
                )
        self._band = band

    def solve(self, r: NDArray[Any]) -> NDArray[Any]:
        n, size = self._band.shape
        if size == 1:
            return r / self._band[:, 0]
        full = n // size * size
        most = self._band[:full].reshape(-1, size, size) @ r[:full].reshape(-1, size, 1)
        return np.concatenate([most.ravel(), self._band[full:, : n - full] @ r[full:]])


def _invert(block: NDArray[Any]) -> bool:
    """In place; False if it is singular. Rows and columns are scaled first, so that units do not matter."""
    with np.errstate(all="ignore"):
        rows = np.abs(block).max(axis=1)
        block /= rows[:, None]
        columns = np.abs(block).max(axis=0)
        block /= columns
        try:
            inverse = np.linalg.inv(block)
        except np.linalg.LinAlgError:
            return False
        condition = np.linalg.norm(block, 1) * np.linalg.norm(inverse, 1)
        block[...] = inverse / columns[:, None] / rows
    return bool(condition * np.finfo(block.dtype).eps < 1)

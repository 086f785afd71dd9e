"""A matrix of any size as one of SciPy's linear operators."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator

from daskblas.algorithms.matvec.graph import Multiplier
from daskblas.cluster.machine import current_machine
from daskblas.errors import DtypeError
from daskblas.linalg._tall import ArrayLike, matrix, working_dtype


def aslinearoperator(a: ArrayLike) -> LinearOperator:
    """The matrix `a` (m, n) as a `scipy.sparse.linalg.LinearOperator`, for `cg`, `gmres`, `eigsh` or `svds`.

    Its products take and give NumPy arrays, and run at once. Each reads `a` once; if `a` fits in the workers'
    memory, the first product leaves it there until the operator is deleted. A lazy `a` is computed once.
    Integers become float64. A `LinearOperator` is returned as it is.

    Raises `ShapeError`, `DtypeError` or `BudgetError` at once, and reads nothing before the first product.

    >>> from scipy.sparse.linalg import cg
    >>> x, info = cg(aslinearoperator(np.array([[4, 1], [1, 3]])), np.array([6.0, 7.0]))
    >>> x.round(4), info
    (array([1., 2.]), 0)
    """
    if isinstance(a, LinearOperator):
        return a
    machine = current_machine()
    x = matrix(a, "a", machine)
    dtype, operand = working_dtype(x), x.operand()
    return MatrixOperator(dtype, operand.shape, Multiplier(operand, dtype, machine) if operand.size else None)


class MatrixOperator(LinearOperator):
    """`multiplier` is None for a matrix with no entries."""

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...], multiplier: Multiplier | None) -> None:
        super().__init__(dtype, shape)
        self._multiplier = multiplier

    def dot(self, x: Any) -> Any:
        if isinstance(x, np.ma.MaskedArray):  # SciPy would drop the mask
            return self._times(x, transposed=False)
        return super().dot(x)

    def _matmat(self, x: NDArray[Any]) -> NDArray[Any]:
        return self._times(x, transposed=False)

    def _rmatmat(self, x: NDArray[Any]) -> NDArray[Any]:
        return self._times(x.conj(), transposed=True).conj()

    def _matvec(self, x: NDArray[Any]) -> NDArray[Any]:
        return self._matmat(x.reshape(len(x), 1))

    def _rmatvec(self, x: NDArray[Any]) -> NDArray[Any]:
        return self._rmatmat(x.reshape(len(x), 1))

    def _times(self, x: NDArray[Any], transposed: bool) -> NDArray[Any]:
        if isinstance(x, np.ma.MaskedArray) or not isinstance(x, np.ndarray):
            raise DtypeError(f"x is a {type(x).__name__}, but the operator takes plain dense arrays")
        if x.dtype.kind not in "biufc" or x.dtype.char in "gG":
            raise DtypeError(f"x has dtype {x.dtype}, which BLAS cannot work in: cast it")
        x = np.ascontiguousarray(x, np.result_type(self.dtype, x.dtype))
        if self._multiplier is None or not x.size:
            return np.zeros((self.shape[transposed], x.shape[1]), x.dtype)
        return self._multiplier.times(x, transposed)

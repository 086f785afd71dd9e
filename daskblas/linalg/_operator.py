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
    """A matrix of any size as a linear operator, for SciPy's `cg`, `gmres`, `eigsh` or `svds`.

    Nothing is read before the first product. If `a` fits in three quarters of the workers' budgets, that
    product leaves it in their memory until the operator is deleted; otherwise each product reads it once. A
    lazy `a` is computed only once.

    Parameters
    ----------
    a : array_like, shape (m, n)
        A dense or sparse matrix with known chunk sizes, which must not change while the operator is in use.
        Integers count as float64. A `LinearOperator` is returned as it is.

    Returns
    -------
    scipy.sparse.linalg.LinearOperator, shape (m, n)
        Its products (`matvec`, `rmatvec`, `matmat`, `rmatmat`, ``@``) run at once, and take and give NumPy
        arrays. It stays with the client that was active at its first product.

    Raises
    ------
    ShapeError
        If `a` is not a matrix, or has unknown chunk sizes.
    DtypeError
        If `a` has a dtype that BLAS cannot work in.
    BudgetError
        If no task fits the memory that `daskblas.memory` allows.

    Notes
    -----
    Each operator counts on the whole budget, so delete one before you use the next large one. What a lost
    worker held is read or computed again; if it then has other values, the product raises `StoreError`.

    Examples
    --------
    >>> import numpy as np
    >>> from scipy.sparse.linalg import cg
    >>> from daskblas.linalg import aslinearoperator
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

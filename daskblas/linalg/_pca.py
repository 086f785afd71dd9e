"""Principal component analysis."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any

import dask.array as da
import numpy as np

from daskblas.algorithms.pca import problem as layout
from daskblas.algorithms.pca.graph import Fit, checked_weights
from daskblas.algorithms.pca.plan import PcaPlan
from daskblas.algorithms.pca.problem import METHODS, Problem
from daskblas.algorithms.pca.projection import TILE_BYTES, Projection
from daskblas.cluster.budgets import with_budget_advice
from daskblas.cluster.machine import current_machine, scratch_root
from daskblas.core import grid as g
from daskblas.core.machine import Machine
from daskblas.engine.graph import Graph
from daskblas.engine.recipes import lazy_result
from daskblas.errors import BudgetError, DtypeError, ShapeError, UsageError
from daskblas.linalg._tall import ArrayLike, matrix, real_dtype, tolerance, working_dtype, zeros
from daskblas.operands.arguments import Argument, argument
from daskblas.operands.expression import Operand
from daskblas.operands.tracing.surface import trace
from daskblas.products import matmul
from daskblas.storage.scratch import Scratch


@dataclass(frozen=True, eq=False, repr=False)
class PcaResult:
    """What `pca` returns, for an m × n matrix. The attributes are lazy, and share one fit.

    Compute or write them together, or call `persist` first: otherwise each repeats the fit.

    Attributes
    ----------
    components : dask.array.Array, shape (k, n)
        Orthonormal rows, by falling variance. The largest entry of each is positive.
    scores : dask.array.Array, shape (m, k)
        The standardised rows in that basis.
    explained_variance : dask.array.Array, shape (k,)
        The sum of the squares of each column of `scores`, over m − 1.
    explained_variance_ratio : dask.array.Array, shape (k,)
        Its share of that of the whole standardised matrix.
    singular_values : dask.array.Array, shape (k,)
        Those of the standardised matrix.
    mean, scale : dask.array.Array, shape (n,)
        In double precision, what is subtracted from each column and what it is divided by: zeros without
        `center`; ones without `scale` and for constant columns.
    accuracy : dask.array.Array, shape ()
        The largest ‖C·v − λ·v‖ / λ over the components, with an estimate of rounding, for the covariance
        matrix C. It bounds the relative error of the variances.
    passes : dask.array.Array, shape ()
        How often the matrix was read to reach that.

    Examples
    --------
    >>> import daskblas
    >>> fit = daskblas.linalg.pca([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]], 1).persist()
    >>> fit.mean.compute(), fit.explained_variance.compute().round(6)
    (array([3., 4.]), array([25.]))
    """

    _a: Argument
    _problem: Problem
    _table: da.Array

    def __repr__(self) -> str:
        x = self._problem
        return f"<PcaResult: {x.k} components of {x.samples} x {x.features} {x.dtype}>"

    @cached_property
    def components(self) -> da.Array:
        return self._table[: self._problem.features, : self._problem.k].T.astype(self._problem.dtype)

    @cached_property
    def scores(self) -> da.Array:
        if not self._problem.transposed:
            return self._transformed(self._a, current_machine())
        return self._table[self._problem.features : -4, : self._problem.k].astype(self._problem.dtype)

    @property
    def explained_variance(self) -> da.Array:
        return self._row(layout.EXPLAINED)

    @property
    def explained_variance_ratio(self) -> da.Array:
        return self._row(layout.RATIO)

    @property
    def singular_values(self) -> da.Array:
        return self._row(layout.SINGULAR_VALUES)

    @property
    def mean(self) -> da.Array:
        return self._table[: self._problem.features, layout.MEAN]

    @property
    def scale(self) -> da.Array:
        return _real(self._table[: self._problem.features, layout.SCALE])

    @property
    def accuracy(self) -> da.Array:
        return _real(self._table[layout.PROGRESS, 0])

    @property
    def passes(self) -> da.Array:
        return _real(self._table[layout.PROGRESS, 1]).astype(np.int64)

    def _row(self, row: int) -> da.Array:
        return _real(self._table[row, : self._problem.k]).astype(real_dtype(self._problem.dtype))

    def persist(self) -> PcaResult:
        """Fit now, and keep the fit in memory, as Dask's ``persist`` does.

        Returns
        -------
        PcaResult
            The same, but only `scores` and `transform` still read a matrix, once each.

        Examples
        --------
        >>> import daskblas
        >>> fit = daskblas.linalg.pca([[1.0, 0.0], [3.0, 0.0], [5.0, 0.0]], 1).persist()
        >>> fit.scores.compute().ravel().round(6)
        array([-2.,  0.,  2.])
        """
        return replace(self, _table=self._table.persist())

    @with_budget_advice
    def transform(self, a: ArrayLike) -> da.Array:
        """The scores of new rows, which are centred, scaled and weighted as the fitted ones were.

        Parameters
        ----------
        a : array_like, shape (rows, n)
            Dense or sparse. Whatever is in the columns that the fit left out is ignored.

        Returns
        -------
        dask.array.Array, shape (rows, k)

        Raises
        ------
        ShapeError
            If `a` is not a matrix with the fit's columns.
        LinAlgError
            While computing, for any other NaN or infinity. If the components are too large for a task,
            such a row's scores are NaN instead.

        Examples
        --------
        >>> import daskblas
        >>> fit = daskblas.linalg.pca([[1.0, 0.0], [3.0, 0.0], [5.0, 0.0]], 1)
        >>> fit.transform([[10.0, 7.0]]).compute().round(6)
        array([[7.]])
        """
        machine = current_machine()
        x = matrix(a, "a", machine)
        if x.operand().shape[1] != self._problem.features:
            raise ShapeError(f"a has {x.array.shape[1]} columns, but the fit has {self._problem.features}")
        return self._transformed(x, machine)

    def _transformed(self, x: Argument, machine: Machine) -> da.Array:
        dtype, (m, n) = np.result_type(self._problem.dtype, working_dtype(x)), x.array.shape
        problem, model = replace(self._problem, precision=dtype.str), self._table[:n]
        if not m:
            return zeros((0, problem.k), dtype)
        chunks = _rows_in_chunks(x.operand(), problem.k * dtype.itemsize, machine), (problem.k,)
        with suppress(BudgetError):
            return lazy_result(Projection(x.operand(), trace(model), problem), "pca-scores", chunks, machine)
        is_kept = ~da.isnan(self.mean)
        z = da.where(is_kept, (x.array - self.mean) * model[:, layout.FACTOR], 0).astype(dtype)
        return matmul(z, da.where(is_kept[:, None], da.conj(model[:, : problem.k]), 0).astype(dtype))


def _real(x: da.Array) -> da.Array:
    return x.real if x.dtype.kind == "c" else x


def _rows_in_chunks(a: Operand, row_bytes: int, machine: Machine) -> tuple[int, ...]:
    """Equal chunks for a result with a row for each of `a`'s: whole chunks of `a`, if those are small."""
    m, [own] = a.shape[0], g.largest((a.units[0].edges,))
    most = max(1, min(TILE_BYTES // 2, machine.memory // 64) // row_bytes)
    # Dask's blocks stay in memory while a task reads them.
    is_held = any(f.held for f in a.footprints)
    rows = most if own > most else own * max(1, min(most, m // machine.slots) // own * (not is_held))
    return da.core.normalize_chunks(rows, (m,))[0]


@with_budget_advice
def pca(
    a: ArrayLike,
    k: int,
    *,
    center: bool = True,
    scale: bool = False,
    weights: ArrayLike | None = None,
    tol: float | None = None,
    maxiter: int = 60,
    method: str = "auto",
) -> PcaResult:
    """The `k` leading principal components of a matrix whose rows are samples and whose columns are features.

    They are those of the standardised matrix (a − mean) / scale · weights, which is never stored. Signs and
    names are scikit-learn's. Columns that are all NaN are left out, and are NaN in the results.

    Parameters
    ----------
    a : array_like, shape (m, n)
        Dense or sparse, tall or wide. Integers are worked on in double precision.
    k : int
        How many components, from 1 to min(m, n).
    center : bool, default True
        Subtract the mean of each column.
    scale : bool, default False
        Divide each column by its standard deviation (with ``ddof=0``). A constant column then counts as zero.
    weights : array_like, shape (n,), optional
        Multiply each column by this, after scaling. For a grid, it is the square root of each cell's area.
    tol : float, optional
        The `accuracy` to reach: by default 1e-4 in single precision, and 1e-6 in double. If it is not
        reached, computing the result gives a `RuntimeWarning`.
    maxiter : int, default 60
        The most passes of block Krylov.
    method : {"auto", "covariance", "tsqr", "krylov"}, default "auto"
        "auto" takes the quickest that fits, and goes on with a more accurate one if that misses `tol`.
        "krylov" gives way to the others unless `k` is small beside both m and n.

    Returns
    -------
    PcaResult
        The lazy `components`, `scores`, `explained_variance` and more, and `transform` for new rows.

    Raises
    ------
    ShapeError
        If `a` is not a matrix of known shape with two rows or more, `k` is too large, or `weights` does not
        match its columns.
    UsageError, DtypeError
        For another option out of range, or weights that are negative or not finite.
    BudgetError
        If no method fits a task's memory.
    LinAlgError
        While computing, for infinity, or NaN in a column that also has values. It names the row and column.

    Examples
    --------
    >>> import dask
    >>> import numpy as np
    >>> import daskblas
    >>> a = np.array([[0.0, np.nan, 0.0], [3.0, np.nan, -4.0], [6.0, np.nan, -8.0]])
    >>> fit = daskblas.linalg.pca(a, 1)
    >>> components, share = dask.compute(fit.components, fit.explained_variance_ratio)
    >>> components.round(6), share.round(6)
    (array([[-0.6,  nan,  0.8]]), array([1.]))
    """
    machine = current_machine()
    x = matrix(a, "a", machine)
    dtype, operand = working_dtype(x), x.operand()
    (m, n), k, maxiter = operand.shape, _count(k, "k"), _count(maxiter, "maxiter")
    if m < 2:
        raise ShapeError(f"a variance takes at least 2 rows, but a has {m}")
    if k > min(m, n):
        raise ShapeError(f"k is {k}, but a matrix of {m} x {n} has at most {min(m, n)} components")
    if not isinstance(method, str) or method not in ("auto", *METHODS):
        raise UsageError(f"method must be 'auto', {', '.join(map(repr, METHODS))}, not {method!r}")
    for name, value in (("center", center), ("scale", scale)):
        if not isinstance(value, bool | np.bool_):
            raise UsageError(f"{name} must be True or False, not {value!r}")
    if (tol := tolerance(tol, "tol")) is None:
        tol = 1e-4 if real_dtype(dtype) == np.float32 else 1e-6
    problem = Problem(m, n, k, bool(center), bool(scale), tol, maxiter, method, dtype.str)
    fit = Fit(operand, None if weights is None else _weights(weights, n, machine), problem)
    plan = machine.first_fit(lambda slots: _quicker_way(fit, slots))
    fit, (_, width) = replace(fit, problem=plan.problem), problem.table_shape
    rows: tuple[int, ...] = (n,)
    if plan.problem.transposed:
        rows = (*_rows_in_chunks(operand.transpose((1, 0)), width * fit.dtype.itemsize, machine), m)
    return PcaResult(x, plan.problem, lazy_result(fit, "pca", ((*rows, 4), (width,)), machine))


def _count(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise UsageError(f"{name} must be a positive integer, not {value!r}")
    return int(value)


def _weights(value: ArrayLike, n: int, machine: Machine) -> Operand:
    weights = argument(value, "weights", machine).operand()
    if weights.shape != (n,):
        raise ShapeError(f"weights has shape {weights.shape}, but a has {n} columns")
    if weights.dtype.kind not in "biuf":
        raise DtypeError(f"weights must be real, not {weights.dtype}")
    if isinstance(value, np.ndarray | list | tuple):
        checked_weights(np.asarray(value))
    return weights


def _quicker_way(fit: Fit, machine: Machine) -> PcaPlan:
    """By bands of rows, or of columns. That decides the results' chunks, so it is settled at the call."""
    plans, refusals = [], []
    for transposed in (False, True):
        try:
            way = replace(fit, problem=replace(fit.problem, transposed=transposed))
            plans.append(way.planned(Graph(machine, Scratch(scratch_root()), ""))[1])
        except BudgetError as error:
            refusals.append(error)
    if not plans:
        raise min(refusals, key=lambda error: error.needed)
    return min(plans, key=lambda plan: plan.seconds(machine))

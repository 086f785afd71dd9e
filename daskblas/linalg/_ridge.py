"""Ridge regression."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from daskblas.algorithms.ridge.path import gcv_scores
from daskblas.algorithms.ridge.tasks import TallRidge, WideRidge, rows_that_count, shrinkage
from daskblas.cluster.budgets import with_budget_advice
from daskblas.cluster.machine import current_machine
from daskblas.core.machine import Machine
from daskblas.errors import DtypeError, ShapeError, UsageError
from daskblas.linalg._fallback import first_that_fits
from daskblas.linalg._svd import svd
from daskblas.linalg._tall import ArrayLike, TsqrResults, is_wide, matrix, real_dtype, working_dtype
from daskblas.operands.arguments import Argument, argument
from daskblas.products import matmul, tensordot


class RidgeResult(NamedTuple):
    coef: da.Array
    intercept: da.Array
    gcv: da.Array


@with_budget_advice
def ridge(
    a: ArrayLike, b: ArrayLike, alphas: Any, *, weights: ArrayLike | None = None, intercept: bool = False
) -> RidgeResult:
    """Ridge regression for any number of penalties, lazily, from one pass over the data.

    For each penalty α it minimises Σ wᵢ·|aᵢ·x + c − bᵢ|² + α·‖x‖², as scikit-learn's `Ridge` does. The work
    is that of one `lstsq`, in double precision whatever the dtype, and aᴴ·a is never formed. A wide matrix
    takes a second pass for `coef`, and more with an intercept. If the small factor R of `a` and `b`
    is too large for a task, the results come from the `svd` of `a`, which takes more passes.

    Parameters
    ----------
    a : array_like, shape (m, n)
        A sample in each row, in any chunks. Its rank need not be full. If it is sparse, each task makes its
        own rows dense.
    b : array_like, shape (m,) or (m, k)
        One target, or one in each column.
    alphas : float or sequence of p floats
        The penalties, which are not negative. Each is applied to every target.
    weights : array_like, shape (m,), optional
        The weight w of each row: finite, not negative and not all zero. By default 1.
    intercept : bool, default False
        Fit the constant c, which is not penalised. Otherwise it is 0.

    Returns
    -------
    coef : dask.array.Array, shape (p, n) or (p, n, k)
        The coefficients x. ``a @ coef[i] + intercept[i]`` is the fit for ``alphas[i]``.
    intercept : dask.array.Array, shape (p,) or (p, k)
        The constant c.
    gcv : dask.array.Array, shape (p,) or (p, k)
        The generalised cross-validation score, of which the least marks the best penalty. It is
        m·Σ wᵢ·|rᵢ|² / (m − d)² for the residuals r and the trace d of the hat matrix, in which the intercept
        counts as 1. Rows of weight 0 do not count towards m. It is infinite if d = m.

    The results are a named tuple. If `alphas` is one number, they lack the first axis.

    Raises
    ------
    ShapeError
        If `a` is not a matrix, `b` or `weights` does not have its rows, or one of them is empty. Also if the
        number of columns is unknown, or `a` is wide and has unknown chunk sizes.
    UsageError
        If `alphas` or `weights` has other values than the above. Lazy weights are checked when a result is
        computed.
    DtypeError, BudgetError
        As in `qr`. Also if `weights` is complex.
    LinAlgError
        When a result is computed, if `a` or `b` holds NaN or infinity, or a column's norm overflows.

    Warns
    -----
    scipy.linalg.LinAlgWarning
        When a result is computed, if the rank is not full and a penalty is 0 or is lost in rounding.

    Examples
    --------
    >>> from daskblas import linalg
    >>> fit = linalg.ridge([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0], [0, 2], intercept=True)
    >>> fit.coef.compute().round(12)
    array([[2.],
           [1.]])
    >>> fit.intercept.compute().round(12)
    array([1., 2.])
    """
    machine, penalties = current_machine(), _penalties(alphas)
    x, y = matrix(a, "a", machine), argument(b, "b", machine)
    if y.array.ndim not in (1, 2):
        raise ShapeError(f"b must be a vector or a matrix, but has shape {y.array.shape}")
    _check_rows(y, x)
    if 0 in (*x.array.shape, *y.array.shape):
        raise ShapeError(f"there is nothing to fit: a has shape {x.array.shape}, and b {y.array.shape}")
    if math.isnan(sum([x.array.shape[1], *y.array.shape[1:]])):
        raise ShapeError("a or b has an unknown number of columns: call compute_chunk_sizes() on it first")
    if not isinstance(intercept, bool | np.bool_):
        raise UsageError(f"intercept must be True or False, not {intercept!r}")
    targets = y.array.shape[1:]
    y = y if targets else Argument("b", y.array[:, None], (*y.chunks, (1,)))
    w = None if weights is None else _weights(weights, x, machine)
    problem = _Problem(x, y, w, penalties, targets, bool(intercept), working_dtype(x, y))
    return first_that_fits(
        lambda: _shifted(_wide, problem, machine) if is_wide(x) else _tall(problem, machine),
        lambda: _shifted(_by_svd, problem),
        x.is_sized and y.is_sized,
    )


class _Weights(NamedTuple):
    roots: da.Array
    """A column."""
    counts: da.Array
    """A row: how many are positive, and how many are not allowed."""


@dataclass(frozen=True)
class _Problem:
    x: Argument
    y: Argument
    """A matrix, even if b is a vector."""
    weights: _Weights | None
    alphas: np.ndarray[Any, Any]
    targets: tuple[int, ...]
    intercept: bool
    dtype: np.dtype[Any]

    @property
    def coef_shape(self) -> tuple[int, ...]:
        return (*self.alphas.shape, self.x.array.shape[1], *self.targets)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.alphas.shape, *self.targets)

    def fields(self, side: int) -> tuple[tuple[float, ...], bool, int, tuple[int, ...], int]:
        return tuple(self.alphas.ravel().tolist()), self.intercept, side, self.shape, self.y.array.shape[1]

    def weighted(self, values: da.Array) -> da.Array:
        if self.weights is None:
            return values
        roots, is_sized = self.weights.roots, not math.isnan(values.shape[0])
        return values * (roots.rechunk((values.chunks[0], 1)) if is_sized else roots)

    def result(self, coef: da.Array, tall: TsqrResults) -> RidgeResult:
        intercept = tall.small("intercept", 1, self.shape, self.dtype)
        return RidgeResult(coef, intercept, tall.small("gcv", 2, self.shape, real_dtype(self.dtype)))


def _tall(p: _Problem, machine: Machine) -> RidgeResult:
    parts = [Argument(x.name, p.weighted(x.array), x.chunks) for x in (p.x, p.y)]
    if p.intercept:
        ones = da.ones_like(p.y.array[:, :1], dtype=float) if p.weights is None else p.weights.roots
        parts.append(Argument("weights", ones, ones.chunks))
    small = [] if p.weights is None else [Argument("weights", p.weights.counts, p.weights.counts.chunks)]
    finish = TallRidge(*p.fields(p.x.array.shape[1]), p.coef_shape)
    tall = TsqrResults("ridge", parts, finish, machine, small=small, in_double=True)
    return p.result(tall.small("coef", 0, p.coef_shape, p.dtype), tall)


def _shifted(fit: Callable[..., RidgeResult], p: _Problem, *args: Any) -> RidgeResult:
    """Fit A less one of its rows that counts, which only changes the intercept.

    That makes a constant column exactly zero. Where the longest column sets the error, it could drown all.
    """
    if not (p.intercept and p.x.is_sized):
        return fit(p, *args)
    a = p.x.array.astype(np.result_type(p.x.array.dtype, float))
    # As a product the row is read once. A slice would be read again at each use, in whole chunks.
    pick = np.ones(1) if p.weights is None else da.arange(len(a)) == p.weights.roots.argmax()
    origin = matmul(pick, a[: len(pick)])
    x, double = Argument("a", a - origin, p.x.chunks), np.result_type(p.dtype, float)
    coef, intercept, gcv = fit(replace(p, x=x, dtype=double), *args)
    # The origin would multiply the rounding error in the coefficient of a constant column.
    varies = p.weighted(x.array).any(0)
    coef = coef * (varies[:, None] if p.targets else varies)
    intercept = intercept - tensordot(coef, origin, (p.alphas.ndim, 0))
    return RidgeResult(coef.astype(p.dtype), intercept.astype(p.dtype), gcv.astype(real_dtype(p.dtype)))


def _wide(p: _Problem, machine: Machine) -> RidgeResult:
    (m, n), k = p.x.operand().shape, p.y.array.shape[1]
    small = [p.y, *(Argument("weights", x, x.chunks) for x in p.weights or ())]
    options = dict[str, Any](transposed=True, small=small, long_columns=p.alphas.size * k, in_double=True)
    tall = TsqrResults("ridge", [p.x.conjugate()], WideRidge(*p.fields(m)), machine, **options)
    coef = tall.long("coef", transposed=bool(p.alphas.ndim), vector=not p.shape)
    if len(p.shape) == 2:
        coef = coef.reshape(-1, k, n).swapaxes(1, 2)
    return p.result(coef.astype(p.dtype), tall)


def _by_svd(p: _Problem) -> RidgeResult:
    """With the centred and weighted A = U·S·Vᴴ, x = V·S/(S² + α)·Uᴴ·b."""
    a, b = (x.array.astype(np.result_type(x.array.dtype, float)) for x in (p.x, p.y))
    counts = da.from_array(np.array([[len(a), 0]])) if p.weights is None else p.weights.counts
    if p.intercept:
        shares = da.ones(len(a), chunks=a.chunks[:1]) if p.weights is None else p.weights.roots[:, 0] ** 2
        means = [matmul(shares, x) / shares.sum() for x in (a, b)]
        a, b = a - means[0], b - means[1]
    (u, s, vh), b = svd(p.weighted(a)), p.weighted(b)
    seen, rank, alphas = matmul(u.conj().T, b), len(s), tuple(p.alphas.ravel().tolist())
    options = alphas, p.intercept, max(a.shape), rank
    factors = da.map_blocks(
        shrinkage,
        s.rechunk(-1)[None],
        counts,
        *options,
        chunks=(2 * len(alphas), rank + 1),
        meta=np.empty((0, 0)),
    )
    gain, rest = factors[: len(alphas), :rank], factors[len(alphas) :, :rank]
    unused = factors[len(alphas) :, rank:]
    coef = tensordot(gain.rechunk((1, -1))[:, :, None] * seen, vh.conj(), (1, 0)).swapaxes(1, 2)
    squares = matmul(rest**2, abs(seen) ** 2)
    if rank < len(a):
        squares += (abs(b - matmul(u, seen)) ** 2).sum(0)
    gcv = gcv_scores(squares, unused, counts[:, :1]).astype(real_dtype(p.dtype))
    intercept = means[1] - tensordot(coef, means[0], (1, 0)) if p.intercept else da.zeros_like(gcv)
    index = (slice(None) if p.alphas.ndim else 0, ..., slice(None) if p.targets else 0)
    return RidgeResult(coef.astype(p.dtype)[index], intercept.astype(p.dtype)[index], gcv[index])


def _penalties(alphas: Any) -> np.ndarray[Any, Any]:
    try:
        values = np.asarray(alphas)
    except ValueError:
        values = np.asarray(None)
    if values.dtype.kind not in "iuf" or values.ndim > 1 or not values.size:
        raise UsageError(f"alphas must be a number or a list of numbers, not {alphas!r}")
    if len(wrong := values[~(np.isfinite(values) & (values >= 0))]):
        raise UsageError(f"alphas must be finite and not negative, but one is {wrong[0]}")
    return values.astype(float)


def _check_rows(y: Argument, x: Argument) -> None:
    if (rows := y.array.shape[0]) != (m := x.array.shape[0]) and not math.isnan(rows + m):
        raise ShapeError(f"{y.name} has {rows} rows but a has {m}")


def _weights(weights: ArrayLike, x: Argument, machine: Machine) -> _Weights:
    w = argument(weights, "weights", machine)
    if w.array.ndim != 1:
        raise ShapeError(f"weights must be a vector, but has shape {w.array.shape}")
    _check_rows(w, x)
    if w.array.dtype.kind not in "biuf":
        raise DtypeError(f"weights must be real, but has dtype {w.array.dtype}")
    values = w.array.astype(float)
    is_allowed = da.isfinite(values) & (values >= 0)
    counts = da.stack([(values > 0).sum(), (~is_allowed).sum()])[None].rechunk(-1)
    if isinstance(weights, np.ndarray | list | tuple):
        known = np.asarray(weights)
        positive = rows_that_count(np.sum(known > 0), np.sum(~(np.isfinite(known) & (known >= 0))))
        counts = da.from_array(np.array([[positive, 0]]))
    return _Weights(da.sqrt(da.where(is_allowed, values, 0))[:, None], counts)

"""xarray's `polyfit` where it skips NaN, as it does by default.

It then calls no `lstsq` of Dask's, but has `apply_along_axis` call NumPy's for each series in turn.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np

from daskblas._compat.xarray import is_masked_fit
from daskblas.algorithms.stacks.gaps import fit_with_gaps
from daskblas.algorithms.stacks.tasks import StackCall
from daskblas.cluster.machine import current_machine
from daskblas.errors import DtypeError, ShapeError
from daskblas.linalg._stacks import stack_results
from daskblas.operands.arguments import argument


def is_polyfit(func1d: Any = None, *_: Any, **__: Any) -> bool:
    return is_masked_fit(func1d)


def along_axis(
    func1d: Callable[..., Any], axis: int, arr: Any, lhs: Any, *, dtype: Any, shape: Any, rcond: float | None
) -> da.Array:
    """For each column of `arr`, the coefficients on the columns of `lhs`, and then the residual."""
    machine = current_machine()
    a, b = argument(lhs, "lhs", machine), argument(arr, "arr", machine)
    (m, n), series = a.operand().shape, b.operand()
    if (axis, series.shape[:-1], tuple(shape)) != (0, (m,), (n + 1,)) or not series.size:
        raise ShapeError(f"the series of polyfit are not the columns of a matrix with {m} rows")
    if "c" in (a.array.dtype.kind, series.dtype.kind):
        raise DtypeError("polyfit drops the imaginary parts of its results")
    call = StackCall(
        "polyfit",
        fit_with_gaps,
        series.shape[1:],
        {"a": a.operand().broadcast_to((1, m, n)), "b": series.transpose((1, 0))},
        {"a": np.dtype(float), "b": series.dtype},
        {"fit": func1d, "rcond": rcond and float(rcond)},
        (((n + 1,), np.dtype(dtype)),),
        4 * m * n,
        workspace=8 * (m + 4 * n * n),
    )
    return stack_results(call, b.chunks[1:], machine)[0].T.rechunk((-1, b.chunks[1]))

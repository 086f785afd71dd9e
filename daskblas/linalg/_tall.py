"""What the routines on TSQR share: their checks, and making lazy results of a factorisation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import dask.array as da
import numpy as np

from daskblas.algorithms.tsqr.from_r import FromR
from daskblas.algorithms.tsqr.graph import WantedOutput
from daskblas.algorithms.tsqr.problem import TallQr
from daskblas.algorithms.tsqr.sized import TsqrResult
from daskblas.algorithms.tsqr.tasks import NamedOperand
from daskblas.algorithms.tsqr.unsized import UnsizedQr
from daskblas.core.grid import grid_of
from daskblas.core.machine import Machine
from daskblas.engine.recipes import lazy_result
from daskblas.errors import DtypeError, ShapeError, UsageError
from daskblas.operands.arguments import Argument, argument
from daskblas.operands.expression import Operand

ArrayLike = Any


def matrix(value: ArrayLike, name: str, machine: Machine) -> Argument:
    x = argument(value, name, machine)
    if x.array.ndim != 2:
        raise ShapeError(f"Array must be 2D, but {name} has shape {x.array.shape}")
    return x


def working_dtype(*arguments: Argument) -> np.dtype[Any]:
    """One of LAPACK's four. Integers become double precision, and half precision single."""
    for x in arguments:
        if x.array.dtype.kind not in "biufc" or x.array.dtype.char in "gG":
            raise DtypeError(f"{x.name} has dtype {x.array.dtype}, which LAPACK cannot work in: cast it")
    return np.result_type(
        np.float32, *(x.array.dtype if x.array.dtype.kind in "fc" else float for x in arguments)
    )


def real_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.finfo(dtype).dtype


def tolerance(value: Any, name: str, least: float = 0) -> float | None:
    value = value.item() if isinstance(value, np.ndarray) and not value.ndim else value
    if value is not None and not (isinstance(value, Real) and float(value) >= least):
        raise UsageError(
            f"{name} must be None or a number{' that is not negative' * (least == 0)}, not {value!r}"
        )
    return None if value is None else float(value)


def is_wide(x: Argument) -> bool:
    """An axis of unknown length counts as the long one, unless it is in one chunk and the other is not."""
    (m, n), (down, across) = x.array.shape, x.array.numblocks
    if x.is_sized:
        return n > m
    return across > 1 and math.isnan(n) and (not math.isnan(m) or across > down)


def short_side(x: Argument) -> Any:
    """min(m, n), which may be unknown."""
    return min(x.array.shape) if x.is_sized else x.array.shape[not is_wide(x)]


class TsqrResults:
    """The lazy results of one TSQR: of `arguments` side by side, or of their transposes if `transposed`.

    `from_r` makes the results from R and the `small` arguments. `long_columns` is the width of Q·C, if
    `long` will be called. With `in_double` the work is done in double precision, whatever the results' dtype.
    In the argument that is named by `passing_nan`, NaN spoils only its own column.
    """

    def __init__(
        self,
        label: str,
        arguments: Sequence[Argument],
        from_r: FromR,
        machine: Machine,
        *,
        transposed: bool = False,
        small: Sequence[Argument] = (),
        long_columns: Any = None,
        in_double: bool = False,
        passing_nan: str | None = None,
    ) -> None:
        self._label, self._machine, self._width = label, machine, long_columns
        self.dtype = working_dtype(*arguments, *small)
        dtype = np.result_type(self.dtype, np.float64) if in_double else self.dtype
        others = tuple(NamedOperand(x.operand(), x.name, False, x.name == passing_nan) for x in small)
        self._qr: TallQr | UnsizedQr
        if not all(x.is_sized for x in arguments):
            self._arrays = [x.array.T if transposed else x.array for x in arguments]
            self._rows, names = self._arrays[0].chunks[0], tuple(x.name for x in arguments)
            self._qr = UnsizedQr(
                names, transposed, others, dtype, from_r, long_columns is not None, passing_nan
            )
            return
        self._rows, axes = arguments[0].chunks[transposed], (1, 0) if transposed else (0, 1)
        parts = tuple(
            NamedOperand(x.operand().transpose(axes), x.name, transposed, x.name == passing_nan)
            for x in arguments
        )
        if from_r.has_ones:
            parts += (NamedOperand(Operand.full((sum(self._rows), 1), 1, dtype), "ones"),)
        [edges] = grid_of([self._rows])
        self._qr = TallQr(parts, others, dtype, from_r, long_columns, self.dtype).pinned(edges, machine)

    def small(self, name: str, index: int, shape: tuple[Any, ...], dtype: Any = None) -> da.Array:
        """Output `index` of `from_r`, in one chunk."""
        return self._result(
            name, tuple((n,) for n in shape), WantedOutput(index, np.dtype(dtype or self.dtype))
        )

    def long(self, name: str, *, transposed: bool = False, vector: bool = False) -> da.Array:
        """Q times the first output of `from_r`, chunked as the long axis of the input."""
        chunks = (self._rows,) if vector else (self._rows, (self._width,))[:: -1 if transposed else 1]
        return self._result(name, chunks, WantedOutput(0, self.dtype, True, transposed))

    def _result(self, name: str, chunks: Any, wanted: WantedOutput) -> da.Array:
        label = f"{self._label}-{name}"
        if isinstance(self._qr, UnsizedQr):
            return self._qr.result(self._arrays, self._machine, label, wanted, chunks)
        return lazy_result(
            TsqrResult(self._qr, tuple(map(sum, chunks)), *wanted), label, chunks, self._machine
        )


def zeros(shape: tuple[Any, ...], dtype: Any) -> da.Array:
    """A result for a matrix with no entries."""
    if any(map(math.isnan, shape)):
        raise ShapeError("the matrix is empty and has unknown chunk sizes: call compute_chunk_sizes() first")
    return da.from_array(np.zeros(shape, dtype), chunks=-1)

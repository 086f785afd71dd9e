"""What `assume_a` can say of a square matrix, and how each kind of matrix is solved."""

from __future__ import annotations

from typing import Any

import numpy as np

from daskblas.algorithms.cholesky.graph import Cholesky
from daskblas.algorithms.lu.graph import Lu
from daskblas.algorithms.triangular.graph import Solve
from daskblas.algorithms.triangular.tasks import Sweep
from daskblas.engine.sinks import Mirror
from daskblas.engine.tiles.inputs import Triangle
from daskblas.errors import UsageError
from daskblas.linalg._cholesky import cholesky_sweeps, triangle_of
from daskblas.linalg._square import given, is_lower
from daskblas.operands.arguments import Argument

LU_SWEEPS = Sweep(lower=True, unit=True), Sweep(lower=False)
_MIRRORS = {"gen": Mirror.NONE, "sym": Mirror.TRANSPOSE, "her": Mirror.CONJUGATE}
_LONG_NAMES = {"general": "gen", "symmetric": "sym", "hermitian": "her", "positive definite": "pos"}
_TRIANGLES = {"lower triangular": True, "upper triangular": False}


def kind_of(assume_a: Any) -> str:
    kind = "gen" if assume_a is None else _LONG_NAMES.get(str(assume_a), str(assume_a))
    if kind not in ("pos", "cholesky", *_MIRRORS, *_TRIANGLES):
        raise UsageError(
            f"assume_a must be 'gen', 'pos', 'sym', 'her', 'cholesky' or a triangle, not {assume_a!r}"
        )
    return kind


def inverse_of(x: Argument, assume_a: Any, lower: Any, dtype: np.dtype[Any]) -> Solve:
    """The factor of `x` and the sweeps with it, for the identity as the right-hand side."""
    kind, n = kind_of(assume_a), len(x.array)
    if kind in _TRIANGLES:
        return Solve(triangle_of(x, _TRIANGLES[kind]), (Sweep(_TRIANGLES[kind]),), None, n, dtype)
    lower = is_lower(lower)
    if kind == "cholesky":
        return Solve(triangle_of(x, lower), cholesky_sweeps(lower), None, n, dtype)
    if kind == "pos":
        return Solve(
            Cholesky(given(x, Triangle(lower)), dtype), cholesky_sweeps(lower), None, n, dtype, probed=True
        )
    stage = Lu(given(x, Triangle(None if kind == "gen" else lower, _MIRRORS[kind])), dtype)
    return Solve(stage, LU_SWEEPS, None, n, dtype, exchange="before", probed=True)

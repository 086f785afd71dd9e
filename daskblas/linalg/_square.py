"""What the routines on square matrices share: their checks, and the lazy result of a solve."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np

from daskblas.algorithms.triangular.band_graph import Solution
from daskblas.algorithms.triangular.graph import Solve
from daskblas.algorithms.triangular.refinement import MixedSolve, gains_from_single
from daskblas.core.machine import Machine
from daskblas.engine.recipes import lazy_result, recipe_of
from daskblas.engine.tiles.inputs import WHOLE, InputMatrix, Triangle
from daskblas.engine.tiles.results import MatrixView, StageResult, VectorView, stage_result
from daskblas.engine.tiles.square_stage import SquareStage
from daskblas.errors import BudgetError, ShapeError, UsageError
from daskblas.linalg._tall import ArrayLike, matrix
from daskblas.operands.arguments import Argument, argument
from daskblas.operands.expression import Pick

_TRANSPOSITIONS = {0: 0, "N": 0, 1: 1, "T": 1, 2: 2, "C": 2}


def square(value: ArrayLike, name: str, machine: Machine) -> Argument:
    x = matrix(value, name, machine)
    rows, cols = x.operand().shape
    if rows != cols:
        raise ShapeError(f"{name} must be square, but has shape {(rows, cols)}")
    return x


def right_hand_side(value: ArrayLike, a: Argument, machine: Machine) -> Argument:
    b = argument(value, "b", machine)
    if b.array.ndim not in (1, 2):
        raise ShapeError(f"b must be a vector or a matrix, but has shape {b.array.shape}")
    if (rows := b.operand().shape[0]) != len(a.array):
        raise ShapeError(f"b has {rows} rows but {a.name} has {len(a.array)}")
    return b


def given(x: Argument, triangle: Triangle = WHOLE) -> InputMatrix:
    """A vector becomes a column."""
    operand = x.operand()
    if len(operand.shape) == 1:
        operand = operand.view([Pick(0)], (*operand.shape, 1))
    return InputMatrix(operand, x.name, triangle)


def transposition(trans: Any) -> tuple[bool, bool]:
    """Whether to transpose, and whether to conjugate."""
    if not isinstance(trans, int | np.integer | str) or trans not in _TRANSPOSITIONS:
        raise UsageError(f"trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")
    return _TRANSPOSITIONS[trans] > 0, _TRANSPOSITIONS[trans] > 1


def is_lower(lower: Any) -> bool:
    if isinstance(lower, str):  # NumPy's "U" would count as true
        raise UsageError(f"lower must be True or False, not {lower!r}")
    return bool(lower)


def is_jacobi(method: Any) -> bool:
    if not isinstance(method, str) or method not in ("auto", "jacobi"):
        raise UsageError(f"method must be 'auto' or 'jacobi', not {method!r}")
    return method == "jacobi"


def pair(value: Any, name: str) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        found = f"has {len(value)}" if isinstance(value, tuple | list) else f"is a {type(value).__name__}"
        raise UsageError(f"{name} must be a pair of two entries, but {found}")
    return value[0], value[1]


def stage_behind(x: Argument, view: MatrixView | VectorView) -> SquareStage | None:
    """If `x` is this view of a factorisation, its tiles can be used with no detour through chunks."""
    recipe = recipe_of(x)
    stage = recipe.stage if isinstance(recipe, StageResult) and recipe.view == view else None
    return stage if isinstance(stage, SquareStage) else None


def solution(
    inverse: Solve,
    a: Argument,
    b: Argument | None,
    machine: Machine,
    triangle: Triangle = WHOLE,
    mixed: bool = False,
) -> da.Array:
    """A⁻¹·b, from the stage that gives A⁻¹. With no `b`, the inverse. Of `b`, `triangle` is read."""
    stage, chunks = replace(inverse, b=given(b, triangle) if b else None), (b or a).chunks
    view = MatrixView("solve-result", WHOLE)
    if mixed and gains_from_single(stage, machine.memory):
        with suppress(BudgetError):
            return stage_result(MixedSolve(stage), view, chunks, machine)
    return lazy_result(
        Solution(stage, view, tuple(map(sum, chunks)), stage.dtype), view.label, chunks, machine
    )

"""Falling back on tiles, where the small factor of a matrix does not fit a task."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import dask.array as da
import numpy as np

from daskblas.algorithms.spectral.decompositions import Decomposition, Entries, Method, Numbers
from daskblas.cluster.machine import scratch_root
from daskblas.core import grid as g
from daskblas.core.machine import Machine
from daskblas.engine.graph import Graph, machine_for
from daskblas.engine.tiles.blocked import BlockedPlan
from daskblas.engine.tiles.given import Given
from daskblas.errors import BudgetError
from daskblas.linalg._square import result
from daskblas.storage.scratch import Scratch

T = TypeVar("T")


def first_that_fits(whole: Callable[[], T], tiled: Callable[[], T], is_sized: bool = True) -> T:
    """If neither fits, the refusal that asks for less."""
    try:
        return whole()
    except BudgetError as refusal:
        if not is_sized:
            raise
        try:
            return tiled()
        except BudgetError as second:
            raise min(refusal, second, key=lambda error: error.needed) from None


class Blocked:
    """The results of a `method`. Matrices are chunked as the tiles are."""

    def __init__(
        self,
        routine: str,
        method: Method,
        inputs: list[Given],
        dtype: np.dtype[Any],
        machine: Machine,
        in_double: Method | None = None,
    ) -> None:
        def fitted(slots: Machine) -> tuple[Decomposition, BlockedPlan]:
            stage = Decomposition(routine, method, tuple(inputs), dtype, "", slots, in_double)
            return stage, stage.plan(Graph(slots, Scratch(scratch_root()), ""))[1]

        self._machine = machine_for([x.operand for x in inputs], machine)
        self._stage, self._plan = self._machine.first_fit(fitted)

    def matrix(self, name: str, shape: g.Shape, adjoint: bool = False, upper: bool = False) -> da.Array:
        view = Entries(f"{self._stage.routine}-{name}", adjoint, upper)
        chunks = tuple(tuple(map(len, g.spans(self._plan.edges(n)))) for n in shape)
        return result(replace(self._stage, wanted=name), view, chunks, self._machine)

    def numbers(self, name: str, shape: g.Shape, dtype: Any = None) -> da.Array:
        """They are real, unless a `dtype` is given."""
        view, chunks = Numbers(f"{self._stage.routine}-{name}"), tuple((n,) for n in shape)
        dtype = dtype or np.finfo(self._stage.dtype).dtype
        return result(replace(self._stage, wanted=name), view, chunks, self._machine, dtype)

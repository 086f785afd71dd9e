"""Least squares for many right-hand sides. A task takes a strip of b's columns, and reads all of A for it.

Going down the rows, it keeps only the R of the rows so far, C = Qᴴ·b, and the sums of the squared residuals:

    [R ]              [C ]           ‖[C ]       ‖²
    [Aᵢ] = Q·R′,   Qᴴ·[bᵢ] = C′,   + ‖[bᵢ] − Q·C′‖

So b is read once, and the work is linear in its columns. Where the strips are too few for the workers, bands
of rows are tasks, and are joined in the same way. The rank comes from a TSQR of A, so all strips agree on it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import Task, TaskRef

from daskblas.algorithms.lstsq.columns_plan import ColumnsPlan, plan_columns
from daskblas.algorithms.tsqr.least_squares import cutoff, of_rank, shortest_fit
from daskblas.algorithms.tsqr.tasks import flops
from daskblas.cluster.tags import EAGER, Tag, in_turn
from daskblas.core import grid as g
from daskblas.core.cost import KernelCall, seconds
from daskblas.core.layout import bytes_once
from daskblas.core.machine import LONGEST_TASK_SECONDS
from daskblas.core.meter import holding, phase
from daskblas.core.summary import Cost
from daskblas.engine.gathering import add_gathered
from daskblas.engine.graph import Graph, by_token, held_bytes, token_of
from daskblas.engine.recipes import Copy
from daskblas.engine.sinks import Sink
from daskblas.engine.tiers.choice import Reads
from daskblas.errors import LinAlgError
from daskblas.kernels.backend import HOST
from daskblas.kernels.householder import Matrix
from daskblas.kernels.projections import coefficients, residual_squares, squares
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.reading import empty_for, read, read_whole
from daskblas.operands.results import Described
from daskblas.operands.source import Inputs, Namer
from daskblas.storage.lanes import prefetched

X, RESIDUALS, RANK, SINGULAR_VALUES = range(4)


@dataclass(frozen=True)
class ColumnFit:
    """The recipe of one `output` of `lstsq`. `of_a` is the singular values for those, and else the rank."""

    a: Operand
    b: Operand
    of_a: Operand
    rcond: float | None
    output: int
    dtype: np.dtype[Any]
    formerly: Callable[[], Described | None] = field(compare=False, repr=False)
    """Gives the recipe that release 0.1.0 had for it."""

    @property
    def shape(self) -> g.Shape:
        n, k = self.a.shape[1], self.b.shape[1]
        return {X: (n, k), RESIDUALS: (k,)}.get(self.output, self.of_a.shape)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.a, self.b, self.of_a

    def describe(self, name_of: Namer) -> list[Any]:
        operands = [x.describe(name_of) for x in self.operands]
        return ["lstsq-columns", operands, self.rcond, self.output, self.dtype.str]

    def build(self, graph: Graph, sink: Sink) -> None:
        if self.output in (RANK, SINGULAR_VALUES):
            Copy(self.of_a).build(graph, sink)
            return
        n, dtype = self.a.shape[1], np.result_type(self.a.dtype, self.b.dtype, np.float64)

        def plan_for(a: Operand, b: Operand, _: Operand) -> ColumnsPlan:
            layouts = layout_of(a, "a", a.dtype), layout_of(b, "b", b.dtype)
            return plan_columns(*layouts, b.dtype.itemsize, dtype, graph.machine)

        def reads(plan: ColumnsPlan) -> list[Reads]:
            of_a = Reads((plan.panels, (0, n)), len(plan.strips) - 1, (plan.bands, (0, n)))
            return [of_a, Reads((plan.panels, plan.strips), 1, (plan.bands, plan.strips)), Reads(())]

        (a, b, rank), plan = graph.planned(self.operands, ["a", "b", "rank"], plan_for, reads, streams=True)
        strips = _Strips(replace(self, a=a, b=b, of_a=rank), dtype, plan, graph)
        parts = ((0, n), plan.strips)[self.output :]
        add_gathered(graph, sink, strips.name, parts, strips.add, self.output, self.dtype, plan.part_bytes)


class _Strips:
    """The tasks that x and the residuals share."""

    def __init__(self, fit: ColumnFit, dtype: np.dtype[Any], plan: ColumnsPlan, graph: Graph) -> None:
        self.fit, self.dtype, self.plan, self.graph = fit, dtype, plan, graph
        self.layouts = layout_of(fit.a, "a"), layout_of(fit.b, "b")
        described = [x.describe(by_token) for x in fit.operands]
        self.name = f"lstsq-columns-{token_of(described, fit.rcond, repr(plan), graph.salt)}"
        graph.algorithms.append(f"lstsq: strips of {g.largest((plan.strips,))[0]} columns of b")
        graph.lower_bounds[self.name] = bytes_once(self.layouts[1])

    def add(self, index: g.Shape) -> tuple[TaskRef, Cost]:
        fit, plan, graph, number = self.fit, self.plan, self.graph, index[-1]
        (m, n), [columns] = fit.a.shape, g.part((plan.strips,), (number,))
        bands = [self._band(number, i, rows, columns) for i, rows in enumerate(g.spans(plan.bands))]
        cost = sum((tag.cost or Cost() for tag, _ in bands), Cost())
        key, rank = (self.name, number), Task(None, read_whole, fit.of_a, graph.inputs([(fit.of_a, ())]))
        tag, state = bands[0]
        if len(bands) > 1:
            is_long = seconds(graph.machine, flops=cost.flops, stored=cost.bytes_read) > LONGEST_TASK_SECONDS
            refs = []
            for i, (tag, task) in enumerate(bands):
                if is_long:
                    tag, task = graph.kept(token_of(key, i), tag, plan.part_bytes, task)
                refs.append(graph.add((f"band-{self.name}", number, i), tag, task.func, *task.args))
            tag = Tag(EAGER, plan.task_memory, Cost())
            while len(refs) > 2:
                last = f"join-{self.name}", number, len(refs)
                pairs = [refs[i : i + 2] for i in range(0, len(refs), 2)]
                refs = [graph.add((*last, i), tag, _joined, n, *pair) for i, pair in enumerate(pairs)]
            state = Task(None, _joined, n, *refs)
        return graph.add(key, tag, _solved, state, m, n, fit.rcond, rank), cost

    def _band(self, strip: int, number: int, rows: range, columns: range) -> tuple[Tag, Task]:
        fit, plan, n = self.fit, self.plan, self.fit.a.shape[1]
        [panels], bands = g.clip((plan.panels,), (rows,)), len(plan.bands) - 1
        cost = Cost(_flops(self.dtype, len(rows), n, len(columns)))
        for layout, across in zip(self.layouts, (range(n), columns), strict=True):
            cost += layout.cost((panels, (across.start, across.stop)))
        count, turns = bands * (len(plan.strips) - 1), len(panels) - 1
        work = KernelCall("gemm", n, False, turns, plan.prefetch * (1 - 1 / turns))
        threads = self.graph.machine.blas_threads(count)
        tag = Tag(in_turn(strip * bands + number, count), plan.task_memory, cost, threads, True, work=work)
        inputs = self.graph.inputs([(fit.a, (rows, range(n))), (fit.b, (rows, columns))])
        band = _Band(fit.a, fit.b, self.dtype, panels, columns, plan.prefetch, plan.lanes)
        return tag, Task(None, _reduced, band, inputs)


@dataclass(frozen=True)
class _Band:
    a: Operand
    b: Operand
    dtype: np.dtype[Any]
    panels: g.Edges
    columns: range
    prefetch: bool
    lanes: int


class _State(NamedTuple):
    """What some rows come down to. Between tasks it is the one array [R C; 0 residuals]."""

    r: Matrix
    c: Matrix
    residuals: Matrix

    @classmethod
    def of(cls, packed: Matrix, n: int) -> _State:
        return cls(packed[:-1, :n], packed[:-1, n:], packed[-1, n:].real)

    def packed(self) -> Matrix:
        return np.block([[self.r, self.c], [np.zeros(self.r.shape[1]), self.residuals]])


def _flops(dtype: np.dtype[Any], rows: int, n: int, columns: int) -> int:
    return 2 * flops(dtype, rows, n, columns + n)


def _reduced(band: _Band, inputs: Inputs) -> Matrix:
    n, spans, width = band.a.shape[1], g.spans(band.panels), len(band.columns)
    shape = max(map(len, spans)), width
    buffers = [empty_for(band.b, shape) for _ in range(min(1 + band.prefetch, len(spans)))]

    def panels() -> Iterator[tuple[Matrix, Matrix]]:
        for rows, buffer in zip(spans, itertools.cycle(buffers)):
            read(band.a, (rows, range(n)), a := np.empty((len(rows), n), band.a.dtype), inputs, band.lanes)
            read(band.b, (rows, band.columns), b := buffer[: len(rows)], inputs, band.lanes)
            yield a, b

    state = _State(np.empty((0, n), band.dtype), np.empty((0, width), band.dtype), np.zeros(width))
    with (
        holding(sum(x.nbytes for x in buffers) + held_bytes(inputs)),
        np.errstate(invalid="ignore", over="ignore"),
        prefetched(panels(), len(buffers) - 1) as arriving,
    ):
        for a, b in arriving:
            with HOST.working(_flops(band.dtype, len(a), n, width)):
                if band.a.shape[0] < n:  # a wide A is one panel, and `_solved` factors it the other way
                    state = state._replace(r=a.astype(band.dtype), c=b)
                else:
                    state = _taken_in(state, a, b)
    return state.packed()


def _taken_in(state: _State, a: Matrix, b: Matrix) -> _State:
    """`state` with these further rows."""
    q, r = np.linalg.qr(np.vstack([state.r, a]))
    upper, lower = np.split(q, [len(state.r)])
    c = upper.conj().T @ state.c + coefficients(lower, b)
    # NaN stays in its column, and is an error only if it has come from finite numbers.
    suspects = np.flatnonzero(~np.isfinite(c).all(0) & np.isfinite(state.c).all(0) & np.isfinite(b[0]))
    for columns in np.array_split(suspects, 16) if len(suspects) and np.isfinite(r).all() else ():
        if np.isfinite(b[:, columns]).all(0).any():
            raise LinAlgError(f"the norm of a column of b is too large for {c.dtype}: scale the input down")
    return _State(r, c, state.residuals + squares(state.c - upper @ c) + residual_squares(lower, c, b))


def _joined(n: int, first: Matrix, second: Matrix | None = None) -> Matrix:
    if second is None:
        return first
    upper, lower = _State.of(first, n), _State.of(second, n)
    with phase("kernel"), np.errstate(invalid="ignore", over="ignore"):
        both = upper._replace(residuals=upper.residuals + lower.residuals)
        return _taken_in(both, lower.r, lower.c).packed()


def _solved(packed: Matrix, m: int, n: int, rcond: float | None, rank: Matrix) -> tuple[Matrix, Matrix]:
    r, c, residuals = _State.of(packed, n)
    lost = ~np.isfinite(c).all(0)
    c = np.where(lost, 0, c)
    with holding(2 * packed.nbytes), phase("kernel"):
        if m < n:
            x, missed = shortest_fit(r, c, rcond, int(rank))
        else:
            x, missed, _ = of_rank(r, c, int(rank), rcond, cutoff(rcond, float, m, n))
    x[:, lost] = np.nan
    return x, np.where(lost, np.nan, residuals + missed)

"""QR, SVD, `eigh` and least squares on tiles, as stages. Each result builds only the steps that it needs."""

from __future__ import annotations

from dataclasses import astuple, dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from daskblas.algorithms.qr.graph import TiledQr
from daskblas.algorithms.spectral import lanczos, shortest
from daskblas.algorithms.spectral.block_jacobi import diagonalised
from daskblas.algorithms.spectral.shortest import Cutoff, Shortest
from daskblas.core import grid as g
from daskblas.core.layout import bytes_once
from daskblas.core.machine import Machine
from daskblas.engine.graph import Graph, by_token, token_of
from daskblas.engine.tiers.choice import Reads
from daskblas.engine.tiles.blocked import BlockedPlan, lanczos_bytes, plan_blocked
from daskblas.engine.tiles.board import Board
from daskblas.engine.tiles.given import Given
from daskblas.engine.tiles.stages import Sealed
from daskblas.engine.tiles.tiled import RESULT, SCALE, Bench, Tiled
from daskblas.engine.tiles.tiled_algebra import column_lengths, column_turns, either, load, product, rescaled
from daskblas.engine.tiles.tiled_work import Work
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.source import Namer

_TURNS = "turns"
_MOST_SPARE_BLOCKS = 16  # with more, sweeps that stand by for a failed Lanczos would swamp the graph


class Found(NamedTuple):
    """A result: a fact; or a matrix whose columns are multiplied by a fact, or the `adjoint` of that."""

    matrix: Tiled | None = None
    fact: str | None = None
    adjoint: bool = False


class Method(Protocol):
    """Its `label` and the values of its fields, in order, are part of stored fingerprints."""

    label: ClassVar[str]

    def build(self, work: Work, wanted: str, *inputs: Tiled) -> Found: ...


def _is_wide(a: Tiled) -> bool:
    return a.grid[0][-1] < a.grid[1][-1]


@dataclass(frozen=True)
class Qr:
    label: ClassVar[str] = "Qr"

    def build(self, work: Work, wanted: str, *inputs: Tiled) -> Found:
        qr = TiledQr(work, "qr", *inputs)
        return Found(qr.r if wanted == "r" else qr.q("q"))


def _singular_values(work: Work, r: Tiled) -> Tiled:
    """Note "s" and its "s_order". In that order, the columns that are returned are the rows of S·Vᴴ."""
    [w], values = diagonalised(work, "jacobi", [rescaled(work, "unit", r.adjoint, SCALE)], hermitian=False)
    work.add("sort", _sort_singular_values, values, needs=[values], notes=["s", "s_order"])
    return w


def _sort_singular_values(bench: Bench, values: str) -> None:
    order = np.argsort(-bench.noted(values), kind="stable")
    bench.state(s=bench.unscaled(bench.noted(values)[order]), s_order=order)


@dataclass(frozen=True)
class Svd:
    """Both sets of vectors come out of a QR, which makes them orthonormal whatever the rank."""

    label: ClassVar[str] = "Svd"
    signs: bool
    keep: int

    def build(self, work: Work, wanted: str, *inputs: Tiled) -> Found:
        [a], wide = inputs, _is_wide(inputs[0])
        tall = a.adjoint if wide else a
        w = _singular_values(work, TiledQr(work, "qr", tall).r)
        if wanted == "s":
            return Found(fact="s")
        short = TiledQr(work, "short", rescaled(work, "sorted", w, order="s_order", width=self.keep)).q(
            "short-q"
        )
        if wanted == "vh" and not wide:
            u = vh = short
        else:
            long = TiledQr(work, "long", product(work, "image", tall, short)).q("long-q")
            u, vh = (short, long) if wide else (long, short)
        turns = column_turns(work, "signs", vh, "s") if self.signs else None
        return Found(u, turns) if wanted == "u" else Found(vh, turns, adjoint=True)


@dataclass(frozen=True)
class Eigh:
    label: ClassVar[str] = "Eigh"
    first: int
    stop: int

    def build(self, work: Work, wanted: str, *inputs: Tiled) -> Found:
        [a], subset, machine = inputs, range(self.first, self.stop), work.graph.machine
        n = a.grid[0][-1]
        width = lanczos.block_width(min(self.stop, n - self.first))
        if 8 * width > n or lanczos_bytes(n, width, work.dtype.itemsize) > machine.memory:
            vectors = self._by_jacobi(work, a, wanted)
        elif len(a.rows) > _MOST_SPARE_BLOCKS:
            vectors = lanczos.extreme_eigenvectors(work, a, subset, machine.slots, must_converge=True)
            if wanted == "w":
                return Found(fact=lanczos.VALUES)
        else:
            vectors = lanczos.extreme_eigenvectors(work, a, subset, machine.slots, must_converge=False)
            with work.unless(lanczos.FOUND):
                spare = self._by_jacobi(work, a, wanted)
            if wanted == "w":
                work.add("values", _choose_values, needs=[lanczos.FOUND, "w"], notes=["chosen"])
                return Found(fact="chosen")
            vectors = either(work, "vectors", lanczos.FOUND, vectors, spare)
        return (
            Found(fact="w") if wanted == "w" else Found(vectors, column_turns(work, "signs", vectors, None))
        )

    def _by_jacobi(self, work: Work, a: Tiled, wanted: str) -> Tiled:
        stack = [Tiled.identity(a.grid[0]), rescaled(work, "unit", a, SCALE)]
        [v, _], values = diagonalised(work, "jacobi", stack, hermitian=True)
        work.add("sort", _sort_eigenvalues, values, self, needs=[values], notes=["w", "w_order"])
        return (
            v if wanted == "w" else rescaled(work, "sorted", v, order="w_order", width=self.stop - self.first)
        )


def _sort_eigenvalues(bench: Bench, values: str, method: Eigh) -> None:
    order = np.argsort(bench.noted(values), kind="stable")[method.first : method.stop]
    bench.state(w=bench.unscaled(bench.noted(values)[order]), w_order=order)


def _choose_values(bench: Bench) -> None:
    bench.state(chosen=bench.noted(lanczos.VALUES if bench.number(lanczos.FOUND) else "w"))


@dataclass(frozen=True)
class Lstsq:
    label: ClassVar[str] = "Lstsq"
    cutoff: Cutoff

    def build(self, work: Work, wanted: str, *inputs: Tiled) -> Found:
        (a, b), wide = inputs, _is_wide(inputs[0])
        qr = TiledQr(work, "qr", a.adjoint if wide else a)
        if wanted == "s":
            _singular_values(work, qr.r)
            return Found(fact="s")
        c, n = b if wide else qr.adjoint_times("reflect", b), qr.r.grid[0][-1]
        solver = Shortest(work, qr.r.adjoint if wide else qr.r, c.with_rows(qr.r.grid[0]), self.cutoff)
        if wanted == "x":
            y = solver.solution()
            solver.warn_unless_full("row" if wide else "column")
            return Found(qr.times("x", y) if wide else y)
        if wanted == "rank":
            return Found(fact=shortest.RANK)
        solver.note_missed()
        needs = [column_lengths(work, "outside", c, first_row=n), shortest.MISSED, shortest.FULL]
        work.add("residuals", _add_residuals, needs=needs, notes=["residuals"])
        return Found(fact="residuals")


def _add_residuals(bench: Bench) -> None:
    missed = 0 if bench.number(shortest.FULL) else bench.noted(shortest.MISSED)
    bench.state(residuals=bench.noted("outside") ** 2 + missed**2)


@dataclass(frozen=True)
class Pinv:
    """Without `inverts`, the rank alone."""

    label: ClassVar[str] = "Pinv"
    cutoff: Cutoff
    inverts: bool

    def build(self, work: Work, wanted: str, *inputs: Tiled) -> Found:
        [a], wide = inputs, _is_wide(inputs[0])
        qr = TiledQr(work, "qr", a.adjoint if wide else a)
        solver = Shortest(
            work, qr.r.adjoint, Tiled.identity(qr.r.grid[0]) if self.inverts else None, self.cutoff
        )
        if wanted == "rank":
            return Found(fact=shortest.RANK)
        return Found(qr.times("x", solver.solution()), adjoint=not wide)


@dataclass(frozen=True)
class Decomposition:
    """The stage behind one result of a `method`. All its results have the same tiles, and share steps."""

    routine: str
    method: Any
    inputs: tuple[Given, ...]
    dtype: np.dtype[Any]
    wanted: str
    machine: Machine
    """It decides the tiles for good, so that the results fit each other wherever they are computed."""
    in_double: Any = None
    """What is run in the place of `method`, in double precision. Fingerprints know nothing of that."""

    @property
    def _working_dtype(self) -> np.dtype[Any]:
        return np.result_type(self.dtype, np.float64) if self.in_double else self.dtype

    @property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(x.operand for x in self.inputs)

    def describe(self, name_of: Namer) -> list[Any]:
        method = [self.method.label, *astuple(self.method)]
        return ["tiled", method, [x.describe(name_of) for x in self.inputs], self.dtype.str, self.wanted]

    def plan(self, graph: Graph) -> tuple[Decomposition, BlockedPlan]:
        def plan_for(*operands: Operand) -> BlockedPlan:
            layouts = [layout_of(x, given.name) for x, given in zip(operands, self.inputs, strict=True)]
            double = np.result_type(self.dtype, np.float64).itemsize * (not isinstance(self.method, Qr))
            return plan_blocked(
                layouts, self._working_dtype.itemsize, double, graph.machine, isinstance(self.method, Eigh)
            )

        def reads(plan: BlockedPlan) -> list[Reads]:
            tiles = [tuple(map(plan.edges, x.shape)) for x in self.operands]
            return [
                Reads(tuple((*e[:-1:n], e[-1]) for e, n in zip(grid, counts, strict=True)))
                for grid, counts in zip(tiles, plan.loads, strict=True)
            ]

        names, streams = [x.name for x in self.inputs], not isinstance(self.method, Eigh)
        operands, plan = graph.planned(self.operands, names, plan_for, reads, streams)
        return replace(self, inputs=tuple(map(Given.with_operand, self.inputs, operands))), plan

    def add_to(self, graph: Graph) -> Sealed:
        today, graph.machine = graph.machine, self.machine
        try:
            with graph.on(self.machine.steady_device):
                return self._add_steps(graph)
        finally:
            graph.machine = today

    def _add_steps(self, graph: Graph) -> Sealed:
        stage, plan = self.plan(graph)
        shared = replace(stage, wanted="")
        # A rerun finds the notes by the first, wherever it stages its operands.
        identity = token_of(shared.describe(lambda source: source.token), repr(plan), graph.machine.slots)
        if self._working_dtype != self.dtype:
            identity = token_of(identity, self._working_dtype.str)
        token = token_of(shared.describe(by_token), identity, repr(self.machine), graph.salt)
        if (f"{self.routine}-scale-{token}", 0) not in graph.tasks:
            graph.algorithms.append(f"{self.routine}: tiles of {plan.side} x {plan.side}")
            graph.lower_bounds[token] = bytes_once(*(layout_of(x, "") for x in stage.operands)) // (
                1 + isinstance(self.method, Eigh)
            )
        work = Work(graph, self.routine, plan, self._working_dtype, identity, token)
        method: Method = self.in_double or self.method
        matrix, fact, adjoint = method.build(work, self.wanted, *load(work, *stage.inputs))
        if matrix is None:
            assert fact is not None
            length = max(x.operand.shape[1] for x in self.inputs)
            return work.seal(self.wanted, ((0, length), (0, 1)), None, {RESULT: fact})
        grid = matrix.grid[:: -1 if adjoint else 1]
        return work.seal(self.wanted, grid, matrix, {_TURNS: fact} if fact else {})


@dataclass(frozen=True)
class Entries:
    """A matrix that was `Found`. A vector is its first column."""

    label: str
    adjoint: bool = False
    upper: bool = False

    def describe(self) -> list[Any]:
        return [self.label]

    def reads(self, grid: g.Grid, box: g.Box) -> list[g.Box]:
        parts = g.boxes(g.clip(grid, (*box, range(1))[:2]))
        return [(i, j) for i, j in parts if not self.upper or i.start // grid[0][1] <= j.start // grid[1][1]]

    def fill(self, board: Board, grid: g.Grid, box: g.Box, out: NDArray[Any]) -> None:
        box, out = (*box, range(1))[:2], out if out.ndim == 2 else out[:, None]
        if self.adjoint:
            grid, box, out = grid[::-1], box[::-1], out.T
        for index, inside, place in g.overlaps(grid, box):
            if self.upper and index[0] > index[1]:
                out[place] = 0
            else:
                board.tiles[RESULT, *index].read(inside, out[place])
        if (_TURNS, 0) in board.facts:
            out *= board.facts[_TURNS, 0][box[1].start : box[1].stop]
        if self.adjoint:
            np.conjugate(out, out=out)


@dataclass(frozen=True)
class Numbers:
    """A fact that was `Found`: a vector, or one number."""

    label: str

    def describe(self) -> list[Any]:
        return [self.label]

    def reads(self, grid: g.Grid, box: g.Box) -> list[g.Box]:
        return []

    def fill(self, board: Board, grid: g.Grid, box: g.Box, out: NDArray[Any]) -> None:
        out[...] = board.facts[RESULT, 0][slice(box[0].start, box[0].stop) if box else 0]

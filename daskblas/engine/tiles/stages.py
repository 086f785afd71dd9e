"""Stages: factorisations as graphs of steps, each ending in a seal from which results and stages go on.

Results wait for the seal, so a stored result never mixes two roundings of a factorisation.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from dask.task_spec import TaskRef
from numpy.typing import NDArray

from daskblas.cluster.tags import EAGER, Tag, in_turn
from daskblas.core import grid as g
from daskblas.core.layout import Footprint, Layout, too_small
from daskblas.core.meter import holding, phase
from daskblas.core.predict import KernelCall, is_single
from daskblas.core.summary import Cost
from daskblas.core.units import Units
from daskblas.engine.copy_plan import plan_copy
from daskblas.engine.graph import Graph, by_token, token_of
from daskblas.engine.sinks import Sink, Tile
from daskblas.engine.tiles.board import Board, Desk, Done, collected, perform, seal
from daskblas.engine.tiles.plan import ROW_BYTES, Setting, TilePlan
from daskblas.engine.tiles.views import Sheet
from daskblas.errors import BudgetError
from daskblas.kernels.triangles import flops
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.results import Described
from daskblas.operands.source import Namer
from daskblas.storage.journal import NOTE_BYTES, Journal

_RUN = 16
_MOST_TILES_AT_ONCE = 100
_WORTH_A_TASK = 2**20  # bytes; a smaller chunk is quicker to cut from a tile than to meter


@dataclass(frozen=True)
class Sealed:
    """A finished stage, as the graph knows it: its tiles are cut by `grid`."""

    ref: TaskRef
    desk: Desk
    grid: g.Grid
    held_bytes: int

    def footprint(self, cuts: g.Grid) -> Footprint:
        """The tiles under `cuts`, which are the first of `grid`'s."""
        item = self.desk.dtype.itemsize
        sizes = tuple(tuple(map(len, g.spans(x[: len(y)]))) for x, y in zip(self.grid, cuts, strict=False))
        axes = tuple(
            Units(np.array(x), np.array(n), np.ones(len(n))) for x, n in zip(cuts, sizes, strict=True)
        )
        return Footprint("tiles", axes, item, 0, item * math.prod(g.largest(self.grid)))

    def streamed(self, elements: int, tiles: int) -> Cost:
        """Of reading so many whole tiles."""
        return Cost() if self.desk.scratch is None else Cost(0, elements * self.desk.dtype.itemsize, 0, tiles)

    def cost(self, boxes: Iterable[g.Box]) -> Cost:
        """Of reading each of these boxes."""
        if self.desk.scratch is None:
            return Cost()
        return sum((self._footprint.cost(g.outline(box)) for box in boxes), Cost())

    @cached_property
    def _footprint(self) -> Footprint:
        return self.footprint(self.grid)


class Stage(Described, Protocol):
    @property
    def dtype(self) -> np.dtype[Any]: ...

    def add_to(self, graph: Graph) -> Sealed:
        """Plan for the graph's machine, and add the steps."""


def setting_of(graph: Graph, dtype: np.dtype[Any]) -> Setting:
    return Setting(graph.machine, dtype.itemsize, flops(dtype, 1), graph.scratch.folder.is_local)


def cost_of_reading(reads: Sequence[tuple[Operand, g.Box]]) -> Cost:
    layouts = {id(x): x for x, _ in reads}
    costs = {key: layout_of(x, "").cost for key, x in layouts.items()}
    return sum((costs[id(x)](g.outline(box)) for x, box in reads), Cost())


def add_seal(graph: Graph, routine: str, token: str, held: int, *call: Any) -> TaskRef:
    """Add the task that makes a seal of `held` bytes by this call, and the witness of its digest."""
    ref = graph.add(f"{routine}-seal-{token}", Tag(EAGER, held), *call)
    witness = graph.add(f"{routine}-digest-{token}", Tag(EAGER, held), operator.attrgetter("digest"), ref)
    graph.witnesses.append(witness.key)
    return ref


class Steps:
    """The steps of one stage, under construction. `identity` tells the stage and its plan from any other."""

    def __init__(
        self, graph: Graph, routine: str, stage: Stage, plan: TilePlan, below: Sealed | None = None
    ) -> None:
        self.graph, self.routine, self.plan = graph, routine, plan
        scratch = None if plan.held_bytes else graph.scratch
        self.desk = Desk(stage.dtype, scratch, isinstance(graph.scratch, Journal), plan.lanes)
        graph.uses_scratch |= scratch is not None
        graph.resumes |= scratch is not None
        # A rerun finds the notes by this, whatever its budget, and wherever it stages its operands.
        self._identity = token_of(stage.describe(lambda s: s.token), plan.rows, plan.cols, plan.lookahead)
        self._device = device = graph.with_device(Tag(0, 0)).device
        self._token = token_of(
            stage.describe(by_token), repr(plan), below and below.ref.key, graph.salt, device
        )
        self._below = below
        [side] = g.largest((plan.rows,))
        caveat = "a factorisation's steps are timed as products, which are quicker"
        self._work = KernelCall("gemm", side, is_single(stage.dtype), caveat=caveat)
        self._refs: list[TaskRef] = []
        self._runs: dict[Any, TaskRef] = {}
        self.are_left_out = graph.may_sketch and g.count((plan.rows, plan.cols)) > _MOST_TILES_AT_ONCE
        graph.is_sketch |= self.are_left_out

    def moved(self, shapes: Iterable[tuple[float, float]], written: bool = False) -> Cost:
        """Of reading, or writing, tiles of these shapes."""
        sizes = [m * n for m, n in shapes if m * n and self.desk.scratch is not None]
        nbytes = round(sum(sizes) * self.desk.dtype.itemsize)
        return Cost(0, nbytes * (not written), nbytes * written, len(sizes))

    def streamed(self, height: float, depth: float, count: int) -> Cost:
        """Of reading `count` tiles of this height, which are `depth` wide together."""
        nbytes = round(height * depth * self.desk.dtype.itemsize)
        return Cost() if self.desk.scratch is None else Cost(0, nbytes, 0, count)

    def work(self, multiply_adds: float) -> Cost:
        return Cost(flops(self.desk.dtype, multiply_adds))

    def add(
        self,
        label: str,
        index: tuple[int, ...],
        turn: float,
        cost: Cost,
        step: Callable[..., None],
        *args: Any,
        after: Iterable[TaskRef] = (),
        reads: Sequence[tuple[Operand, g.Box]] = (),
        reading: Cost | None = None,
    ) -> TaskRef:
        """step(board, *args), with the tiles of `after` on its board. Steps go by `turn`, from 0 to 1.

        `reading` is the cost of `reads`, if that is known already.
        """
        if reads:
            cost += reading or cost_of_reading(reads)
        if self.desk.scratch is not None:
            notes = self.desk.resumes
            cost += Cost(0, 0, notes * NOTE_BYTES, 1 + 2 * notes)
        alone = len(self.plan.rows) == len(self.plan.cols) == 2
        threads = self.graph.machine.threads if alone else 1
        tag = Tag(
            -EAGER * turn,
            self.plan.task_memory,
            cost,
            threads,
            device=self._device,
            work=self._work,
            scratch=self.graph.scratch.name,
        )
        key = (f"{self.routine}-{label}-{self._token}", *index)
        name = f"{self._identity[:12]} {label} {index}"
        inputs, before = self.graph.inputs(reads), {ref.key: ref for ref in after}.values()
        self._refs.append(self.graph.add(key, tag, perform, self.desk, name, step, args, inputs, *before))
        return self._refs[-1]

    def of_line(self, line: Any, made: Callable[[int], TaskRef], part: range) -> list[TaskRef]:
        """What stands for the steps made(k) of a row or column of tiles, for k in `part`.

        Long runs go through tasks that collect them, or a graph of n² steps would have n³ edges.
        """
        first, stop = g.ceil_div(part.start, _RUN), part.stop // _RUN
        if first >= stop or self.desk.scratch is None:
            return list(map(made, part))
        runs = []
        for run in range(first, stop):
            if (ref := self._runs.get((line, run))) is None:
                key, steps = (
                    (f"{self.routine}-collect-{self._token}", str(line), run),
                    range(run * _RUN, (run + 1) * _RUN),
                )
                ref = self._runs[line, run] = self.graph.add(key, Tag(EAGER, 0), collected, *map(made, steps))
            runs.append(ref)
        return [*map(made, range(part.start, first * _RUN)), *runs, *map(made, range(stop * _RUN, part.stop))]

    def seal(
        self, sheets: tuple[str, ...], grid: g.Grid, bound: int, judge: Callable[[Board], None] | None = None
    ) -> Sealed:
        """End the stage, keeping the tiles of `sheets`. `bound` is the least that it could read."""
        graph, key = self.graph, f"{self.routine}-seal-{self._token}"
        if key not in graph.tasks:
            graph.algorithms.append(self.plan.describe(self.routine))
            graph.lower_bounds[key] = bound
        steps = [*([self._below.ref] if self._below else []), *self._refs]
        held = self.plan.held_bytes + (self._below.held_bytes if self._below else 0)
        name = f"{self._identity[:12]} seal"
        ref = add_seal(graph, self.routine, self._token, held, seal, self.desk, name, sheets, judge, *steps)
        return Sealed(ref, self.desk, grid, self.plan.held_bytes)


class View(Protocol):
    """How a result follows from a sealed stage. `grid` cuts the stage's tiles."""

    def describe(self) -> list[Any]: ...

    def reads(self, grid: g.Grid, box: g.Box) -> list[g.Box]:
        """The boxes of the tiles that `fill` reads."""

    def fill(self, board: Board, grid: g.Grid, box: g.Box, out: NDArray[Any]) -> None: ...


@dataclass(frozen=True)
class Outcome:
    """The recipe of one result of a stage."""

    stage: Stage
    view: View
    shape: g.Shape
    dtype: np.dtype[Any]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.stage.operands

    def describe(self, name_of: Namer) -> list[Any]:
        return [*self.stage.describe(name_of), self.view.describe(), self.shape]

    def build(self, graph: Graph, sink: Sink) -> None:
        sealed, machine = self.stage.add_to(graph), graph.machine
        reserved = sealed.held_bytes or ROW_BYTES * sealed.grid[0][-1]
        cuts = g.clip(sealed.grid[: len(self.shape)], g.whole(self.shape))
        layout = Layout("the factors", self.shape, () if sealed.held_bytes else (sealed.footprint(cuts),))
        item = self.dtype.itemsize * sink.target.tile_copies
        try:
            plan = plan_copy(layout, item, sink.target, replace(machine, memory=machine.memory - reserved))
        except BudgetError as error:
            raise too_small(error.needed + reserved, machine, sink.target) from None
        chunks = sink.target.grid
        if (
            sink.copies_chunks
            and math.prod(g.largest(chunks)) * self.dtype.itemsize >= _WORTH_A_TASK
            and layout.cost(chunks).bytes_read <= layout.cost(plan.tiles).bytes_read
        ):
            plan = replace(plan, tiles=chunks)
        label, *details = self.view.describe()
        name = f"{label}-{token_of(sealed.ref.key, details, repr(plan), sink.token)}"
        for i, tile in enumerate(g.boxes(plan.tiles)):
            if (box := sink.still_needed(tile)) is not None:
                # Dask would give them all to the worker that holds the seal.
                affinity = None if sealed.held_bytes else i % machine.slots / machine.slots
                cost = sealed.cost(self.view.reads(sealed.grid, box))
                tag = Tag(
                    in_turn(i, g.count(plan.tiles)), plan.task_memory + reserved, cost, affinity=affinity
                )
                args = sealed.desk, sealed.grid, self.view, box, self.dtype, sealed.ref
                part = Tile((name, i), box, write_lanes=plan.write_lanes, may_be_chunk=True)
                sink.add(graph, part, tag, _extract, *args)


def _extract(
    desk: Desk, grid: g.Grid, view: View, box: g.Box, dtype: np.dtype[Any], done: Done
) -> NDArray[Any]:
    if isinstance(view, Sheet) and not view.reads(grid, box):  # the other triangle
        return np.zeros(g.shape_of(box), dtype)  # which touches no memory
    board, out = Board(desk, {}, [done]), np.empty(g.shape_of(box), dtype)
    with holding(board.nbytes + out.nbytes), phase("read"), desk.reading():
        view.fill(board, grid, box, out)
    return out

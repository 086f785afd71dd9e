"""The tiles, tasks and bands of C = A·Bᵀ for a sparse A. Memory is counted in entries, from `indptr`.

C has the axis i of A and then all outer axes j of B. The sum is over k.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from daskblas.algorithms.sparse.bands import packed_bytes, pairs_of
from daskblas.core import grid as g
from daskblas.core.cost import seconds
from daskblas.core.layout import Layout, Target, cheapest
from daskblas.core.machine import LONGEST_TASK_SECONDS, Machine
from daskblas.kernels.cpu.sparse import WORKSPACE, csrmm_terms
from daskblas.operands.sparse.form import SparseForm, cut_by

_BAND_BYTES = 2**26  # by the count of `SparseForm`, which is two to five times what a finished band takes
_PANEL_BYTES = 2**25
_PAIR_TERMS = 75  # multiply-adds of BLAS that take as long as one of two sparse factors
_SHORTEST_TASK = 4  # times what it takes to start one; less work is not worth a task and a sum
_TILINGS = 6  # along each side


@dataclass(frozen=True)
class SparseProblem:
    a: SparseForm
    b: SparseForm | Layout
    """If both are sparse and just one is summed along its stored rows, that is this one."""
    dtype: np.dtype[Any]
    symmetric: bool
    addend: Layout | None = None

    @property
    def sums_bands(self) -> bool:
        """Whether the stored rows of `a` lie along k."""
        return self.a.transposed

    @property
    def depth(self) -> int:
        return self.a.shape[not self.a.transposed]

    @property
    def summed_in(self) -> np.dtype[Any]:
        """Two sparse factors are summed one entry at a time, which single precision would not survive."""
        is_wide = isinstance(self.b, SparseForm) and self.dtype.kind in "fc"
        return np.result_type(self.dtype, float) if is_wide else self.dtype

    @cached_property
    def is_local(self) -> bool:
        return self.a.source.is_local

    @cached_property
    def longest_row(self) -> int:
        return int(np.diff(self.a.offsets).max())

    @cached_property
    def terms(self) -> float:
        """All its arithmetic, as multiply-adds of BLAS."""
        nnz = int(self.a.offsets[-1])
        if isinstance(self.b, Layout):
            return csrmm_terms(nnz, (self.a.shape[0], self.a.shape[1]), math.prod(self.b.shape[:-1]))
        return _PAIR_TERMS * pairs_of(nnz, int(self.b.offsets[-1]), self.depth) / (1 + self.symmetric)


@dataclass(frozen=True)
class SparsePlan:
    tiles: g.Grid
    triangular: bool
    segments: g.Edges
    """Along the stored rows of `a`: a task takes the part of its tile that lies between two of these."""
    chains: int
    """If the segments lie along k, they form this many chains, in which a task adds to the last one's sum."""
    pieces: g.Edges
    """How `b` is cut for holding: along its stored rows if it is sparse, and else along k."""
    band_bytes: int
    row_bytes: int
    """What the kernel needs for each row of a band."""
    lanes: int
    prefetch: bool
    task_memory: int
    passes: tuple[float, float]
    """Over `a` and over `b`."""
    seconds: float

    def describe(self) -> str:
        shape = " x ".join(map(str, g.largest(self.tiles)))
        return f"sparse {'syrk' if self.triangular else 'gemm'}: tiles of {shape}, by bands of stored rows"


def plan_sparse(problem: SparseProblem, target: Target, machine: Machine) -> SparsePlan:
    def groups() -> Iterator[list[SparsePlan]]:
        tilings = list(_tilings(problem, target, machine))
        for shares, is_quick in (((3, 8), True), ((8, 32), False), ((256, 4096), False)):
            cases = itertools.product(tilings, shares)
            yield [
                _plan(problem, *x, machine.memory // share, is_quick, target, machine) for x, share in cases
            ]

    b = problem.b if isinstance(problem.b, Layout) else problem.b.layout
    layouts = [problem.a.layout, b][problem.symmetric :]
    return cheapest(groups(), lambda plan: plan.seconds, machine, target, *layouts)


def _tilings(problem: SparseProblem, target: Target, machine: Machine) -> Iterator[tuple[g.Grid, bool]]:
    """Those whose tile fits at all, or else the finest. Each says whether only a triangle is computed."""
    rows, cols = target.grid[:1], target.grid[1:]
    even = g.group(rows, g.ceil_div(g.count(rows), machine.slots))
    sides = dict.fromkeys([*g.groupings(rows, _TILINGS), even]), g.groupings(cols, _TILINGS)
    found = [(i + j, False) for i, j in itertools.product(*sides)]
    if problem.symmetric:
        found += [(x + x, True) for x in g.groupings(g.common([rows, cols]), _TILINGS)]
    room = machine.memory // problem.summed_in.itemsize
    yield from [x for x in found if math.prod(g.largest(x[0])) <= room] or found[:1]


def _plan(
    problem: SparseProblem,
    tiles: g.Grid,
    triangular: bool,
    room: int,
    is_quick: bool,
    target: Target,
    machine: Machine,
) -> SparsePlan:
    """With `room` for a piece of `b`, and half as much for a band."""
    a, b, item = problem.a, problem.b, problem.dtype.itemsize
    (height, *sides), down, across = g.largest(tiles), g.count(tiles[:1]), g.count(tiles[1:])
    width, count = math.prod(sides), down * (down + 1) // 2 if triangular else down * across
    lanes = machine.lanes(a.layout.buffer_bytes) if is_quick and not problem.is_local else 1
    prefetch, band_bytes = is_quick and not problem.is_local, min(room // 2, _BAND_BYTES)
    if isinstance(b, Layout):
        row_bytes = packed_bytes(width, item)
        pieces = _panels(problem, b, room // (width * item + row_bytes), _PANEL_BYTES // (width * item))
        depth = max(g.largest((pieces,)))
        holding = depth * width * item + b.reading_bytes(depth * width, lanes)
        # What the kernel copies of the side that is not the band's.
        holding += height * (row_bytes + width * item) if problem.sums_bands else depth * row_bytes
    else:
        row_bytes, pieces = 0, _pieces(problem, b, band_bytes if problem.sums_bands else room)
        holding = (1 + prefetch) * b.band_bytes(pieces, lanes) + 32 * problem.depth * (not problem.sums_bands)
    band = max(band_bytes, a.bytes_of(problem.longest_row, 1) + row_bytes)
    band = min(band, a.bytes_of(int(a.offsets[-1]), a.shape[0]) + row_bytes * a.shape[0])
    streaming = (1 + prefetch) * band + a.reading_bytes(band, lanes) + min(WORKSPACE, band)
    tile = height * width * item
    memory = holding + streaming + target.tile_copies * tile + target.buffer_bytes
    memory += height * width * problem.summed_in.itemsize * (problem.summed_in != problem.dtype)

    a_passes = count if problem.sums_bands else across * (len(pieces) - 1) / (1 + triangular)
    once = a.cost(range(a.shape[0]))
    work = seconds(machine, flops=2 * problem.terms * (1 + (problem.symmetric and not triangular)))
    work += a_passes * seconds(machine, stored=once.bytes_read, sent=once.bytes_received)
    spare = machine.memory - memory - tile
    segments, chains, held = _segments(problem, tiles, triangular, count, work, spare, machine)
    tasks = (len(segments) - 1) * (count if problem.sums_bands else count / down)
    is_joined = tasks > count
    memory = max(
        memory + held + tile * (problem.sums_bands and len(segments) - 1 > chains), 3 * tile * is_joined
    )
    if problem.addend is not None:
        layout = problem.addend
        memory += tile + layout.reading_bytes(height * width, 1) + layout.held_bytes(tiles)

    if not problem.sums_bands:
        b_passes = (tasks if isinstance(b, SparseForm) and b.transposed else len(segments) - 1) / (
            1 + triangular
        )
    else:
        b_passes = down if isinstance(b, Layout) else count - down * triangular
    layout = b if isinstance(b, Layout) else b.layout
    b_once = layout.cost(g.outline(g.whole(layout.shape)) if layout is not b else (*tiles[1:], pieces))
    work += b_passes * seconds(machine, stored=b_once.bytes_read, sent=b_once.bytes_received)
    work += seconds(machine, tasks=tasks, sent=tasks * tile * (is_joined and problem.sums_bands))
    side_by_side = count * chains if problem.sums_bands else tasks
    elapsed = work / side_by_side * math.ceil(side_by_side / machine.slots)
    elapsed += seconds(machine, sent=tile * (1 + is_joined))  # the last tile, which nothing overlaps
    reading = band_bytes, row_bytes, lanes, prefetch
    return SparsePlan(
        tiles,
        triangular,
        segments,
        chains,
        pieces,
        *reading,
        math.ceil(memory),
        (a_passes, b_passes),
        elapsed,
    )


def _panels(problem: SparseProblem, b: Layout, most: int, enough: int) -> g.Edges:
    """Whole chunks of a dense `b` along k, if `most` rows allow. Unless bands lie along k, each is a pass."""
    edges = tuple(dict.fromkeys(b.grids[0][-1]))
    longest = max(g.largest((edges,)))
    most = max(1, min(most, max(enough, longest)) if problem.sums_bands else most)
    return g.coarsen(edges, most // longest) if most >= longest else g.refine((edges,), most)[0]


def _pieces(problem: SparseProblem, b: SparseForm, nbytes: int) -> g.Edges:
    rows = range(b.shape[0])
    if not problem.sums_bands:
        return b.cut(rows, nbytes)
    both = b.bytes_before(rows) + problem.a.bytes_before(rows) * (not problem.symmetric)
    return cut_by(both, 0, nbytes)


def _segments(
    problem: SparseProblem,
    tiles: g.Grid,
    triangular: bool,
    count: int,
    work: float,
    spare: float,
    machine: Machine,
) -> tuple[g.Edges, int, int]:
    """Enough to keep all slots busy with short tasks, and for Dask's blocks to fit in `spare` bytes.

    Also gives the number of chains, and the bytes of those blocks for a task.
    """
    a, b, rows = problem.a, problem.b, range(problem.a.shape[0])
    # For each tile if the rows lie along k, and otherwise for each column of tiles.
    sharing = count if problem.sums_bands else g.count(tiles[1:])
    useful = max(1, int(work / sharing / (_SHORTEST_TASK * machine.task_seconds)))
    chains = min(
        useful, g.ceil_div(machine.slots, sharing) * (1 + 2 * (triangular and not problem.sums_bands))
    )
    wanted = max(chains, math.ceil(work / sharing / LONGEST_TASK_SECONDS))
    while True:
        if problem.sums_bands:
            edges = a.split(rows, wanted)
        else:
            shares = np.diff(a.offsets[list(tiles[0])]) / max(1, a.offsets[-1]) * wanted
            spans = zip(g.spans(tiles[0]), np.ceil(shares - 0.2).astype(int).tolist(), strict=True)
            edges = tuple(sorted({*tiles[0], *(x for span, n in spans if n > 1 for x in a.split(span, n))}))
        along = edges if problem.sums_bands else (0, problem.depth)
        held = a.held_bytes(edges)
        if isinstance(b, Layout):
            held += math.ceil(b.held_bytes((*tiles[1:], along)))
        elif not (problem.symmetric and problem.sums_bands):
            held += b.held_bytes(along if b.transposed else tiles[1])
        if held <= spare or spare < 0 or not held or wanted >= min(len(rows), 2 * _blocks(problem)):
            return edges, min(chains, len(edges) - 1), held
        wanted *= 2


def _blocks(problem: SparseProblem) -> int:
    """The most that Dask's blocks cut the stored rows of `a` into."""
    b = problem.b if isinstance(problem.b, Layout) else problem.b.layout
    return max(len(x.bounds) for f in (*problem.a.layout.footprints, *b.footprints) for x in f.axes)

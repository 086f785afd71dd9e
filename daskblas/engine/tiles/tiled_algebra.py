"""Operations on `Tiled` matrices: each adds its steps to a `Work`, and names what they make after `label`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from daskblas.core import grid as g
from daskblas.core.meter import holding
from daskblas.engine.tiles.given import Given
from daskblas.engine.tiles.tiled import SCALE, ZERO, Bench, Place, Tiled
from daskblas.engine.tiles.tiled_work import Work
from daskblas.errors import LinAlgError
from daskblas.kernels import triangles
from daskblas.kernels.finishes import joined_peaks, peaks
from daskblas.kernels.householder import Matrix, phases
from daskblas.kernels.reflectors import add_product
from daskblas.kernels.rotations import double


def load(work: Work, *inputs: Given) -> list[Tiled]:
    """The inputs as tiles. This comes first."""
    loaded = []
    for number, (x, counts) in enumerate(zip(inputs, work.plan.loads, strict=True)):
        loaded.append(out := Tiled.named(f"input {number}", tuple(map(work.plan.edges, x.operand.shape))))
        for rows, cols in g.boxes(g.regular_grid((len(out.rows), len(out.cols)), counts)):
            cuts = tuple(e[s.start : s.stop + 1] for e, s in zip(out.grid, (rows, cols), strict=True))
            places = [out[index] for index in itertools.product(rows, cols)]
            reads = x.reads(tuple(range(edges[0], edges[-1]) for edges in cuts))
            kind = f"norms {number}"
            work.add("load", _load, x, cuts, places, kind, writes=places, notes=[kind], given=reads)
    kinds = [f"norms {number}" for number in range(len(inputs))]
    work.root = [work.add("scale", _scale, needs=kinds, notes=[SCALE])]
    return loaded


def _load(bench: Bench, x: Given, cuts: g.Grid, places: list[Place], kind: str) -> None:
    box = tuple(range(edges[0], edges[-1]) for edges in cuts)
    values = np.empty(g.shape_of(box), bench.dtype)
    with holding(values.nbytes):
        x.fill(bench)(box, values)
        bench.note((kind, box[0].start, box[1].start), triangles.frobenius(values))
        for place, part in zip(places, g.boxes(cuts), strict=True):
            bench.put(place.name, values[g.within(part, box)])


def _scale(bench: Bench) -> None:
    norm, limits = math.hypot(*bench.noted("norms 0")), np.finfo(bench.dtype)
    exponent = math.frexp(min(norm, float(limits.max)))[1]
    bench.note((SCALE, 0), 2.0 ** -min(max(exponent, 2 - limits.maxexp), limits.maxexp - 2))


def _bands(work: Work, matrix: Tiled) -> list[range]:
    """Rows of tiles, in runs that make a task."""
    return g.spans(g.coarsen(tuple(range(len(matrix.rows) + 1)), work.plan.leaf))


def _part(bench: Bench, kind: str, span: range) -> Matrix:
    """Of a vector; a number stands for all entries."""
    fact = bench.noted(kind)
    return fact if len(fact) == 1 else fact[span.start : span.stop]


def rescaled(
    work: Work,
    label: str,
    a: Tiled,
    left: str | None = None,
    right: str | None = None,
    order: str | None = None,
    width: int | None = None,
) -> Tiled:
    """diag(left)·a[:, order]·diag(right), for facts of these kinds. `width` is the length of `order`."""
    out = Tiled.named(label, (a.grid[0], a.grid[1] if width is None else work.plan.edges(width)))
    if order is None:
        out = replace(out, names={index: name for index, name in out.names.items() if index in a.names})
    needs, down, across = [x for x in (left, right, order) if x], g.spans(out.grid[0]), g.spans(out.grid[1])
    for rows, j in itertools.product(_bands(work, a), out.cols):
        jobs = [(out[i, j], down[i], a.row(i) if order else [a[i, j]]) for i in rows if (i, j) in out.names]
        if jobs:
            reads, writes = [x for job in jobs for x in job[2]], [job[0] for job in jobs]
            args = jobs, across[j], a.grid[1], left, right, order
            work.add(label, _rescale, *args, reads=reads, writes=writes, needs=needs)
    return out


def _rescale(
    bench: Bench,
    jobs: list[tuple[Place, range, list[Place]]],
    cols: range,
    edges: g.Edges,
    left: str | None,
    right: str | None,
    order: str | None,
) -> None:
    for out, rows, sources in jobs:
        if order is None:
            tile = bench.read(sources[0])
        else:
            tile, wanted = np.empty(out.shape, bench.dtype), bench.noted(order)[cols.start : cols.stop]
            for source, span in zip(sources, g.spans(edges), strict=True):
                if (here := (wanted >= span.start) & (wanted < span.stop)).any():
                    tile[:, here] = bench.read(source)[:, wanted[here] - span.start]
        if left:
            tile *= _part(bench, left, rows)[:, None]
        if right:
            tile *= _part(bench, right, cols)
        bench.put(out.name, tile)


def product(work: Work, label: str, a: Tiled, b: Tiled, start: Tiled | None = None, alpha: int = 1) -> Tiled:
    """start + alpha · a·b."""
    out = Tiled.named(label, (a.grid[0], b.grid[1]))
    start = start or Tiled(out.grid, {})
    for rows, j in itertools.product(_bands(work, a), out.cols):
        jobs = [(out[i, j], start[i, j], _pairs(a.row(i), b.column(j))) for i in rows]
        reads = [x for _, first, pairs in jobs for x in (first, *itertools.chain(*pairs))]
        terms = sum(x.size * y.shape[1] for _, _, pairs in jobs for x, y in pairs)
        work.add(label, _multiply, jobs, alpha, reads=reads, writes=out.column(j, rows), terms=terms)
    return out


Pairs = Sequence[tuple[Place, Place]]


def _pairs(left: Sequence[Place], right: Sequence[Place]) -> Pairs:
    return [(x, y) for x, y in zip(left, right, strict=True) if ZERO not in (x.name, y.name)]


def _summed(bench: Bench, start: Place, pairs: Pairs, alpha: int) -> Matrix:
    total = np.ascontiguousarray(bench.read(start))
    for x, y in pairs:
        with holding((start.size + x.size + y.size) * bench.dtype.itemsize):
            add_product(total, bench.read(x), bench.read(y), alpha)
    return total


def _multiply(bench: Bench, jobs: list[tuple[Place, Place, Pairs]], alpha: int) -> None:
    for out, start, pairs in jobs:
        bench.put(out.name, _summed(bench, start, pairs, alpha))


def divided(work: Work, label: str, t: Tiled, b: Tiled) -> Tiled:
    """t⁻¹·b for an upper triangle, or for the adjoint of one. A zero on the diagonal is taken for 1."""
    out = Tiled.named(label, b.grid)
    for j in b.cols:
        jobs = []
        for i in b.rows[:: 1 if t.transposed else -1]:
            met = b.rows[:i] if t.transposed else b.rows[i + 1 :]
            jobs.append((out[i, j], b[i, j], t[i, i], [(t[i, k], out[k, j]) for k in met]))
        reads = [x for _, first, diagonal, pairs in jobs for x in (first, diagonal, *(x for x, _ in pairs))]
        cost = work.moved(y.size for *_, pairs in jobs for _, y in pairs)
        terms = t.grid[0][-1] ** 2 * b[0, j].shape[1] / 2
        work.add(label, _divide, jobs, reads=reads, writes=out.column(j), terms=terms, cost=cost)
    return out


def _divide(bench: Bench, jobs: list[tuple[Place, Place, Place, Pairs]]) -> None:
    for out, start, diagonal, pairs in jobs:
        tile, block = _summed(bench, start, pairs, -1), bench.read(diagonal)
        np.fill_diagonal(block, np.where(block.diagonal() == 0, 1, block.diagonal()))
        triangles.trsm(tile, block, left=True, lower=diagonal.transposed)
        if math.isnan(triangles.frobenius(tile)):
            raise LinAlgError("the solution overflows: scale a up, or give a larger cut-off")
        bench.put(out.name, tile)


def either(work: Work, label: str, kind: str, if_true: Tiled, if_false: Tiled) -> Tiled:
    """One of two matrices whose tiles are all stored, by a fact. The other need not have been made."""
    out = Tiled.named(label, if_true.grid)
    names = [(name, if_true.names[index], if_false.names[index]) for index, name in out.names.items()]
    after = work.makers(x[index] for x in (if_true, if_false) for index in out.names)
    work.made(out.names.values(), work.add(label, _choose, kind, names, needs=[kind], after=after))
    return out


def _choose(bench: Bench, kind: str, names: list[tuple[tuple[object, ...], ...]]) -> None:
    for new, if_true, if_false in names:
        bench.pass_on(if_true if bench.number(kind) else if_false, new)


def column_lengths(work: Work, kind: str, a: Tiled, weights: str | None = None, first_row: int = 0) -> str:
    """Note the lengths of the columns of diag(weights)·a, from `first_row` down."""
    rows = [(i, span) for i, span in enumerate(g.spans(a.grid[0])) if span.stop > first_row]
    for j in a.cols:
        parts = [(a[i, j], span) for i, span in rows if (i, j) in a.names]
        args = (kind, j), a[0, j].shape[1], parts, weights, first_row
        needs = [weights] if weights else []
        work.add(kind, _measure, *args, reads=[x for x, _ in parts], needs=needs, notes=[kind])
    return kind


def _measure(
    bench: Bench,
    name: tuple[str, int],
    width: int,
    parts: list[tuple[Place, range]],
    weights: str | None,
    first_row: int,
) -> None:
    lengths = np.zeros(width)
    for place, span in parts:
        sizes = double(np.abs(bench.read(place)))
        if weights:
            sizes *= _part(bench, weights, span)[:, None]
        sizes = sizes[max(0, first_row - span.start) :]
        largest = sizes.max(0)
        sizes /= np.where(largest, largest, 1)
        lengths = np.hypot(lengths, largest * np.linalg.norm(sizes, axis=0))
    bench.note(name, lengths)


def column_turns(work: Work, kind: str, a: Tiled, singular_values: str | None) -> str:
    """Note the factors that make each column's first largest entry positive.

    With `singular_values` it is the sum that becomes positive, unless that is lost in rounding.
    """
    for j, span in enumerate(g.spans(a.grid[1])):
        needs = [singular_values] if singular_values else []
        args = (kind, j), a.column(j), span, singular_values
        work.add(kind, _find_turns, *args, reads=a.column(j), needs=needs, notes=[kind])
    return kind


def _find_turns(
    bench: Bench, name: tuple[str, int], places: list[Place], span: range, singular_values: str | None
) -> None:
    sums, found, eps = 0, [], float(np.finfo(bench.dtype).eps)
    for tile in map(bench.read, places):
        sums = sums + double(tile).sum(0)
        found.append(peaks(tile, bench.dtype))
    deciding = joined_peaks(found, bench.dtype)[1]
    if singular_values:
        s, length = bench.noted(singular_values), sum(x.shape[0] for x in places)
        own = s[span.start : span.stop]
        lost = np.abs(sums) * own <= np.maximum(eps**0.5 * own, 8 * eps * length**0.5 * s[0])
        deciding = np.where(lost, deciding, sums)
    bench.note(name, phases(deciding).conj().astype(bench.dtype))

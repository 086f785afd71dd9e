"""Stage one: panels of reflections take a Hermitian matrix to a band, or any other to an upper band.

The tiles are dealt out in a symmetric block-cyclic way. A task has those whose row and column lie in the same
two classes, so it needs only two pieces of each panel, and its share stays even as the matrix shrinks.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from functools import partial
from typing import Any

from daskblas.algorithms.spectral import band_tasks as tasks
from daskblas.algorithms.spectral.band_layout import BandJob, Input, Share
from daskblas.algorithms.spectral.vectors import Factor
from daskblas.engine.tiles.dag import Read, TileDag
from daskblas.engine.tiles.matrix import TileGroup
from daskblas.kernels import two_stage
from daskblas.storage.journal import Name


def shares_of(classes: int) -> list[Share]:
    """Equal shares, for one class or an even number.

    >>> shares_of(2)
    [((0, 0), (1, 1)), ((0, 1), (1, 0))]
    """
    own = [tuple((i, i) for i in range(first, min(first + 2, classes))) for first in range(0, classes, 2)]
    return [*own, *(((i, j), (j, i)) for i, j in itertools.combinations(range(classes), 2))]


def add_reduction(dag: TileDag, job: BandJob, a: Input) -> list[TileGroup]:
    """Returns each panel's part of the band."""
    shares, band = shares_of(job.classes), []
    reads: list[Read] = [*a.tiles.column(0)]
    step: tuple[Any, ...] = tasks.first_panel, job, a
    for h in range(job.panels):
        rows, width, below = panel = job.panel(h)
        # The strip, once it is up to date, is H·[R; 0].
        band.append(TileGroup(job.name("band", h), (len(rows) - len(below) + panel.reflectors) * width))
        pieces = len(job.kinds(below))
        writes = [band[-1], _reflectors(job, h)] + [
            TileGroup(job.name("x", h), len(below) * width, pieces)
        ] * (0 < h < job.panels - 1)
        terms = (
            two_stage.panel_terms(len(below), width)
            + bool(h) * (5 if job.hermitian else 2) * len(rows) * width**2
        )
        dag.add(f"{job.label}-panel", *step, reads=reads, writes=writes, terms=terms, reuses=h > 2)
        if h + 1 < job.panels and not dag.is_sketch:
            # A ← A less the last update; Y = A·V
            reads, parts = _add_pass(dag, job, h, shares, a)
            v = _reflectors(job, h) if job.hermitian else TileGroup(job.name("v", h), _size(job, h), 2)
            reads, step = [*reads, v], (tasks.panel, job, h + 1, parts)
    return band


def _size(job: BandJob, h: int) -> int:
    """Of T, and of the first piece of V."""
    below, count = job.panel(h).below, job.panel(h).reflectors
    return (count + sum(map(len, job.spans(below, job.kind_of(below.start)).values()))) * count


def _reflectors(job: BandJob, h: int) -> TileGroup:
    below, count = job.panel(h).below, job.panel(h).reflectors
    return TileGroup(job.name("v", h), (len(below) + count) * count, len(job.kinds(below)) + 1)


def _add_pass(
    dag: TileDag, job: BandJob, h: int, shares: list[Share], a: Input
) -> tuple[list[Read], dict[int, list[Name]]]:
    """Returns what the next panel reads of it, and by class the terms of Y."""
    (rows, width, below), cols = job.panel(h + 1), job.panel(h).below
    kept = below if job.hermitian else rows, cols[width:]
    now, then = _Region(job, rows, cols), _Region(job, *kept)
    parts, of_parts = defaultdict(list), defaultdict(list)
    first = job.kind_of(cols.start)
    for number, share in enumerate(shares):
        if not (pairs := [pair for pair in share if now.tiles(*pair)]):
            continue
        entries, count = (sum(f(*pair) for pair in pairs) for f in (now.entries, now.tiles))
        diagonal = sum(now.squares[p] for p, q in pairs if p == q) * job.hermitian
        across = {q for _, q in pairs} | ({p for p, _ in pairs} if job.hermitian else set())
        down = across if job.hermitian else {p for p, _ in pairs}
        pieces = [now.widths[q] * width for q in across]
        pieces += [*(now.widths[q] * job.b for q in across), *(now.heights[p] * job.b for p in down)] * bool(
            h
        )
        reads: list[Read] = [TileGroup(job.name("v", h), sum(pieces), len(pieces))]
        if h:
            reads += [
                job.name("v", h - 1),
                TileGroup(job.name("tiles", h - 1, number), entries, round(count)),
            ]
        else:
            reads += [a.tiles[i, j] for i, j in _indices(job, rows, cols, share)]
        rest, files = (sum(f(*pair) for pair in pairs) for f in (then.entries, then.tiles))
        writes = [TileGroup(job.name("tiles", h, number), rest, round(files))]
        for p in sorted(down):
            copies = 1 + ((p, first) in pairs)  # the strip
            writes.append(
                part := TileGroup(job.name("part", h, number, p), copies * now.heights[p] * width, copies)
            )
            parts[p].append(part.name)
            of_parts[p].append(part)
        terms = (1 + job.hermitian) * entries * (width + job.b * bool(h)) - diagonal * width
        dag.add(
            f"{job.label}-update",
            *(tasks.multiply, job, h, number, share, None if h else a),
            reads=reads,
            writes=writes,
            terms=terms,
            index=(h, number),
            affinity=(number % (slots := dag.graph.machine.slots) + 0.5) / slots,
            reuses=h > (not a.is_used_up),
        )
    if job.classes <= 2:
        return [x for own in of_parts.values() for x in own], dict(parts)
    sums: list[Read] = []
    for p, names in parts.items():
        size = now.heights[p] * width
        reads = [x._replace(size=size, tiles=1) for x in of_parts[p]]
        step = tasks.add_parts, job, h, p, names
        dag.add(
            f"{job.label}-sum",
            *step,
            reads=reads,
            writes=[TileGroup(job.name("y", h, p), size)],
            index=(h, p),
            reuses=h > 0,
        )
        sums.append(TileGroup(job.name("y", h, p), 2 * size, 2))
    return sums, {p: [job.name("y", h, p)] for p in parts}


def _indices(job: BandJob, rows: range, cols: range, share: Share) -> list[tuple[int, int]]:
    """Of the input's tiles in a share."""
    rows, cols = (cols, rows) if job.is_flipped(0) else (rows, cols)
    found = (ij for p, q in share for ij in itertools.product(job.spans(rows, p), job.spans(cols, q)))
    return [(i, j) for i, j in found if i >= j or not job.hermitian]


class _Region:
    """How much of some rows and columns lies in each pair of classes; if Hermitian, in the lower tiles."""

    def __init__(self, job: BandJob, rows: range, cols: range) -> None:
        self._hermitian = job.hermitian
        self._down, self._across = ([job.spans(x, kind) for kind in range(job.classes)] for x in (rows, cols))
        self.heights, self.widths = (
            [sum(map(len, x.values())) for x in axis] for axis in (self._down, self._across)
        )
        self.squares = [sum(len(span) ** 2 for span in x.values()) for x in self._down]

    def tiles(self, p: int, q: int) -> float:
        """If Hermitian, (p, q) and (q, p) each count half of what they have together. So in `entries`."""
        count = len(self._down[p]) * len(self._across[q])
        return (count + (p == q) * len(self._down[p])) / 2 if self._hermitian else count

    def entries(self, p: int, q: int) -> float:
        count = self.heights[p] * self.widths[q]
        return (count + (p == q) * self.squares[p]) / 2 if self._hermitian else count


def band_factors(job: BandJob, right: bool = False) -> list[Factor]:
    """The panels' H in the order in which they act on vectors: the left ones, or the `right`."""
    factors = []
    for h in reversed(range(right, job.panels, 2 - job.hermitian)):
        if below := job.panel(h).below:
            names = [job.name("t", h), *(job.name("v", h, kind) for kind in job.kinds(below))]
            terms = (2 * len(below) + job.panel(h).reflectors) * job.panel(h).reflectors
            factors.append(Factor(partial(tasks.reflect, job, h), _reflectors(job, h), names, terms))
    return factors

"""The steps of the reduction to a band: a panel's QR, and the pass that multiplies the rest by its V.

Panel h finds H = I − V·T·Vᴴ. Pass h then has a matrix M with as many columns as V has rows: the trailing part
of A or, after a panel of columns of a general A, its adjoint. It gives Y = M·V and M's first columns, the
*strip*. From those, panel h + 1 gets the update M·H = M − X·Vᴴ. It applies that to the strip, which it then
factors. The tiles get the update in pass h + 1, so that each pass reads and writes them once.
"""

from __future__ import annotations

import itertools
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np

from daskblas.algorithms.spectral.band_layout import BandJob, Input, Share, joined, rows_of, write_pieces
from daskblas.core import grid as g
from daskblas.core.meter import holding
from daskblas.engine.tiles.store import StepContext
from daskblas.kernels import two_stage
from daskblas.kernels.backend import Array
from daskblas.kernels.dispatch import current_backend
from daskblas.kernels.gemm import mirror_lower
from daskblas.kernels.householder import Matrix
from daskblas.kernels.reflectors import add_product
from daskblas.kernels.triangles import flops
from daskblas.storage.journal import Name


def _sum(ctx: StepContext, parts: list[Name]) -> Matrix:
    total = ctx.read(parts[0], last=True)
    for name in parts[1:]:
        total += ctx.lend(name, last=True)
    return total


def add_parts(ctx: StepContext, job: BandJob, h: int, kind: int, parts: list[Name]) -> None:
    """Add up one piece of Y, so that the panel need not."""
    ctx.write(job.name("y", h, kind), _sum(ctx, parts))
    ctx.hand_on(job.name("strip", h, kind), job.name("strip", h, kind))


def first_panel(ctx: StepContext, job: BandJob, a: Input) -> None:
    width = job.panel(0).width
    _factor(ctx, job, 0, np.concatenate([a.read(ctx, i, 0, False)[:, :width].copy() for i in a.tiles.rows]))


def panel(ctx: StepContext, job: BandJob, h: int, parts: dict[int, list[Name]]) -> None:
    """`parts` has, by class, the terms of the last pass's Y."""
    before, (rows, width, below) = job.panel(h - 1), job.panel(h)
    with holding(4 * len(rows) * width * ctx.dtype.itemsize):
        y, x = np.empty((len(rows), width), ctx.dtype), np.zeros((len(rows), width), ctx.dtype)
        for kind, names in parts.items():
            piece = _sum(ctx, names)
            for own, place in rows_of(job, rows, kind):
                y[own] = piece[place]
        add_product(x, y, t := ctx.lend(job.name("t", h - 1)))
        del y, piece
        strip = joined(ctx, job, "strip", h - 1, rows, last=True)
        if not job.hermitian:
            v = ctx.lend(job.name("v", h - 1, job.kind_of(before.below.start)))
        else:
            v = joined(ctx, job, "v", h - 1, rows)
            # Hᴴ·A·H = A − X·Vᴴ − V·Xᴴ, for X = Y·T − V·Tᴴ·Vᴴ·Y·T / 2
            add_product(overlap := np.zeros((width, width), ctx.dtype), v.conj().T, x)
            add_product(x, v, t.conj().T @ overlap, -0.5)
            add_product(strip, v, x[:width].conj().T, -1)
        add_product(strip, x, v[:width].conj().T, -1)
        for kind in job.kinds(before.below) if h > 1 else ():
            ctx.discard(job.name("x", h - 1, kind))
        if h + 1 < job.panels:
            write_pieces(ctx, job, "x", h, below, x[len(rows) - len(below) :])
        del v, x
        _factor(ctx, job, h, strip)


def _factor(ctx: StepContext, job: BandJob, h: int, strip: Matrix) -> None:
    """Leave the reflectors, and the strip's part of the band: R, below any block on the diagonal."""
    rows, _, below = job.panel(h)
    top = strip[: len(rows) - len(below)]
    if below:
        with holding(2 * strip.nbytes):
            r, v, t = two_stage.factor_panel(strip[len(top) :])
            write_pieces(ctx, job, "v", h, below, v)
        ctx.write(job.name("t", h), t)
        top = np.vstack([top, r])
    ctx.write(job.name("band", h), top)


def multiply(ctx: StepContext, job: BandJob, h: int, number: int, share: Share, a: Input | None) -> None:
    """Pass h over one share of the tiles. The first takes them from `a`."""
    with ExitStack() as stack:
        work = _Pass(ctx, job, h, a, stack)
        for p, q in share:
            for i, j in itertools.product(job.spans(work.rows, p), job.spans(work.cols, q)):
                if i >= j or not job.hermitian:
                    work.take(i, j)
    for kind in {i % job.classes for i in work.sums}:
        tiles = job.spans(work.rows, kind)
        ctx.write(job.name("part", h, number, kind), np.vstack([work.sum_of(i) for i in tiles]))
        if all(i in work.strips for i in tiles):
            ctx.write(job.name("strip", h, kind), np.vstack([work.strips.pop(i) for i in tiles]))


class _Pass:
    """Indices are those of M's tiles. What it has on the back end stays there until `stack` is left."""

    def __init__(self, ctx: StepContext, job: BandJob, h: int, a: Input | None, stack: ExitStack) -> None:
        self._ctx, self._job, self._h, self._a, self._stack = ctx, job, h, a, stack
        (self.rows, self._width, _), self.cols = job.panel(h + 1), job.panel(h).below
        self._backend, self._space = current_backend(), np.empty(job.side**2, ctx.dtype)
        stack.enter_context(holding(2 * self._space.nbytes))
        self._there: dict[Any, Array] = {}
        self._places = cache(job.places)
        self.sums: dict[int, Matrix] = {}
        """By tile, the transpose of Y. BLAS is quicker with a result that is wide."""
        self.strips: dict[int, Matrix] = {}

    def sum_of(self, i: int) -> Matrix:
        if i in self.sums:
            return self.sums[i].T
        return np.zeros((len(self._job.span(self.rows, i)), self._width), self._ctx.dtype)

    def take(self, i: int, j: int) -> None:
        """Update a tile, add its terms to Y, and store it less its part of the strip."""
        job, h, flipped = self._job, self._h, self._job.is_flipped(self._h)
        down, across = job.span(self.rows, i), job.span(self.cols, j)
        index, shape = (i, j)[:: -1 if flipped else 1], (len(down), len(across))[:: -1 if flipped else 1]
        tile = self._read(index, shape)
        # M −= V·Xᴴ, with the V before; Y[i] += M[i, j]·V[j]
        updates = [(self._of("v", h - 1, self.rows, i), self._of("x", h, self.cols, j))] if h else []
        products = [(self._sum(i), flipped, self._of("v", h, self.cols, j))]
        if job.hermitian:
            updates += [(self._of("x", h, self.rows, i), self._of("v", h - 1, self.cols, j))] if h else []
            products += [(self._sum(j), True, self._of("v", h, self.rows, i))] if i != j else []
        depth, backend = job.b * len(updates) + self._width * len(products), self._backend
        with backend.resident(tile) as there, backend.working(flops(tile.dtype, tile.size * depth)):
            for left, right in (x[::-1] if flipped else x for x in updates):
                backend.gemm(there, left, right.conj(), -1)
            for y, adjoint, v in products:
                backend.gemm(y, v.T, there.conj().T if adjoint else there)
        cut = max(0, self.cols.start + self._width - across.start)
        if is_diagonal := job.hermitian and i == j:
            mirror_lower(tile, True)  # or the rounding of the two halves would drift apart
        if cut:
            self.strips[i] = np.array(tile[:cut].conj().T if flipped else tile[:, :cut])
            self._stack.enter_context(holding(self.strips[i].nbytes))
        if (rest := tile[cut:] if flipped else tile[cut * is_diagonal :, cut:]).size:
            self._ctx.write(job.name("tile", h, *index), rest)

    def _read(self, index: g.Shape, shape: g.Shape) -> Matrix:
        if self._a is not None:
            return self._a.read(self._ctx, index[0], index[1], last=True)[-shape[0] :, -shape[1] :]
        tile = self._space[: shape[0] * shape[1]].reshape(shape)
        self._ctx.read_into(self._job.name("tile", self._h - 1, *index), tile, last=True)
        return tile

    def _of(self, word: str, h: int, rows: range, i: int) -> Array:
        """The rows of a piece that lie in tile i."""
        if (name := self._job.name(word, h, i % self._job.classes)) not in self._there:
            self._there[name] = self._backend.put(piece := self._ctx.lend(name))
            self._stack.enter_context(holding(piece.nbytes))
        return self._there[name][self._places(rows, i % self._job.classes)[i]]

    def _sum(self, i: int) -> Array:
        if i not in self.sums:
            self.sums[i] = np.zeros(self.sum_of(i).shape[::-1], self._ctx.dtype)
            self._there[i] = self._stack.enter_context(self._backend.resident(self.sums[i], is_zero=True))
            self._stack.enter_context(holding(self.sums[i].nbytes))
        return self._there[i]


def reflect(job: BandJob, h: int, ctx: StepContext, x: Array, _: range) -> None:
    """x ← H·x."""
    below = job.panel(h).below
    v = joined(ctx, job, "v", h, below)
    with holding(2 * v.nbytes):
        two_stage.reflect(current_backend(), x[below.start : below.stop], v, ctx.lend(job.name("t", h)))

"""Divide and conquer on the tridiagonal or bidiagonal matrix. Its vectors are never formed as a whole.

A merge needs only the first and last rows of its halves' vectors, and leaves a formula of a few vectors.
So the tree takes about n² operations, and any block of columns follows by multiplying down from its top.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from daskblas.algorithms.spectral.chase import doubles
from daskblas.algorithms.spectral.vectors import Factor
from daskblas.core.meter import holding
from daskblas.engine.tiles.dag import TileDag
from daskblas.engine.tiles.matrix import TileGroup
from daskblas.engine.tiles.store import StepContext
from daskblas.kernels import two_stage
from daskblas.kernels.backend import HOST
from daskblas.kernels.cpu.secular import PACKED_ROWS, Merge, Solved
from daskblas.kernels.dispatch import current_backend
from daskblas.kernels.householder import Matrix
from daskblas.storage.journal import Name


@dataclass(frozen=True, repr=False)
class Tree:
    """A node is a range of rows. A bidiagonal one is halved around its middle row, which is in no half."""

    label: str
    n: int
    hermitian: bool
    diagonals: TileGroup
    lapack_size: int
    height: int

    def halves(self, node: range) -> tuple[range, ...]:
        middle = len(node) // 2
        return (node[:middle], node[middle + (not self.hermitian) :]) if len(node) > self.lapack_size else ()

    def nodes(self, node: range) -> list[range]:
        """Each before its halves."""
        return [node, *(x for half in self.halves(node) for x in self.nodes(half))]

    def size(self, node: range, left: bool = False) -> int:
        """The order of its vectors."""
        return len(node) + (not (self.hermitian or left) and node.stop < self.n)

    def name(self, word: str, node: range) -> Name:
        return f"{self.label} {word}", node.start, node.stop

    def vectors(self, node: range, left: bool) -> Name:
        return self.name("merge" if self.halves(node) else "left" if left else "right", node)


def add_tree(dag: TileDag, tree: Tree) -> None:
    def summary(node: range) -> TileGroup:
        return TileGroup(tree.name("solved", node), doubles(dag, 3 * tree.size(node)))

    for node in reversed(tree.nodes(range(tree.n))):
        halves = tree.halves(node)
        stored = dict.fromkeys(_stored(dag, tree, node, left) for left in {False, not tree.hermitian})
        reads, writes = [tree.diagonals, *map(summary, halves)], [summary(node), *stored]
        label, function = ("merge", _merge) if halves else ("leaf", _solve)
        dag.add(f"{tree.label}-{label}", function, tree, node, reads=reads, writes=writes)


def _stored(dag: TileDag, tree: Tree, node: range, left: bool) -> TileGroup:
    if tree.halves(node):
        return TileGroup(tree.vectors(node, left), doubles(dag, PACKED_ROWS * tree.size(node)))
    return TileGroup(tree.vectors(node, left), tree.size(node, left) ** 2 / (1 + (dag.dtype.kind == "c")))


def tree_factors(dag: TileDag, tree: Tree, first: int, left: bool = False) -> list[Factor]:
    """They make the vectors from number `first` on, in the order of `Reduction`'s values."""
    top = range(tree.n)
    order = TileGroup(tree.name("solved", top), doubles(dag, 3 * tree.n))
    factors = [Factor(partial(_select, tree, first, left), order, (), 0, on_host=True)]
    for node in tree.nodes(top):
        # Deflation can only make this less. Complex vectors are multiplied as pairs of real ones.
        terms = tree.size(node, left) ** 2 / (1 + (dag.dtype.kind == "c"))
        own = () if tree.halves(node) else [tree.vectors(node, left)]
        apply, stored = partial(_apply, tree, node, left), _stored(dag, tree, node, left)
        if node == top and tree.halves(top):
            factors[0] = factors[0]._replace(reads=order._replace(size=order.size + stored.size, tiles=2))
        else:
            factors.append(Factor(apply, stored, own, terms, on_host=True))
    return factors


def _solve(ctx: StepContext, tree: Tree, node: range) -> None:
    (d, e), backend, real = ctx.lend(tree.diagonals.name), current_backend(), np.finfo(ctx.dtype).dtype
    d, beside = d[node.start : node.stop].copy(), e[node.start : node.start + tree.size(node) - 1]
    with holding(6 * len(node) ** 2 * 8):
        with HOST.working(0):
            if tree.hermitian:
                d[0] -= abs(e[node.start - 1])  # the last entry of e is 0
                d[-1] -= abs(e[node.stop - 1])
                values, v = backend.stedc(d, beside)
            else:
                values, u, v = backend.bdsdc(d, beside)
        if not tree.hermitian:
            ctx.write(tree.vectors(node, left=True), u.astype(real, order="C"))
        ctx.write(tree.vectors(node, left=False), v.astype(real, order="C"))
        ctx.write(
            tree.name("solved", node), np.array([np.pad(values, (0, len(v) - len(values))), v[0], v[-1]])
        )


def _merge(ctx: StepContext, tree: Tree, node: range) -> None:
    (d, e), backend, cut = ctx.lend(tree.diagonals.name), current_backend(), tree.halves(node)[0].stop
    top, bottom = (Solved(*ctx.lend(tree.name("solved", half))) for half in tree.halves(node))
    with holding(4 * tree.height * len(node) * 8), HOST.working(0):
        if tree.hermitian:
            solved, merge = backend.merge_tridiagonal(top, bottom, e[cut - 1], tree.height)
        else:
            row = np.array([d[cut], e[cut]])
            solved, merge = backend.merge_bidiagonal(top, bottom, row, node.stop == tree.n, tree.height)
    ctx.write(tree.vectors(node, left=False), merge.packed(tree.size(node)))
    ctx.write(tree.name("solved", node), np.array(solved))


def _select(tree: Tree, first: int, left: bool, ctx: StepContext, x: Matrix, columns: range) -> None:
    """Make `x` those columns of the top node's vectors, or of the identity if that is a leaf."""
    values = ctx.lend(tree.name("solved", top := range(tree.n)))[0]
    order = np.argsort(values if tree.hermitian else -values, kind="stable")
    units = order[first + columns.start : first + columns.stop]
    x[units, range(len(units))] = 1
    if tree.halves(top):
        merge = Merge.unpacked(ctx.lend(tree.vectors(top, left)), not tree.hermitian)
        two_stage.apply_merge(merge, x[: tree.n], left, tree.height, units)


def _apply(tree: Tree, node: range, left: bool, ctx: StepContext, x: Matrix, _: range) -> None:
    stored, part = ctx.lend(tree.vectors(node, left)), x[node.start : node.start + tree.size(node, left)]
    with holding(part.nbytes):
        if tree.halves(node):
            two_stage.apply_merge(Merge.unpacked(stored, not tree.hermitian), part, left, tree.height)
        else:
            two_stage.apply_leaf(stored, part)

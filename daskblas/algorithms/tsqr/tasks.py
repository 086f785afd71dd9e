"""What the tasks of a TSQR do on a worker."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import LinAlgWarning

from daskblas.cluster.notices import warn_user
from daskblas.core import grid as g
from daskblas.core.grid import Edges
from daskblas.core.meter import current_meter, holding, phase
from daskblas.engine.graph import held_bytes
from daskblas.errors import LinAlgError
from daskblas.kernels.backend import HOST
from daskblas.kernels.blocks import GramBlock, factor_block, space_for
from daskblas.kernels.buffers import recycled
from daskblas.kernels.cpu.blas import flops_per_term
from daskblas.kernels.cuda.backend import Cuda
from daskblas.kernels.cuda.blocks import DeviceBlock, factor_on_device
from daskblas.kernels.dispatch import current_backend
from daskblas.kernels.finishes import Finish, Parts, joined_peaks, peaks
from daskblas.kernels.householder import Block, Matrix, Node, Reflectors, descend, fold, reconciled
from daskblas.operands.expression import Operand
from daskblas.operands.reading import empty_for, read
from daskblas.operands.source import Inputs
from daskblas.storage.lanes import prefetched


@dataclass(frozen=True)
class Part:
    """Some columns of the tall matrix. The rest says what the caller knows them as, for messages."""

    operand: Operand
    name: str
    transposed: bool = False

    def check_finite(self, values: Matrix, first_row: int) -> None:
        if values.dtype.kind in "fc" and not np.isfinite(values).all():
            i, j = np.argwhere(~np.isfinite(values))[0]
            row, column = (j, first_row + i) if self.transposed else (first_row + i, j)
            kind = "NaN" if np.isnan(values[i, j]) else "infinity"
            raise LinAlgError(
                f"{self.name} has {kind} at row {row}, column {column}: fill or drop such entries"
            )

    def with_operand(self, operand: Operand) -> Part:
        return replace(self, operand=operand)


@dataclass(frozen=True, repr=False)
class Leaf:
    """The rows that one task factors."""

    parts: tuple[Part, ...]
    dtype: np.dtype[Any]
    blocks: Edges
    addresses: tuple[int, ...]
    panels: Edges
    """Where the rows are cut for reading."""
    prefetch: bool = False
    lanes: int = 1
    inputs: Inputs | None = None

    @property
    def rows(self) -> range:
        return range(self.blocks[0], self.blocks[-1])

    @property
    def columns(self) -> int:
        return sum(part.operand.shape[1] for part in self.parts)

    def given(self, inputs: Inputs) -> Leaf:
        return replace(self, inputs=inputs)


class Factor(NamedTuple):
    r: Matrix
    rows: int
    q: Reflectors | None = None


class Share(NamedTuple):
    """What a node needs in the second pass: the R that it gave in the first, and its coefficients."""

    r: Matrix
    c: Matrix
    q: Reflectors | None = None
    """If it was kept, there is nothing to read or to factor again."""


def flops(dtype: np.dtype[Any], rows: int, columns: int, times: int) -> int:
    """Of factoring (`times` = `columns`), or of multiplying by `times` columns. The tree is not counted."""
    return flops_per_term(dtype) * rows * columns * times


@contextmanager
def _panels(leaf: Leaf) -> Iterator[Iterator[tuple[range, list[Matrix]]]]:
    spans = g.spans(leaf.panels)
    buffers = [
        [empty_for(part.operand, (max(map(len, spans)), part.operand.shape[1])) for part in leaf.parts]
        for _ in range(min(1 + leaf.prefetch, len(spans)))
    ]

    def filled() -> Iterator[tuple[range, list[Matrix]]]:
        for span, group in zip(spans, itertools.cycle(buffers)):
            panel = [buffer[: len(span)] for buffer in group]
            for part, out in zip(leaf.parts, panel, strict=True):
                if out.size:
                    read(part.operand, (span, range(out.shape[1])), out, leaf.inputs or {}, leaf.lanes)
            yield span, panel

    nbytes = sum(buffer.nbytes for group in buffers for buffer in group)
    with holding(nbytes), prefetched(filled(), leaf.prefetch) as panels:
        yield panels


def _factored(leaf: Leaf, keep: bool) -> Node:
    spans, n = g.spans(leaf.blocks), leaf.columns
    sizes = [space_for(len(span), n, leaf.dtype) for span in spans]
    starts = itertools.accumulate(sizes[:-1], initial=0) if keep else [0] * len(spans)
    gpu = current_backend()
    staging = gpu.buffer(max(sizes), leaf.dtype) if gpu.is_device and n and all(spans) else None
    space = staging.host if staging else recycled((sum(sizes) if keep else max(sizes),), leaf.dtype)

    def factored(pieces: list[Matrix], start: int, work: int) -> Node | None:
        if staging and isinstance(gpu, Cuda):
            return factor_on_device(gpu, pieces, staging, keep, work)
        with HOST.working(work):
            return factor_block(pieces, space[start:])

    def blocks(panels: Iterator[tuple[range, list[Matrix]]]) -> Iterator[Node]:
        covered, panel = next(panels)
        for span, start in zip(spans, starts, strict=True):
            if span.stop > covered.stop:
                covered, panel = next(panels)
            pieces = [values[g.within((span,), (covered,))] for values in panel]
            block = factored(pieces, start, flops(leaf.dtype, len(span), n, n))
            for part, piece in zip(leaf.parts, pieces, strict=True) if block is None else ():
                part.check_finite(piece, span.start)
            assert block is not None
            yield block

    with holding(space.nbytes), _panels(leaf) as panels:
        return fold(zip(leaf.addresses, blocks(panels), strict=True), keep)


def factor_leaf(leaf: Leaf) -> Factor:
    with holding(held_bytes(leaf.inputs or {})):
        return Factor(_factored(leaf, keep=False).r, len(leaf.rows))


def r_of_leaf(leaf: Leaf) -> Matrix:
    return factor_leaf(leaf).r


def factor_and_keep(leaf: Leaf) -> Factor:
    """For a leaf of one block that is not tall, and so gets Householder reflections."""
    with holding(held_bytes(leaf.inputs or {})):
        block = _factored(leaf, keep=True)
    assert isinstance(block, Block)
    return Factor(block.r, len(leaf.rows), block.reflectors)


def as_its_own_factor(leaf: Leaf) -> Factor:
    """A square leaf as I·A, for a finish that needs no triangle."""
    [part], n = leaf.parts, leaf.columns
    with holding(held_bytes(leaf.inputs or {}) + n * n * leaf.dtype.itemsize), phase("read"):
        a = np.empty((n, n), leaf.dtype)
        read(part.operand, g.whole(a.shape), a, leaf.inputs or {}, leaf.lanes)
    part.check_finite(a, 0)
    if max(a.view(a.real.dtype).max(), -a.view(a.real.dtype).min()) > np.finfo(a.dtype).max / (2 * n):
        del a  # its norms may overflow, which only a QR tells
        return factor_and_keep(leaf)
    return Factor(a, n, Reflectors(*[np.empty((n, 0), leaf.dtype)] * 2))


def join(addresses: tuple[int, ...], *children: Factor) -> Factor:
    with phase("kernel"):
        node = fold(zip(addresses, (Node(child.r.copy("F")) for child in children), strict=True), keep=False)
    return Factor(node.r, sum(child.rows for child in children))


def finished(finish: Finish, root: Factor, *small: Matrix) -> Parts:
    if not np.isfinite(root.r).all():
        raise LinAlgError(f"the norm of a column is too large for {root.r.dtype}: scale the input down")
    with holding(root.r.nbytes), HOST.working(finish.flops(len(root.r), root.r.dtype)):
        parts = finish(root.r, root.rows, *small)
    if warning := finish.warning(parts):
        warn_user(warning, LinAlgWarning)
    return parts


def read_small(part: Part, inputs: Inputs) -> Matrix:
    values = np.empty(part.operand.shape, part.operand.dtype)
    if values.size:
        read(part.operand, g.whole(values.shape), values, inputs)
    part.check_finite(values, 0)
    return values


def pick(parts: Parts, index: int, shape: tuple[Any, ...], dtype: np.dtype[Any]) -> Matrix:
    """A small result. `shape` may hold unknown lengths."""
    values = np.array(parts[index], dtype)
    return values[:, 0] if values.ndim > len(shape) else values


def root_share(root: Factor, parts: Parts, unsigned_only: bool) -> list[Share]:
    c = parts[0][:, parts[3]] if unsigned_only else parts[0]
    return [Share(root.r, c.astype(root.r.dtype, copy=False), root.q)]


def narrowed(share: Share, columns: slice) -> Share:
    return share._replace(c=share.c[:, columns])


def witness(shares: list[Share]) -> str:
    return hashlib.sha256(b"".join(x.tobytes() for x in (shares[0].r, shares[0].c))).hexdigest()


def hand_down(addresses: tuple[int, ...], share: Share, *children: Factor) -> list[Share]:
    """The shares of a join's children."""
    if not share.c.shape[1]:
        return [Share(child.r, np.empty((len(child.r), 0), share.c.dtype)) for child in children]
    with phase("kernel"):
        node = fold(zip(addresses, (Node(child.r.copy("F")) for child in children), strict=True), keep=True)
        below = descend(node, reconciled(node.r, share.r, share.c))
        return [Share(child.r, c) for child, (_, c) in zip(children, below, strict=True)]


def _blocks_of(
    leaf: Leaf, share: Share, whole: bool = True
) -> Iterator[tuple[range, Block | GramBlock | DeviceBlock | Reflectors, Matrix]]:
    if share.q is not None:
        with phase("kernel"):
            yield leaf.rows, share.q, share.c
        return
    node = _factored(leaf, keep=True)
    with holding(len(leaf.rows) * leaf.columns * leaf.dtype.itemsize), phase("kernel"):
        below = descend(node, reconciled(node.r, share.r, share.c, whole))
        for span, (block, c) in zip(g.spans(leaf.blocks), below, strict=True):
            yield span, block, c


def long_tile(rows: range | None, transposed: bool, ndim: int, *leaves: tuple[Leaf, Share]) -> Matrix:
    """`rows` of Q·C, or all that the one leaf has; `transposed` or as a vector, if so asked."""
    first, columns = leaves[0][0], leaves[0][1].c.shape[1]
    rows = first.rows if rows is None else rows
    order = -1 if transposed else 1
    tile = recycled((len(rows), columns)[::order], first.dtype).transpose((0, 1)[::order])
    for leaf, share in leaves if tile.size else ():
        with holding(tile.nbytes + held_bytes(leaf.inputs or {})):
            whole = rows.start <= leaf.rows.start and leaf.rows.stop <= rows.stop
            for span, block, c in _blocks_of(leaf, share, whole):
                wanted = range(max(span.start, rows.start), min(span.stop, rows.stop))
                if wanted == span:
                    block.times(c, tile[g.within((span,), (rows,))])
                elif wanted:
                    block.times(c, product := np.empty((len(span), columns), tile.dtype))
                    tile[g.within((wanted,), (rows,))] = product[g.within((wanted,), (span,))]
    q = leaves[0][1].q
    work = 0 if q is not None and not q.v.size else flops(first.dtype, len(rows), first.columns, columns)
    current_meter().add(flops=work, **{"gpu_flops": work} if current_backend().is_device else {})
    return tile[:, 0] if ndim == 1 else tile.T if transposed else tile


def leaf_peaks(leaf: Leaf, share: Share) -> tuple[Matrix, Matrix]:
    """`peaks` of the leaf's rows of Q·C. Usually C has no columns, and nothing is read."""
    found = [peaks(share.c[:0], leaf.dtype)]
    for span, block, c in _blocks_of(leaf, share) if share.c.size else ():
        block.times(c, product := np.empty((len(span), c.shape[1]), leaf.dtype))
        found.append(peaks(product, leaf.dtype))
    return joined_peaks(found, leaf.dtype)

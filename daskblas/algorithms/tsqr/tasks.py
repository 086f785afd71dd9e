"""What the tasks of a TSQR do on a worker."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import LinAlgWarning

from daskblas.algorithms.tsqr.from_r import FromR, Outputs, joined_peaks, peaks
from daskblas.cluster.notices import warn_user
from daskblas.core import grid as g
from daskblas.core.grid import Edges
from daskblas.core.meter import holding, phase
from daskblas.engine.graph import held_bytes
from daskblas.errors import LinAlgError
from daskblas.kernels.backend import HOST, Array, Backend, Buffer
from daskblas.kernels.buffers import recycled
from daskblas.kernels.cpu.blas import flops_per_term
from daskblas.kernels.cuda.qr import DeviceNode
from daskblas.kernels.dispatch import current_backend
from daskblas.kernels.householder import (
    MANY_COLUMNS,
    BlockQr,
    HouseholderQr,
    Matrix,
    QrNode,
    Reflectors,
    descend,
    fold,
    reconciled,
)
from daskblas.operands.expression import Operand
from daskblas.operands.reading import memory_order, read, read_whole
from daskblas.operands.rings import ring_for
from daskblas.operands.source import Inputs
from daskblas.storage.lanes import prefetched
from daskblas.storage.local import page_aligned, scanning


@dataclass(frozen=True)
class NamedOperand:
    """A matrix, with the name and the orientation by which the caller knows it, for messages."""

    operand: Operand
    name: str
    transposed: bool = False
    passes_nan: bool = False
    """A column with NaN or infinity is no error. It is factored as zeros, and its column of R is all NaN."""

    def check_finite(self, values: Matrix, first_row: int) -> None:
        if values.dtype.kind in "fc" and not np.isfinite(values).all():
            i, j = np.argwhere(~np.isfinite(values))[0]
            row, column = (j, first_row + i) if self.transposed else (first_row + i, j)
            kind = "NaN" if np.isnan(values[i, j]) else "infinity"
            raise LinAlgError(
                f"{self.name} has {kind} at row {row}, column {column}: fill or drop such entries"
            )


@dataclass(frozen=True, repr=False)
class TsqrLeaf:
    """The rows of `parts`, side by side, that one task factors: a subtree of the `ReductionTree`."""

    parts: tuple[NamedOperand, ...]
    dtype: np.dtype[Any]
    blocks: Edges
    addresses: tuple[int, ...]
    panels: Edges
    """Where the rows are cut for reading."""
    prefetch: bool = False
    lanes: int = 1
    inputs: Inputs = field(default_factory=dict)

    @property
    def rows(self) -> range:
        return range(self.blocks[0], self.blocks[-1])

    @property
    def columns(self) -> int:
        return sum(part.operand.shape[1] for part in self.parts)

    def with_inputs(self, inputs: Inputs) -> TsqrLeaf:
        return replace(self, inputs=inputs)


class RFactor(NamedTuple):
    """What a node gives in the first pass: the R of the `rows` rows below it, perhaps `_packed`."""

    r: Matrix
    rows: int
    q: Reflectors | None = None


@dataclass(frozen=True, repr=False)
class FactoredLeaf:
    """The tree of a leaf's blocks, with its Q. Given this for its leaf, the second pass reads nothing."""

    leaf: TsqrLeaf
    node: QrNode
    nbytes: int

    def __sizeof__(self) -> int:
        """For Dask, which then brings tasks to it."""
        return self.nbytes


class Coefficients(NamedTuple):
    """What a node needs in the second pass: the R that it gave in the first, and the C of its Q·C."""

    r: Matrix
    c: Matrix
    q: Reflectors | None = None
    """If it was kept, there is nothing to read or to factor again."""


def flops(dtype: np.dtype[Any], rows: int, columns: int, times: int) -> int:
    """Of factoring (`times` = `columns`), or of multiplying by `times` columns. The tree is not counted."""
    return flops_per_term(dtype) * rows * columns * times


def r_entries(rows: int, n: int) -> int:
    """The size of the R of so many rows, as tasks hand it on."""
    return n * (n + 1) // 2 if rows >= n >= MANY_COLUMNS else min(rows, n) * n


def _packed(r: Matrix) -> Matrix:
    """A large triangle as a vector, by columns: the workers hold every R until the second pass."""
    return r if r_entries(*r.shape) == r.size else r.T[np.tri(len(r), dtype=bool)]


def _unpacked(r: Matrix) -> Matrix:
    if r.ndim == 2:
        return r
    n = math.isqrt(2 * len(r))
    full = np.zeros((n, n), r.dtype, "F")
    full.T[np.tri(n, dtype=bool)] = r
    full[:, _lost_in(full)] = np.nan
    return full


class _ScanningHost(Backend):
    """Its buffers are recycled, and a scan reads into them without a copy."""

    def buffer(self, size: int, dtype: np.dtype[Any]) -> Buffer:
        return Buffer(page_aligned(size, dtype))


class _PanelReader:
    """Reads a leaf's panels of one operand onto a back end, in the order in which they are stored."""

    def __init__(self, leaf: TsqrLeaf, operand: Operand, backend: Backend) -> None:
        self._leaf, self._axes, self._columns = leaf, memory_order(operand), range(operand.shape[1])
        boxes, self._dtype = list(map(self._box, g.spans(leaf.panels))), operand.dtype.newbyteorder("=")
        count, place = min(1 + leaf.prefetch, len(boxes)), backend if backend.is_device else _ScanningHost()
        self.ring = ring_for(operand.transpose(self._axes), boxes, self._dtype, count, place)

    def _box(self, rows: range) -> g.Box:
        return tuple((rows, self._columns)[axis] for axis in self._axes)

    def read(self, rows: range) -> Array:
        if not (rows and self._columns):
            return np.empty((len(rows), len(self._columns)), self._dtype)
        return self.ring.read(self._box(rows), self._leaf.inputs, self._leaf.lanes).transpose(self._axes)


def _r_of(node: QrNode) -> Matrix:
    return np.asfortranarray(current_backend().get(node.r))


def _factored(leaf: TsqrLeaf, with_q: bool, lost: Matrix | None = None) -> QrNode:
    """The tree of the leaf's blocks. One panel is factored while the next is read and sent.

    The columns that pass NaN and hold some are marked in `lost`.

    Unlike GEMM's `read_panels`, it reads several operands in one thread.
    """
    backend, n, blocks, panels = current_backend(), leaf.columns, g.spans(leaf.blocks), g.spans(leaf.panels)
    spaces = backend.geqrf_spaces([len(rows) for rows in blocks], n, leaf.dtype, with_q)
    readers = [_PanelReader(leaf, part.operand, backend) for part in leaf.parts]

    def factors(arriving: Iterator[tuple[range, list[Array]]]) -> Iterator[QrNode]:
        covered, panel = next(arriving)
        for rows, space in zip(blocks, spaces, strict=True):
            if rows.stop > covered.stop:
                covered, panel = next(arriving)
            pieces = [values[g.within((rows,), (covered,))] for values in panel]
            with backend.working(flops(leaf.dtype, len(rows), n, n)):
                block = backend.geqrf(pieces, space, with_q)
                if block is None:
                    pieces = list(map(backend.get, pieces))
                    _clear_or_refuse(leaf.parts, pieces, rows.start, lost)
                    block = backend.geqrf(pieces, space, with_q)
            assert block is not None
            yield block

    nbytes = spaces[0].host.nbytes + held_bytes(leaf.inputs) + sum(x.ring.host_bytes for x in readers)
    with (
        holding(nbytes),
        scanning(sum(x.operand.size * x.operand.dtype.itemsize for x in leaf.parts)),
        prefetched(((rows, [x.read(rows) for x in readers]) for rows in panels), leaf.prefetch) as arriving,
    ):
        return fold(zip(leaf.addresses, factors(arriving), strict=True), with_q)


def _clear_or_refuse(
    parts: Sequence[NamedOperand], pieces: Sequence[Matrix], first_row: int, lost: Matrix | None
) -> None:
    """Only the last part can pass NaN."""
    for part, piece in zip(parts, pieces, strict=True):
        if part.passes_nan and lost is not None:
            columns = ~np.asarray(np.isfinite(piece).all(0))
            piece[:, columns] = 0
            lost[len(lost) - len(columns) :] |= columns
        part.check_finite(piece, first_row)


def _lost_in(r: Matrix) -> Matrix:
    """The columns whose first entry is NaN. `r` may be `_packed`."""
    first_row = r[:1] if r.ndim == 2 else r[None, np.arange(math.isqrt(2 * len(r))).cumsum()]
    return np.asarray(np.isnan(first_row).any(0))


def _marked(r: Matrix, lost: Matrix) -> Matrix:
    """An overflow is raised here, since later it could not be told from the NaN of the `lost` columns."""
    if not np.isfinite(r).all():
        raise LinAlgError(f"the norm of a column is too large for {r.dtype}: scale the input down")
    r[:, lost] = np.nan
    return r


def factor_leaf(leaf: TsqrLeaf) -> RFactor:
    """The name of this function goes into the names of stored partial results."""
    lost = np.zeros(leaf.columns, bool)
    return RFactor(_packed(_marked(_r_of(_factored(leaf, False, lost)), lost)), len(leaf.rows))


def factor_for_both_passes(leaf: TsqrLeaf, nbytes: int) -> FactoredLeaf:
    return FactoredLeaf(leaf.with_inputs({}), _factored(leaf, with_q=True), nbytes)


def r_of_factored(kept: FactoredLeaf) -> RFactor:
    """What `factor_leaf` gives."""
    r = _marked(kept.node.r.copy("F"), np.zeros(kept.leaf.columns, bool))
    return RFactor(_packed(r), len(kept.leaf.rows))


def factor_and_keep_q(leaf: TsqrLeaf) -> RFactor:
    """For a leaf of one block that is not tall, and so gets Householder reflections."""
    block = _factored(leaf, with_q=True)
    assert isinstance(block, HouseholderQr)
    return RFactor(_marked(block.r, np.zeros(leaf.columns, bool)), len(leaf.rows), block.reflectors)


def read_square(leaf: TsqrLeaf) -> RFactor:
    """A square leaf as Q = I and R = A, for an SVD, which needs no triangle."""
    [part], n = leaf.parts, leaf.columns
    with holding(held_bytes(leaf.inputs) + n * n * leaf.dtype.itemsize), phase("read"):
        a = np.empty((n, n), leaf.dtype)
        read(part.operand, g.whole(a.shape), a, leaf.inputs, leaf.lanes)
    part.check_finite(a, 0)
    if max(a.view(a.real.dtype).max(), -a.view(a.real.dtype).min()) > np.finfo(a.dtype).max / (2 * n):
        del a  # its norms may overflow, which only a QR tells
        return factor_and_keep_q(leaf)
    return RFactor(a, n, Reflectors(*[np.empty((n, 0), leaf.dtype)] * 2))


def _stacked(addresses: Sequence[int], children: Sequence[RFactor], with_q: bool) -> QrNode:
    """Joins round alike within a leaf and above it, since both are on the task's back end."""
    backend = current_backend()
    factors = (x.r.copy("F") if x.r.ndim == 2 else _unpacked(x.r) for x in children)
    nodes = (DeviceNode(backend, r) if backend.is_device else QrNode(r) for r in factors)
    return fold(zip(addresses, nodes, strict=True), with_q)


def join(addresses: Sequence[int], *children: RFactor) -> RFactor:
    with phase("kernel"):
        lost = np.any([_lost_in(child.r) for child in children], 0)
        if lost.any():
            children = tuple(child._replace(r=np.where(lost, 0, _unpacked(child.r))) for child in children)
        r = _r_of(_stacked(addresses, children, with_q=False))
        return RFactor(_packed(_marked(r, lost)), sum(child.rows for child in children))


def apply_to_r(from_r: FromR, root: RFactor, *small: Matrix) -> Outputs:
    r = _unpacked(root.r)
    with holding(r.nbytes), HOST.working(from_r.flops(len(r), r.dtype)):
        outputs = from_r(r, root.rows, *small)
    if warning := from_r.warning(outputs):
        warn_user(warning, LinAlgWarning)
    return outputs


def read_small(part: NamedOperand, inputs: Inputs) -> Matrix:
    x = part.operand
    values = read_whole(x, inputs) if x.size else np.empty(x.shape, x.dtype)
    if not part.passes_nan:
        part.check_finite(values, 0)
    return values


def pick(outputs: Outputs, index: int, shape: tuple[Any, ...], dtype: np.dtype[Any]) -> Matrix:
    """A small result. `shape` may hold unknown lengths."""
    values = np.array(outputs[index], dtype)
    return values[:, 0] if values.ndim > len(shape) else values


def root_coefficients(root: RFactor, outputs: Outputs, unsigned_only: bool) -> Coefficients:
    c = outputs[0][:, outputs[3]] if unsigned_only else outputs[0]
    return Coefficients(root.r, c.astype(root.r.dtype, copy=False), root.q)


def columns_of(given: Coefficients, columns: slice) -> Coefficients:
    return given._replace(c=given.c[:, columns])


def witness(root: Coefficients) -> str:
    """A digest that tells whether the tiles of two runs come from the same factorisation."""
    return hashlib.sha256(_unpacked(root.r).tobytes() + root.c.tobytes()).hexdigest()


def split(addresses: Sequence[int], given: Coefficients, *children: RFactor) -> list[Coefficients]:
    """The coefficients of a join's children, from its own."""
    if not given.c.shape[1]:
        empty = np.empty((0, 0), given.c.dtype)
        return [Coefficients(empty, empty)] * len(children)
    with phase("kernel"):
        node = _stacked(addresses, children, with_q=True)
        below = descend(node, reconciled(_r_of(node), _unpacked(given.r), given.c))
        get = current_backend().get
        return [Coefficients(child.r, get(c)) for child, (_, c) in zip(children, below, strict=True)]


def _blocks_of(
    leaf: TsqrLeaf, given: Coefficients, whole: bool = True, node: QrNode | None = None
) -> Iterator[tuple[range, BlockQr | Reflectors, Matrix]]:
    """For each block of the leaf: its rows, its Q, and its coefficients. `whole` is as in `reconciled`."""
    if given.q is not None:
        yield leaf.rows, given.q, given.c
        return
    node = node or _factored(leaf, with_q=True)
    with holding(len(leaf.rows) * leaf.columns * leaf.dtype.itemsize + held_bytes(leaf.inputs)):
        below = descend(node, reconciled(_r_of(node), _unpacked(given.r), given.c, whole))
        for rows, (block, c) in zip(g.spans(leaf.blocks), below, strict=True):
            yield rows, block, c


_Given = tuple[TsqrLeaf | FactoredLeaf, Coefficients]


def long_tile(rows: range | None, transposed: bool, ndim: int, *given: _Given) -> Matrix:
    """`rows` of Q·C, or all that the one leaf has; `transposed` or as a vector, if so asked."""
    *_, (tile, _) = _multiplying(rows, transposed, given)
    return tile[:, 0] if ndim == 1 else tile.T if transposed else tile


def long_tile_in_parts(cuts: Edges, rows: range, *given: _Given) -> Iterator[tuple[g.Box, Matrix]]:
    """The matrix of `long_tile`, as its rows become final. Parts end only on `cuts`."""
    with closing(_multiplying(rows, False, given)) as progress:
        for tile, part in g.final_parts(cuts, rows, progress):
            yield (part, range(tile.shape[1])), tile[g.within((part,), (rows,))]


def _multiplying(
    rows: range | None, transposed: bool, given: Sequence[_Given]
) -> Generator[tuple[Matrix, int], None, None]:
    """Gives the tile again and again, with the number of its rows that are final."""
    leaves = [(x.leaf, c, x.node) if isinstance(x, FactoredLeaf) else (x, c, None) for x, c in given]
    first, q, columns = leaves[0][0], leaves[0][1].q, leaves[0][1].c.shape[1]
    rows, order = first.rows if rows is None else rows, -1 if transposed else 1
    tile = recycled((len(rows), columns)[::order], first.dtype).transpose((0, 1)[::order])
    work = 0 if q is not None and not q.v.size else flops(first.dtype, len(rows), first.columns, columns)
    with holding(tile.nbytes):
        with current_backend().working(work):
            for leaf, coefficients, node in leaves if tile.size else ():
                whole = rows.start <= leaf.rows.start and leaf.rows.stop <= rows.stop
                for span, block, c in _blocks_of(leaf, coefficients, whole, node):
                    wanted = range(max(span.start, rows.start), min(span.stop, rows.stop))
                    if wanted == span:
                        block.times(c, tile[g.within((span,), (rows,))])
                    elif wanted:
                        block.times(c, product := np.empty((len(span), columns), tile.dtype))
                        tile[g.within((wanted,), (rows,))] = product[g.within((wanted,), (span,))]
                    if wanted:
                        yield tile, wanted.stop - rows.start
        yield tile, len(rows)


def leaf_peaks(leaf: TsqrLeaf, given: Coefficients) -> tuple[Matrix, Matrix]:
    """`peaks` of the leaf's rows of Q·C. Usually C has no columns, and nothing is read."""
    found = [peaks(given.c[:0], leaf.dtype)]
    with phase("kernel"):
        for span, block, c in _blocks_of(leaf, given) if given.c.size else ():
            block.times(c, product := np.empty((len(span), c.shape[1]), leaf.dtype))
            found.append(peaks(product, leaf.dtype))
    return joined_peaks(found, leaf.dtype)

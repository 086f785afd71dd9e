"""QR as a binary tree: blocks of rows at the bottom, and above them the QR of two R factors, stacked.

Q is never formed. To get Q·C, each `StackedQr` splits the coefficients C between its two children, and each
`BlockQr` multiplies its own Q by those that reach it. LAPACK is called as in `cpu.blas`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from daskblas.errors import LinAlgError
from daskblas.kernels.cpu.blas import PREFIXES, call

Matrix = NDArray[Any]
MANY_COLUMNS = 384
"""From here on, the work on a block's n × n factors rivals the work on its rows."""


def _panel_width(n: int) -> int:
    """The quickest that was measured. A few columns gain nothing from blocking, and round less without it."""
    return 1 if n <= 8 else 8 if n < 48 else 16 if n < 96 else 32 if n < 256 else 64


class QrNode:
    """A node of the tree, with the R of all rows below it. Its parent overwrites that."""

    children: tuple[QrNode, ...] = ()

    def __init__(self, r: Matrix) -> None:
        self.r = r

    def joined(self, bottom: QrNode, with_q: bool) -> QrNode:
        """The parent of this node and of the one below it."""
        return StackedQr(self, bottom)

    def without_q(self) -> QrNode:
        return QrNode(self.r)

    def split(self, c: Matrix) -> tuple[Matrix, Matrix]:
        """Q·c, cut into the coefficients of the two children. `c` may be overwritten."""
        raise NotImplementedError


class BlockQr(QrNode):
    """The QR of one block of rows."""

    def times(self, c: Matrix, out: Matrix) -> None:
        """out[...] = Q·c."""
        raise NotImplementedError


class Reflectors(NamedTuple):
    """A Q as `geqrt` leaves it, for any number of tasks to apply. With no reflectors it is the identity."""

    v: Matrix
    t: Matrix

    def times(self, c: Matrix, out: Matrix) -> None:
        """out[...] = Q·c."""
        (m, k), columns, width = self.v.shape, c.shape[1], len(self.t)
        out[: len(c)], out[len(c) :] = c, 0
        if not (k and columns):
            return
        v, t, work = np.asfortranarray(self.v), np.asfortranarray(self.t), np.empty(width * columns, c.dtype)
        name = PREFIXES[c.dtype] + "gemqrt"
        if out.flags.c_contiguous and c.dtype.kind == "f":  # Fortran sees the transpose
            call(name, b"R", b"T", columns, m, k, width, v, m, t, width, out, columns, work, 0)
        else:
            product = np.asfortranarray(out)
            call(name, b"L", b"N", m, columns, k, width, v, m, t, width, product, m, work, 0)
            out[...] = product


class HouseholderQr(BlockQr):
    """The QR of `a`, which has contiguous columns and is overwritten with the reflectors."""

    def __init__(self, a: Matrix) -> None:
        (m, n), k = a.shape, min(a.shape)
        width = 96 if k >= MANY_COLUMNS else _panel_width(k)
        t = np.zeros((width, k), a.dtype, order="F")
        if k:
            work, stride = np.empty(width * n, a.dtype), a.strides[1] // a.itemsize if n > 1 else m
            call(PREFIXES[a.dtype] + "geqrt", m, n, width, a, stride, t, width, work, 0)
        self.r, self.reflectors = np.tril(a[:k].T).T, Reflectors(a[:, :k], t)
        np.copyto(a[:k, :k], 0, where=~np.tri(k, dtype=bool))
        np.fill_diagonal(a[:k, :k], 1)

    def times(self, c: Matrix, out: Matrix) -> None:
        """out[...] = Q·c, as [c; 0] − V·W. That is a third of the work of `gemqrt`, which sees no zeros."""
        v, t = self.reflectors
        width, k = t.shape
        w = np.empty_like(c, order="C")
        for start in reversed(range(0, k, width)):
            stop = min(start + width, k)
            panel = v[start:, start:stop].conj().T
            seen = panel[:, : k - start] @ c[start:] - (panel @ v[start:, stop:]) @ w[stop:]
            w[start:stop] = np.triu(t[: stop - start, start:stop]) @ seen
        np.matmul(v, np.negative(w, out=w), out=out)
        out[:k] += c


class StackedQr(QrNode):
    """The QR of two factors, one on top of the other. It takes them from its children and reuses them."""

    def __init__(self, top: QrNode, bottom: QrNode) -> None:
        self.children, self._cut, n = (top, bottom), len(top.r), top.r.shape[1]
        self._stacked: HouseholderQr | None = None
        if top.r.shape == bottom.r.shape == (n, n) and n:
            width, dtype = _panel_width(n), top.r.dtype
            self.r, self._v = np.asfortranarray(top.r), np.asfortranarray(bottom.r)
            self._t, work = np.zeros((width, n), dtype, order="F"), np.empty(width * n, dtype)
            call(PREFIXES[dtype] + "tpqrt", n, n, n, width, self.r, n, self._v, n, self._t, width, work, 0)
        else:
            self._stacked = HouseholderQr(np.asfortranarray(np.vstack([top.r, bottom.r])))
            self.r = self._stacked.r
        del top.r, bottom.r

    def split(self, c: Matrix) -> tuple[Matrix, Matrix]:
        if self._stacked is not None:
            both = np.empty((len(self._stacked.reflectors.v), c.shape[1]), c.dtype)
            self._stacked.times(c, both)
            return both[: self._cut], both[self._cut :]
        (n, k), width = c.shape, len(self._t)
        top, bottom = np.asfortranarray(c), np.zeros((n, k), c.dtype, "F")
        work = np.empty(width * k, c.dtype)
        name = PREFIXES[c.dtype] + "tpmqrt"
        call(name, b"L", b"N", n, k, n, n, width, self._v, n, self._t, width, top, n, bottom, n, work, 0)
        return top, bottom


def fold(nodes: Iterable[tuple[int, QrNode]], keep: bool) -> QrNode:
    """Join nodes, given with ascending addresses, as `tsqr.tree` lays down. `keep` keeps what Q needs."""
    stack: list[tuple[int, QrNode]] = []

    def join() -> None:
        (_, bottom), (address, top) = stack.pop(), stack.pop()
        pair = top.joined(bottom, keep)
        stack.append((address, pair if keep else pair.without_q()))

    for address, node in nodes:
        while len(stack) > 1 and stack[-2][0] ^ stack[-1][0] < stack[-1][0] ^ address:
            join()
        stack.append((address, node if keep else node.without_q()))
        del node
    while len(stack) > 1:
        join()
    return stack[0][1]


def descend(node: QrNode, c: Matrix) -> Iterator[tuple[Any, Matrix]]:
    """The nodes that were folded into `node`, in order, each with its own coefficients."""
    if node.children:
        for child, own in zip(node.children, node.split(c), strict=True):
            yield from descend(child, own)
    else:
        yield node, c


def reconciled(now: Matrix, before: Matrix, c: Matrix, whole: bool = True) -> Matrix:
    """New coefficients for a node that was just factored again, as Q·`now`, when `c` is for `before`.

    Another kernel rounds differently, and the two R of an ill-conditioned matrix may then be far apart.
    But both are backward stable, so `now` = W·`before` for a unitary W. With `before` = U·Σ·Vᴴ, the columns
    of `now`·V are orthogonal to working precision, and their QR gives W·U without squaring anything.

    Unless this task makes the `whole` of the node's rows, its W must also be the one that the others find.
    """
    if np.array_equal(now, before):
        return c.copy("F")
    if now.shape == before.shape and np.isfinite(now).all():
        scale = np.maximum(np.abs(before).max(0), np.finfo(c.dtype).tiny)
        now, before = now / scale, before / scale
        u, s, vh = np.linalg.svd(before, full_matrices=False)
        q, t = np.linalg.qr(now @ vh.conj().T)
        w = (q * phases(t.diagonal())) @ u.conj().T
        if np.linalg.norm(now - w @ before) <= 100 * np.finfo(c.dtype).eps * np.linalg.norm(before):
            if whole or s[0] <= 10 * s[-1]:
                return w @ c
            raise LinAlgError(
                "workers with different arithmetic share ill-conditioned rows of Q: use workers of one kind, "
                "or give the output the row chunks of the input"
            )
    raise LinAlgError("the second pass over the input found other values than the first: did it change?")


def phases(x: NDArray[Any]) -> NDArray[Any]:
    """x / |x|, and 1 for 0."""
    return np.where(x == 0, 1, np.sign(x)).astype(x.dtype)

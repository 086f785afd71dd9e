"""One merge of divide and conquer, for a tridiagonal or a bidiagonal matrix, as Gu and Eisenstat give it.

Once the two halves are diagonal, the whole is diag(d) + ρ·z·zᵀ, or diag(d) with z in the place of one row.
Its vectors are a few rotations, and then a formula of the poles d, the weights z and the roots. No coordinate
moves: a root takes the place of its pole, and a deflated value stays where it is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from daskblas.kernels.cpu.tridiagonal import converged

Vector = NDArray[Any]
Matrix = NDArray[Any]
Rotation = tuple[int, int, float, float]
"""(i, j, c, s) moves the weight of coordinate i into j."""

PACKED_ROWS = 11
_TOLERANCE = 4 * float(np.finfo(float).eps)  # LAPACK's, for a problem whose norm is near 1
_NO_WEIGHT = 1e-60


class Solved(NamedTuple):
    """What a merge needs of a half: its values, and the first and last rows of its (right) vectors.

    A bidiagonal half has a column more than rows, unless it ends the matrix. The last value is then 0, and
    belongs to the null vector.
    """

    values: Vector
    first: Vector
    last: Vector


class Merge(NamedTuple):
    """The vectors of a merge. Root j lies at `poles[origins[j]] + offsets[j]`, so its gaps are accurate."""

    kept: NDArray[np.intp]
    poles: Vector
    weights: Vector
    origins: NDArray[np.intp]
    offsets: Vector
    lengths: Matrix
    """Of the formula's columns: for the right vectors, and for the left."""
    rotations: list[Rotation]
    squares: bool
    """Whether the roots are singular values."""

    def gaps(self, rows: slice, cols: Any) -> Matrix:
        """pole − root, or the difference of their squares."""
        poles, origins, offsets = self.poles[rows, None], self.poles[self.origins[cols]], self.offsets[cols]
        gaps = poles - origins
        gaps -= offsets
        if self.squares:
            gaps *= poles + (origins + offsets)
        return gaps

    def vectors(self, rows: slice, cols: Any, left: bool) -> Matrix:
        """A block of the vectors of the `kept` coordinates. The left ones are those of singular values."""
        weights, block = self.weights[rows] * (self.poles[rows] if left else 1), self.gaps(rows, cols)
        np.divide(weights[:, None], block, out=block)
        if left and not rows.start:
            block[0] = -1
        block /= self.lengths[int(left), cols]
        return block

    def packed(self, size: int) -> Matrix:
        """As one matrix of `PACKED_ROWS` × `size`, padded with −1."""
        table, rotations = np.full((PACKED_ROWS, size), -1.0), np.reshape(self.rotations, (-1, 4))
        table[:7, : len(self.kept)], table[7:, : len(rotations)] = [*self[:5], *self.lengths], rotations.T
        return table

    @classmethod
    def unpacked(cls, table: Matrix, squares: bool) -> Merge:
        kept, poles, weights, origins, offsets, *lengths = table[:7, table[0] >= 0]
        rotations = [(int(i), int(j), c, s) for i, j, c, s in table[7:, table[7] >= 0].T.tolist()]
        return cls(
            kept.astype(int),
            poles,
            weights,
            origins.astype(int),
            offsets,
            np.array(lengths),
            rotations,
            squares,
        )


def bands(count: int, height: int) -> Iterator[slice]:
    return (slice(start, min(start + height, count)) for start in range(0, count, height))


def merge_tridiagonal(top: Solved, bottom: Solved, coupling: float, height: int) -> tuple[Solved, Merge]:
    """|`coupling`| was taken from the diagonal on both sides of the cut. Work arrays have `height` rows."""
    d, z = np.r_[top.values, bottom.values], np.r_[top.last, math.copysign(1, coupling) * bottom.first]
    scale = _power_of_two(max(np.abs(d).max(), 2 * abs(coupling)))
    d, z, rho = d / scale, z / math.sqrt(2), 2 * abs(coupling) / scale
    kept, rotations = _deflate(d, z, np.flatnonzero(rho * np.abs(z) > _TOLERANCE))
    merge = Merge(kept, d[kept], z[kept], *_eigenvalues(d[kept], z[kept], rho), np.ones(0), rotations, False)
    return _finished(merge, d, scale, top, bottom, height)


def merge_bidiagonal(
    top: Solved, bottom: Solved, row: Vector, is_last: bool, height: int
) -> tuple[Solved, Merge]:
    """`row` has the two entries of the row between the halves. `is_last` if the bottom half is square."""
    d, z = np.r_[top.values, bottom.values], np.r_[row[0] * top.last, row[1] * bottom.first]
    scale, middle, null = _power_of_two(max(d.max(), *np.abs(row))), len(top.values) - 1, len(d) - 1
    d, z, turn = d / scale, z / scale, []
    if not is_last and z[null]:  # the two null vectors become one that has a weight and one that has none
        turn, z[middle], z[null] = (
            [_rotation(null, middle, z[null], z[middle])],
            math.hypot(z[null], z[middle]),
            0,
        )
    others = np.flatnonzero(np.abs(z) > _TOLERANCE)
    kept, rotations = _deflate(d, z, others[others != middle])
    if len(kept) or z[middle]:
        d[kept] = np.maximum(d[kept], _TOLERANCE / 2)
        z[middle], kept = math.copysign(max(abs(z[middle]), _TOLERANCE), z[middle]), np.r_[middle, kept]
    merge = Merge(
        kept, d[kept], z[kept], *_singular_values(d[kept], z[kept]), np.ones(0), turn + rotations, True
    )
    return _finished(merge, d, scale, top, bottom, height)


def _power_of_two(size: float) -> float:
    return math.ldexp(1, math.frexp(size)[1])


def _rotation(i: int, j: int, zi: float, zj: float) -> Rotation:
    scale = _power_of_two(max(abs(zi), abs(zj)))
    length = math.hypot(zi / scale, zj / scale)
    return i, j, zj / scale / length, zi / scale / length


def _deflate(d: Vector, z: Vector, weighty: NDArray[np.intp]) -> tuple[NDArray[np.intp], list[Rotation]]:
    """Of poles that are close, rotate all weight into one, in place. Returns the rest, ascending."""
    kept: list[int] = []
    rotations: list[Rotation] = []
    for j in weighty[np.argsort(d[weighty], kind="stable")].tolist():
        if kept:
            i, _, c, s = rotation = _rotation(kept[-1], j, z[kept[-1]], z[j])
            if abs((gap := d[j] - d[i]) * c * s) <= _TOLERANCE:
                d[i], d[j], z[i], z[j] = d[i] + gap * s * s, d[j] - gap * s * s, 0, math.hypot(z[i], z[j])
                rotations.append(rotation)
                kept.pop()
        kept.append(j)
    return np.array(kept, np.intp), rotations


def _roots(gaps_of: Callable[[int], Vector], count: int) -> tuple[NDArray[np.intp], Vector]:
    """The origins and offsets, from each root's gaps to all poles."""
    origins, offsets = np.arange(count), np.empty(count)
    for j in range(count):
        gaps = gaps_of(j)
        origins[j] += j + 1 < count and gaps[j + 1] < -gaps[j]
        offsets[j] = -gaps[origins[j]]
    return origins, offsets


def _eigenvalues(d: Vector, z: Vector, rho: float) -> tuple[NDArray[np.intp], Vector]:
    if len(d) < 2:
        return np.arange(len(d)), rho * z * z
    more = int(len(d) == 2)  # for two poles `laed4` gives no gaps, so a third without weight goes below them
    d, z, length = np.r_[[-4.0] * more, d], np.r_[[_NO_WEIGHT] * more, z], np.linalg.norm(z)
    z, factor, gaps, root = z / length, np.array(rho * length**2), np.empty(len(d)), np.zeros(())

    def gaps_of(j: int) -> Vector:
        converged("dlaed4", len(d), j + 1 + more, d, z, gaps, factor, root)
        return gaps[more:]

    return _roots(gaps_of, len(d) - more)


def _singular_values(d: Vector, z: Vector) -> tuple[NDArray[np.intp], Vector]:
    if len(d) < 2:
        return np.arange(len(d)), np.abs(z)
    length, (gaps, sums), root = np.linalg.norm(z), np.empty((2, len(d))), np.zeros(())
    z, factor = z / length, np.array(length**2)

    def gaps_of(j: int) -> Vector:
        converged("dlasd4", len(d), j + 1, d, z, gaps, factor, root, sums)
        return gaps

    return _roots(gaps_of, len(d))


def _exact_weights(merge: Merge, height: int) -> Vector:
    """Those for which the computed roots are exact, by Löwner's formula. They give orthogonal vectors."""
    poles, weights = merge.poles, np.empty(len(merge.kept))
    for rows in bands(len(poles), height):
        ratios, between = merge.gaps(rows, slice(None)), poles[rows, None] - poles
        if merge.squares:
            between *= poles[rows, None] + poles
        np.fill_diagonal(between[:, rows], 1)
        ratios /= between
        weights[rows] = np.sqrt(np.abs(ratios.prod(1)))
    return np.copysign(weights, merge.weights)


def _finished(
    merge: Merge, d: Vector, scale: float, top: Solved, bottom: Solved, height: int
) -> tuple[Solved, Merge]:
    ends, kept = np.zeros((2, len(d))), merge.kept
    ends[0, : len(top.first)], ends[1, len(top.first) :] = top.first, bottom.last
    for i, j, c, s in merge.rotations:
        ends[:, i], ends[:, j] = c * ends[:, i] - s * ends[:, j], s * ends[:, i] + c * ends[:, j]
    merge = merge._replace(weights=_exact_weights(merge, height), lengths=np.ones((2, len(kept))))
    before, squares = ends[:, kept], np.zeros((2, len(kept)))
    after, factors = np.zeros_like(before), np.array([np.ones(len(kept)), merge.poles**2])
    for rows in bands(len(kept), height):
        block = merge.vectors(rows, slice(None), left=False)
        after += before[:, rows] @ block
        squares += factors[:, rows] @ np.square(block, out=block)
    merge = merge._replace(lengths=np.sqrt(np.add(squares, [[0], [1]])))
    ends[:, kept], d[kept] = after / merge.lengths[0], merge.poles[merge.origins] + merge.offsets
    return Solved(d * scale, *ends), merge

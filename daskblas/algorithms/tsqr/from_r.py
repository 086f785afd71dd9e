"""What each routine computes from the small factor R of a tall matrix M = Q·R.

Each `FromR` gives a tuple of arrays. An array is either a result, or the coefficients C of a long result Q·C.
Its `label` and the values of its fields, in order, are part of stored fingerprints.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import scipy.linalg

from daskblas.errors import LinAlgError
from daskblas.kernels.cpu.blas import flops_per_term
from daskblas.kernels.householder import MANY_COLUMNS, Matrix, phases
from daskblas.kernels.rotations import double

Outputs = tuple[Any, ...]
WIDE = 512
"""From this many columns on, the work on R is counted, and is worth all cores."""


@dataclass(frozen=True)
class FromR:
    """Called with R, the number of rows of M, and any small operands."""

    label: ClassVar[str]
    """What stored fingerprints know it by. Each subclass needs its own, and it never changes."""
    factors: ClassVar[int] = 9
    """The memory that it takes, in double-precision copies of R."""
    cubes: ClassVar[float] = 11
    """Its multiply-adds over k³, by the textbook count for an SVD with both sets of vectors."""

    @property
    def has_ones(self) -> bool:
        """Whether M must be given a last column of ones."""
        return False

    def flops(self, side: int, dtype: np.dtype[Any]) -> int:
        return round(self.cubes * side**3 * flops_per_term(dtype)) if side >= WIDE else 0

    def __call__(self, r: Matrix, rows: int, *small: Matrix) -> Outputs:
        raise NotImplementedError

    def warning(self, outputs: Outputs) -> str | None:
        """What the user must be told of these outputs."""
        return None


def thin_svd(r: Matrix) -> tuple[Matrix, Matrix, Matrix]:
    try:
        return np.linalg.svd(double(r), full_matrices=False)
    except np.linalg.LinAlgError:  # divide and conquer fails now and then where QR iteration does not
        return scipy.linalg.svd(double(r), full_matrices=False, lapack_driver="gesvd")


def singular_values(r: Matrix) -> Matrix:
    return np.linalg.svd(double(r), compute_uv=False)


def noise(dtype: np.dtype[Any], rows: int, columns: int) -> float:
    """NumPy's cut-off for singular values, max(m, n)·ε, which must not grow until it swallows them all."""
    eps = float(np.finfo(dtype).eps)
    return min(max(rows, columns) * eps, eps**0.5)


@dataclass(frozen=True)
class QrFromR(FromR):
    """(C, R), with a diagonal that is real and not negative."""

    label = "Qr"
    factors, cubes = 4, 0

    def __call__(self, r: Matrix, rows: int, *small: Matrix) -> Outputs:
        phase = phases(r.diagonal())
        transposed = np.tril(r.T * phase.conj()).T  # along the columns, which are contiguous
        np.fill_diagonal(transposed, np.abs(r.diagonal()))
        return np.diag(phase), transposed


@dataclass(frozen=True)
class SingularValues(FromR):
    """(singular values, rank). The rank counts those above `atol` + `rtol` · the largest."""

    label = "Values"
    atol: float = 0.0
    rtol: float | None = None
    factors, cubes = 4, 4 / 3

    def __call__(self, r: Matrix, rows: int, *small: Matrix) -> Outputs:
        s = singular_values(r)
        return s, self.rank(s, r, rows)

    def rank(self, s: Matrix, r: Matrix, rows: int) -> Any:
        rtol = noise(r.dtype, rows, r.shape[1]) if self.rtol is None else self.rtol
        return np.sum(s > self.atol + rtol * s.max(initial=0))


@dataclass(frozen=True)
class PseudoInverse(SingularValues):
    """(C, rank, the full rank), where Q·C is the conjugate transpose of the pseudo-inverse of M."""

    label = "PseudoInverse"
    factors, cubes = 9, 11

    def __call__(self, r: Matrix, rows: int, *small: Matrix) -> Outputs:
        u, s, vh = thin_svd(r)
        rank = self.rank(s, r, rows)
        if rank and s[rank - 1] < 1 / float(np.finfo(r.dtype).max):
            raise LinAlgError("the pseudo-inverse overflows: scale a up, or give a larger cut-off")
        return (u[:, :rank] / s[:rank]) @ vh[:rank], rank, len(s)

    @property
    def is_default(self) -> bool:
        """Whether the caller has chosen no cut-off, and so may not expect a direction to be dropped."""
        return self.rtol is None and not self.atol

    def warning(self, outputs: Outputs) -> str | None:
        return pinv_warning(*outputs[1:]) if self.is_default and outputs[1] < outputs[2] else None


def pinv_warning(rank: int, full: int) -> str:
    return (
        f"a has rank {rank}, not {full}, by the default cut-off, so pinv drops directions. That also happens "
        "to columns in small units: scale them or use lstsq, or give rtol if it is meant"
    )


@dataclass(frozen=True)
class SvdFromR(FromR):
    """(C, s, the small factor, unsigned), for the `keep` leading values of A = M, or A = Mᵀ if `transposed`.

    With `signs`, each row of A's Vᴴ gets a positive sum or, if that is lost in rounding, a positive largest
    entry. If `transposed` those rows are long: M ends in a column of ones, which yields their sums, and
    `unsigned` marks those whose signs `with_signs` must still take from their largest entries.
    """

    label = "Svd"
    transposed: bool
    signs: bool
    keep: int | None = None

    @property
    def has_ones(self) -> bool:
        return self.transposed and self.signs

    def __call__(self, r: Matrix, rows: int, *small: Matrix) -> Outputs:
        n = r.shape[1] - self.has_ones
        u, s, vh = thin_svd(r[:n, :n])
        u, s, vh = u[:, : self.keep], s[: self.keep], vh[: self.keep]
        unsigned = np.zeros(len(s), bool)
        if self.signs and len(s):
            sums = r[:n, n].conj() @ u if self.transposed else vh.sum(1)
            eps, length = np.finfo(r.dtype).eps, rows if self.transposed else n
            unsigned = np.abs(sums) * s <= np.maximum(eps**0.5 * s, 8 * eps * length**0.5 * s[0])
            if self.transposed and n >= MANY_COLUMNS:
                # A null vector is arbitrary, so no rule makes it unique, and none is worth a pass.
                is_null = s <= 8 * eps * n**0.5 * s[0]
                unsigned &= ~is_null | (np.abs(sums) <= max(eps**0.5, 8 * eps * length**0.5))
            others = 1 if self.transposed else peaks(vh.T, r.dtype)[1]
            phase = phases(np.where(unsigned, others, sums))
            phase = phase.conj() if self.transposed else phase
            u, vh = u * phase, vh * phase.conj()[:, None]
        return np.pad(u, ((0, len(r) - len(u)), (0, 0))), s, vh.T if self.transposed else vh, unsigned


def peaks(columns: Matrix, precision: np.dtype[Any], sizes: Matrix | None = None) -> tuple[Matrix, Matrix]:
    """For each column: the largest size, and the first entry that reaches it to within rounding."""
    if not columns.size:
        return np.zeros(columns.shape[1]), np.zeros(columns.shape[1], columns.dtype)
    sizes = np.abs(columns) if sizes is None else sizes
    largest = sizes.max(0)
    first = (sizes >= largest * (1 - np.finfo(precision).eps ** 0.5)).argmax(0)
    return largest, columns[first, np.arange(len(first))]


def joined_peaks(found: list[tuple[Matrix, Matrix]], precision: np.dtype[Any]) -> tuple[Matrix, Matrix]:
    """`peaks` of several pieces of the same columns, from top to bottom."""
    sizes, entries = map(np.array, zip(*found, strict=True))
    return peaks(entries, precision, sizes)


def with_signs(outputs: Outputs, precision: np.dtype[Any], *found: tuple[Matrix, Matrix]) -> Outputs:
    """The outputs of a transposed `SvdFromR`, given the `peaks` of its unsigned long vectors."""
    c, s, small, unsigned = outputs
    phase = np.ones(len(s), c.dtype)
    phase[unsigned] = phases(joined_peaks(list(found), precision)[1])
    return c * phase.conj(), s, small * phase, np.zeros_like(unsigned)

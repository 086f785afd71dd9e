"""Single steps and direct solutions, from NumPy and SciPy alone; and a way to impose a plan."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import scipy.ndimage
import scipy.sparse
import scipy.sparse.linalg

from daskblas.algorithms.stencil import steps as halo
from daskblas.core import grid as g

_PAD_MODES = {"fixed": "edge", "periodic": "wrap", "reflect": "symmetric"}


def _each(value, ndim):
    return list(value) if isinstance(value, tuple | list) else [value] * ndim


def padded(u, radius, boundary):
    for axis, kind in enumerate(_each(boundary, u.ndim)):
        widths = [(radius[axis] * (i == axis),) * 2 for i in range(u.ndim)]
        u = np.pad(u, widths, _PAD_MODES[kind])
    return u


def frozen(shape, radius, boundary, fixed=None):
    mask = np.zeros(shape, bool) | (False if fixed is None else fixed)
    for i, n, r, kind in zip(np.indices(shape), shape, radius, _each(boundary, len(shape)), strict=True):
        mask |= (kind == "fixed") & ((i < r) | (i >= n - r))
    return mask


def jacobi_steps(u, steps, source=None, spacing=1.0, boundary="fixed", omega=1.0, fixed=None):
    """With one spacing, these are daskblas's operations in its order, so the bits agree."""
    ndim, real, h = u.ndim, u.dtype.type, _each(spacing, u.ndim)
    keep, diagonal = frozen(u.shape, [1] * ndim, boundary, fixed), sum(2 / x**2 for x in h)
    for _ in range(steps):
        wide = padded(u, [1] * ndim, boundary)
        sides = [
            (
                h[axis],
                wide[
                    tuple(slice(1 + s * (i == axis), 1 + s * (i == axis) + n) for i, n in enumerate(u.shape))
                ],
            )
            for axis in range(ndim)
            for s in (-1, 1)
        ]
        if len(set(h)) == 1:
            new, factor = sum(side for _, side in sides) * real(1 / (2 * ndim)), h[0] ** 2 / (2 * ndim)
        else:
            new, factor = sum(side * real(1 / x**2 / diagonal) for x, side in sides), 1 / diagonal
        if source is not None:
            new = new + real(factor) * np.asarray(source, u.dtype)
        u = np.where(keep, u, new if omega == 1 else u + real(omega) * (new - u))
    return u


def stencil_steps(u, weights, steps, boundary="fixed"):
    radius = [n // 2 for n in weights.shape]
    keep = frozen(u.shape, radius, boundary)
    inside = tuple(slice(r, r + n) for r, n in zip(radius, u.shape, strict=True))
    for _ in range(steps):
        u = np.where(keep, u, scipy.ndimage.correlate(padded(u, radius, boundary), weights)[inside])
    return u


def poisson_system(u, source=0.0, spacing=1.0, boundary="fixed", fixed=None):
    """A and b of A x = b for the cells that may change, and the mask of those cells."""
    total = scipy.sparse.csr_array((u.size, u.size))
    for axis, (n, h, kind) in enumerate(
        zip(u.shape, _each(spacing, u.ndim), _each(boundary, u.ndim), strict=True)
    ):
        rows = np.pad(np.eye(n), [(1, 1), (0, 0)], _PAD_MODES[kind])
        second = scipy.sparse.csr_array((2 * rows[1:-1] - rows[2:] - rows[:-2]) / h**2)
        before, after = (
            scipy.sparse.eye_array(int(np.prod(s))) for s in (u.shape[:axis], u.shape[axis + 1 :])
        )
        total = total + scipy.sparse.kron(scipy.sparse.kron(before, second), after).tocsr()
    free = ~frozen(u.shape, [1] * u.ndim, boundary, fixed)
    flat = free.ravel()
    b = np.broadcast_to(source, u.shape)[free] - total[flat][:, ~flat] @ u[~free]
    return total[flat][:, flat], b, free


def poisson_solution(u, *args, **options):
    a, b, free = poisson_system(u, *args, **options)
    x = u.astype("f8")
    x[free] = scipy.sparse.linalg.spsolve(a.tocsc(), b)
    return x


@contextmanager
def forced(choice):
    """Grids as small as a test's get one pass, so impose (depth, resident, tiles along an axis)."""
    plan_halo = halo.plan_halo

    def plan(problem, target, machine):
        depth, resident, parts = choice
        tiles = tuple(g.coarsen(edges, g.ceil_div(len(edges) - 1, parts)) for edges in target.grid)
        passes = max(1, g.ceil_div(problem.steps, depth))
        chosen = plan_halo(problem, target, machine)
        return replace(chosen, tiles=tiles, depth=depth, passes=passes, resident=resident and passes > 1)

    with mock.patch.object(halo, "plan_halo", plan if choice else plan_halo):
        yield

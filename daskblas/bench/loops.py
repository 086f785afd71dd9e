"""Jacobi steps as a user would write them: a plain compiled loop, and `map_overlap`."""

from __future__ import annotations

from typing import Any

import dask
import dask.array as da
import numba
import numpy as np

import daskblas


def _loop(old: Any, new: Any, steps: int) -> Any:
    for _ in range(steps):
        for i in numba.prange(1, old.shape[0] - 1):
            for j in range(1, old.shape[1] - 1):
                new[i, j] = 0.25 * (old[i - 1, j] + old[i + 1, j] + old[i, j - 1] + old[i, j + 1])
        old, new = new, old
    return old


_parallel_loop = numba.njit(parallel=True)(_loop)
_serial_loop = numba.njit(nogil=True, cache=True)(_loop)


def parallel_steps(old: Any, new: Any, steps: int) -> Any:
    """Overwrites both arrays, which start equal."""
    return _parallel_loop(old, new, steps)


def use_threads(threads: int) -> None:
    numba.set_num_threads(min(threads, numba.get_num_threads()))
    _parallel_loop(np.zeros((3, 3)), np.zeros((3, 3)), 1)


def block_steps(block: Any, steps: int) -> Any:
    return _serial_loop(block.copy(), block.copy(), steps)


def array_step(block: Any) -> Any:
    new = block.copy()
    new[1:-1, 1:-1] = 0.25 * (block[:-2, 1:-1] + block[2:, 1:-1] + block[1:-1, :-2] + block[1:-1, 2:])
    return new


def stepwise(u: da.Array, steps: int) -> da.Array:
    for _ in range(steps):
        u = u.map_overlap(array_step, depth=1, boundary="none", meta=u._meta)
    return u


def deep_halo(u: da.Array, steps: int) -> da.Array:
    """In two passes, which was the quickest of halos from 50 to 200 deep for 200 steps."""
    for depth in (steps // 2, steps - steps // 2):
        u = u.map_overlap(block_steps, depth=depth, boundary="none", meta=u._meta, steps=depth)
    return u


def load_kernels() -> None:
    """Compiling is left out of every contender's time."""
    block_steps(np.zeros((3, 3)), 1)
    with dask.config.set(scheduler="sync"):
        daskblas.jacobi(np.zeros((3, 3)), 1).compute()

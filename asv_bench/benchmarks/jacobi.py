"""The stencil workloads, beside a compiled loop in RAM and `map_overlap`."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from typing import Any

import dask
import dask.array as da
import numba
import numpy as np
import zarr

import daskblas

from ._harness import SHRINK, Sample, Workload, figures, interleaved, on_cluster, timed, write_gaussian

N, LARGE, CHUNK, STEPS = 8192 // SHRINK, 25_000 // SHRINK, 1024 // SHRINK, 200 // SHRINK
SINGLE_STEPS = max(1, STEPS // 20)
"""`map_overlap` for each step runs this many, and its time is scaled to `STEPS`."""
DEEP_CHUNK, DEEP_DEPTH = 2 * CHUNK, STEPS // 2
"""The quickest of those tried, with chunks from 512 to 2048 and halos from 50 to 200."""


def _loop(old: Any, new: Any, steps: int) -> Any:
    for _ in range(steps):
        for i in numba.prange(1, old.shape[0] - 1):
            for j in range(1, old.shape[1] - 1):
                new[i, j] = 0.25 * (old[i - 1, j] + old[i + 1, j] + old[i, j - 1] + old[i, j + 1])
        old, new = new, old
    return old


_parallel_loop = numba.njit(parallel=True)(_loop)
_serial_loop = numba.njit(nogil=True, cache=True)(_loop)


def _block_steps(block: Any, steps: int) -> Any:
    return _serial_loop(block.copy(), block.copy(), steps)


def _numpy_step(block: Any) -> Any:
    new = block.copy()
    new[1:-1, 1:-1] = 0.25 * (block[:-2, 1:-1] + block[2:, 1:-1] + block[1:-1, :-2] + block[1:-1, 2:])
    return new


def _load_kernels() -> None:
    """Compiling is left out of every contender's time."""
    _block_steps(np.zeros((3, 3)), 1)
    with dask.config.set(scheduler="sync"):
        daskblas.jacobi(np.zeros((3, 3)), 1).compute()


def _with_daskblas(path: str) -> None:
    daskblas.to_zarr(daskblas.jacobi(daskblas.from_zarr(path), STEPS), "out.zarr")


def _per_step(path: str) -> None:
    u = da.from_zarr(path)
    for _ in range(SINGLE_STEPS):
        u = u.map_overlap(_numpy_step, depth=1, boundary="none", meta=u._meta)
    u.to_zarr("out.zarr", compressors=None)


def _deep_halo(path: str) -> None:
    u = da.from_zarr(path, chunks=DEEP_CHUNK)
    for _ in range(STEPS // DEEP_DEPTH):
        u = u.map_overlap(_block_steps, depth=DEEP_DEPTH, boundary="none", meta=u._meta, steps=DEEP_DEPTH)
    u.to_zarr("out.zarr", compressors=None)


def _check(path: str, steps: int) -> None:
    """Every bit of a band along each axis, which crosses all seams between tiles, against the plain loop."""
    u, out = zarr.open_array(path), zarr.open_array("out.zarr")
    for axis in (0, 1):
        band, wide = ((slice(None),) * axis + (slice(n),) for n in (16, 17 + steps))
        if not np.array_equal(out[band], _block_steps(u[wide], steps)[band]):
            raise AssertionError("the result is not that of single steps")


def _on_disk(contender: Callable[[str], None], path: str, steps: int = STEPS) -> Callable[[], Sample]:
    def measure() -> Sample:
        sample = on_cluster(lambda: contender(path), prepare=_load_kernels)
        _check(path, steps)
        shutil.rmtree("out.zarr")
        return sample | {"seconds": sample["seconds"] * STEPS / steps}

    return measure


def _with_rate(sample: Sample, side: int) -> Sample:
    return sample | {"updates_per_second": side**2 * STEPS / sample["seconds"]}


class W6(Workload):
    """200 Jacobi steps on 8192², zarr to zarr on local disk."""

    params = (
        [
            "seconds: daskblas / numba",
            "seconds: deep_halo / daskblas",
            "seconds: per_step / daskblas",
            "numba.seconds",
            "numba.spread",
            *figures("daskblas"),
            *figures("deep_halo"),
            *figures("per_step"),
        ],
    )

    def setup_cache(self) -> dict[str, Sample]:
        write_gaussian("u.zarr", (N, N), CHUNK, 0)
        old = zarr.load("u.zarr")
        new = old.copy()
        _load_kernels()
        _parallel_loop(old, new, 2)
        contenders = {
            "numba": lambda: timed(lambda: _parallel_loop(old, new, STEPS)),
            "daskblas": _on_disk(_with_daskblas, "u.zarr"),
            "deep_halo": _on_disk(_deep_halo, "u.zarr"),
        }
        return interleaved(contenders) | interleaved(
            {"per_step": _on_disk(_per_step, "u.zarr", SINGLE_STEPS)}, 1
        )


class W6Large(Workload):
    """W6, and the same steps on 25,000² (5 GB)."""

    params = (["updates_per_second: large / W6", *figures("W6"), *figures("large")],)

    def setup_cache(self) -> dict[str, Sample]:
        sides = {"W6": N, "large": LARGE}
        for name, side in sides.items():
            write_gaussian(f"{name}.zarr", (side, side), CHUNK, 0)
        _load_kernels()
        results = interleaved({name: _on_disk(_with_daskblas, f"{name}.zarr") for name in sides})
        return {name: _with_rate(results[name], side) for name, side in sides.items()}


class Poisson(Workload):
    """−∇²x = f on the unit square to rtol 1e-8, for x = exp(s + t) · sin(πs) · sin(2πt), on three grids."""

    params = (["fine.steps", "fine.seconds", "fine.error", "error: middle / fine", "error: coarse / middle"],)

    def setup_cache(self) -> dict[str, Sample]:
        _load_kernels()
        return {
            name: self._solve(N // part + 1) for name, part in (("coarse", 32), ("middle", 16), ("fine", 8))
        }

    @staticmethod
    def _solve(n: int) -> Sample:
        # exp(s) · sin(k·s) is the imaginary part of exp(z·s) for z = 1 + k·i.
        rates, s = 1 + 1j * np.pi * np.array([[1], [2]]), np.linspace(0, 1, n)
        (a, b), (a2, b2) = np.exp(rates * s).imag, (rates**2 * np.exp(rates * s)).imag
        exact, f, results = np.outer(a, b), -np.outer(a2, b) - np.outer(a, b2), []

        def solve() -> None:
            results.append(daskblas.solve_poisson(np.zeros((n, n)), f, spacing=s[1], rtol=1e-8))

        sample = on_cluster(solve, prepare=_load_kernels)
        [result] = results
        if not result.converged:
            raise AssertionError(repr(result))
        return sample | {"steps": result.steps, "error": float(np.abs(result.x.compute() - exact).max())}

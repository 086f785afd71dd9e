"""The square factorisations, beside SciPy or NumPy in RAM and dask.array."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
import scipy.linalg
import zarr

import daskblas

from ._harness import (
    SHRINK,
    Sample,
    Workload,
    check_product,
    figures,
    interleaved,
    on_cluster,
    timed,
    write_gaussian,
)

CHUNK = 1024 // SHRINK


def _write_definite(path: str, n: int) -> None:
    """Symmetric Gaussian entries, with a diagonal that outweighs the spectrum's edge of 2·√(2n)."""
    write_gaussian("x.zarr", (n, n), CHUNK, 0)
    x = daskblas.from_zarr("x.zarr")
    daskblas.to_zarr(x + x.T + 4 * n**0.5 * da.eye(n, chunks=CHUNK), path)
    shutil.rmtree("x.zarr")


def _cholesky_with_daskblas() -> None:
    daskblas.to_zarr(daskblas.linalg.cholesky(daskblas.from_zarr("a.zarr")), "u.zarr")


def _cholesky_with_dask() -> None:
    da.linalg.cholesky(da.from_zarr("a.zarr")).to_zarr("u.zarr", compressors=None)


def _cholesky(contender: Callable[[], None]) -> Callable[[], Sample]:
    def measure() -> Sample:
        sample, u = on_cluster(contender), da.from_zarr("u.zarr")
        check_product(u.T, u, da.from_zarr("a.zarr"))
        shutil.rmtree("u.zarr")
        return sample

    return measure


class W7(Workload):
    """Cholesky of 12288², zarr to zarr."""

    params = (
        [
            "seconds: daskblas / scipy",
            "seconds: dask / daskblas",
            "scipy.seconds",
            *figures("daskblas"),
            *figures("dask"),
        ],
    )

    def setup_cache(self) -> dict[str, Sample]:
        _write_definite("a.zarr", 12288 // SHRINK)
        a = zarr.load("a.zarr")
        return interleaved(
            {
                "scipy": lambda: timed(lambda: scipy.linalg.cholesky(a, check_finite=False)),
                "daskblas": _cholesky(_cholesky_with_daskblas),
                "dask": _cholesky(_cholesky_with_dask),
            }
        )


class W7Large(Workload):
    """Cholesky of 24,576² (4.5 GiB), against the rate of NumPy's product of 6144² in RAM."""

    params = (["flops_per_second: daskblas / numpy", *figures("daskblas")],)

    def setup_cache(self) -> dict[str, Sample]:
        n, side = 24576 // SHRINK, 6144 // SHRINK
        _write_definite("a.zarr", n)
        x, y, out = np.random.default_rng(0).standard_normal((3, side, side))
        results = interleaved(
            {
                "numpy": lambda: timed(lambda: np.matmul(x, y, out=out)),
                "daskblas": _cholesky(_cholesky_with_daskblas),
            }
        )
        flops = {"numpy": 2 * side**3, "daskblas": n**3 / 3}
        return {name: x | {"flops_per_second": flops[name] / x["seconds"]} for name, x in results.items()}


class W8(Workload):
    """`solve` for a general 8192² and one right-hand side. "error" is the backward error."""

    params = (
        [
            "seconds: daskblas / numpy",
            "seconds: dask / daskblas",
            "numpy.seconds",
            "numpy.error",
            *figures("daskblas", "error"),
            *figures("dask", "error"),
        ],
    )

    def setup_cache(self) -> dict[str, Sample]:
        n = 8192 // SHRINK
        write_gaussian("a.zarr", (n, n), CHUNK, 0)
        write_gaussian("b.zarr", (n,), CHUNK, 1)
        a, b = zarr.load("a.zarr"), zarr.load("b.zarr")

        def checked(timer: Callable[..., Sample], solve: Callable[[], Any], most: float = 1e-14) -> Sample:
            found = []
            sample = timer(lambda: found.append(solve()))
            error = np.abs(a @ found[0] - b).max() / (scipy.linalg.norm(a, np.inf) * np.abs(found[0]).max())
            if not error < most:
                raise AssertionError(f"the backward error is {error:.1e}")
            return sample | {"error": float(error)}

        def stored(library: Any) -> Callable[[], Any]:
            return lambda: library.linalg.solve(*map(library.from_zarr, ("a.zarr", "b.zarr"))).compute()

        return interleaved(
            {
                "numpy": lambda: checked(timed, lambda: np.linalg.solve(a, b)),
                "daskblas": lambda: checked(on_cluster, stored(daskblas)),
                "dask": lambda: checked(on_cluster, stored(da), most=1e-6),  # it pivots only inside blocks
            }
        )

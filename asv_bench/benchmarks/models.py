"""Ridge regression beside `lstsq`, and solves that a Gaussian process needs beside SciPy in RAM."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.linalg
import zarr

import daskblas
from daskblas import linalg
from daskblas.bench import inputs

from ._harness import SHRINK, Sample, Workload, interleaved, on_cluster, testbed, timed, write_gaussian

ALPHAS = np.geomspace(1e-9, 1e4, 20)


class Ridge(Workload):
    """20 penalties on W5's matrix, 2²¹ × 128. The target is 1.2 times one `lstsq`."""

    params = (
        [
            *(f"seconds: {name} / lstsq" for name in ("ridge", "intercept", "weighted")),
            *(f"{name}.seconds" for name in ("lstsq", "ridge")),
            *(f"weighted.{name}" for name in ("peak_bytes", "spilled_bytes")),
        ],
    )

    def setup_cache(self) -> dict[str, Sample]:
        rows, chunk = max(2**21 // SHRINK**2, 1024), max(32768 // SHRINK**2, 256)
        with testbed():
            for name, x in zip("ab", inputs.regression(rows, 128, chunk), strict=True):
                daskblas.to_zarr(x.values(), f"{name}.zarr")
            a, b = daskblas.from_zarr("a.zarr"), daskblas.from_zarr("b.zarr")
            daskblas.to_zarr(1 + da.sin(b) ** 2, "w.zarr")
            ridge, found = partial(linalg.ridge, a, b, ALPHAS), {}
            ways = {
                "lstsq": partial(linalg.lstsq, a, b),
                "ridge": ridge,
                "intercept": partial(ridge, intercept=True),
                "weighted": partial(ridge, intercept=True, weights=daskblas.from_zarr("w.zarr")),
            }

            def run(name: str) -> Sample:
                return on_cluster(lambda: found.update({name: dask.compute(*ways[name]())[0]}))

            run("lstsq")  # the workers' imports, and the page cache
            results = interleaved({name: partial(run, name) for name in ways})
        np.testing.assert_allclose(found["ridge"][0], found["lstsq"], atol=1e-3)
        return results


def _beside_ram(ours: Callable[[], Any], in_ram: Callable[[], Any], part: Any = ...) -> dict[str, Sample]:
    """Ours goes to zarr. `part` of it is compared."""
    found = []

    def stored() -> Sample:
        sample = on_cluster(lambda: daskblas.to_zarr(ours(), "x.zarr"))
        np.testing.assert_allclose(zarr.open_array("x.zarr")[part], found.pop(), rtol=1e-7, atol=1e-11)
        shutil.rmtree("x.zarr")
        return sample

    return interleaved(
        {"ram": lambda: timed(lambda: found.append(in_ram()[part].copy())), "daskblas": stored}
    )


_FIGURES = ["seconds: daskblas / ram", *(f"daskblas.{x}" for x in ("seconds", "peak_bytes", "spilled_bytes"))]


class ManyColumns(Workload):
    """`solve` of 256² against 256 × 10⁶, zarr to zarr."""

    params = (_FIGURES,)

    def setup_cache(self) -> dict[str, Sample]:
        n, k = max(8, 256 // SHRINK), max(100, 10**6 // SHRINK**2)
        a = np.random.default_rng(0).standard_normal((n, n)) + n**0.5 * np.eye(n)
        with testbed():
            write_gaussian("b.zarr", (n, k), (n, k // 100), 1)
            in_ram = partial(np.linalg.solve, a, zarr.load("b.zarr"))
            return _beside_ram(lambda: linalg.solve(a, daskblas.from_zarr("b.zarr")), in_ram, np.s_[:, -50:])


class InverseDiagonal(Workload):
    """Of a positive definite 8192², beside LAPACK's potrf and trtri."""

    params = (_FIGURES,)

    def setup_cache(self) -> dict[str, Sample]:
        def in_ram(a: Any) -> Any:
            inverse, _ = scipy.linalg.lapack.dtrtri(
                scipy.linalg.cholesky(a.T, True, check_finite=False), 1, 0, 1
            )
            return np.einsum("ij,ij->j", inverse, inverse)

        with testbed():
            daskblas.to_zarr(
                inputs.definite(max(48, 8192 // SHRINK), max(12, 1024 // SHRINK)).values(), "a.zarr"
            )
            ours = partial(linalg.inv_diagonal, daskblas.from_zarr("a.zarr"), assume_a="pos")
            return _beside_ram(ours, partial(in_ram, zarr.load("a.zarr")))

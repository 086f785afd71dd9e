"""Block Jacobi, beside LAPACK in RAM."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from typing import Any

import dask
import numpy as np
import scipy.linalg
import zarr

import daskblas

from ._harness import SHRINK, Sample, Workload, interleaved, on_cluster, timed, write_gaussian

N, CHUNK = max(48, 4096 // SHRINK), max(12, 512 // SHRINK)
MEMORY = 3 * 8 * N * N
"""Three copies of the matrix: too little for LAPACK on one worker, at any size."""
FIGURES = [
    "seconds: daskblas / lapack",
    "lapack.seconds",
    "lapack.error",
    *(f"daskblas.{name}" for name in ("seconds", "peak_bytes", "spilled_bytes", "restarts", "error")),
]


def _error(a: Any, left: Any, values: Any, right: Any) -> float:
    """The worst of the residual and the losses of orthogonality, along a random vector."""
    x = np.random.default_rng(0).standard_normal(len(values))
    errors = [(a @ (right @ x) - left @ (values * x)) / abs(values).max()]
    errors += [q.T @ (q @ x) - x for q in (left, right)]
    if not (error := max(map(np.linalg.norm, errors)) / np.linalg.norm(x)) < 1e-13:
        raise AssertionError(f"the decomposition is wrong by {error:.1e}")
    return float(error)


def _compared(name: str, a: Any, factors: Callable[..., Any], **options: Any) -> dict[str, Sample]:
    def lapack() -> Sample:
        found: list[Any] = []
        driver = {"driver": "evd"} if name == "eigh" and not options else {}
        sample = timed(lambda: found.extend(getattr(scipy.linalg, name)(a, **driver, **options)))
        return sample | {"error": _error(a, *factors(*found))}

    def tiled() -> Sample:
        paths: list[str] = []

        def work() -> None:
            with dask.config.set({"daskblas.memory": MEMORY}):
                results = getattr(daskblas.linalg, name)(daskblas.from_zarr("a.zarr"), **options)
                paths.extend(f"results/{i}.zarr" for i in range(len(results)))
                daskblas.to_zarr_many(dict(zip(paths, results, strict=True)))

        sample = on_cluster(work) | {"error": _error(a, *factors(*map(zarr.load, paths)))}
        shutil.rmtree("results")
        return sample

    return interleaved({"lapack": lapack, "daskblas": tiled}, repeats=1)


class JacobiSvd(Workload):
    """The SVD of a Gaussian 4096², zarr to zarr."""

    params = (FIGURES,)

    def setup_cache(self) -> dict[str, Sample]:
        write_gaussian("a.zarr", (N, N), CHUNK, 0, overwrite=True)
        return _compared("svd", zarr.load("a.zarr"), lambda u, s, vh: (u, s, vh.T))


def _symmetric() -> Any:
    write_gaussian("a.zarr", (N, N), CHUNK, 0, overwrite=True)
    a = np.tril(zarr.load("a.zarr"))
    return a + np.tril(a, -1).T


class JacobiEigh(Workload):
    """All eigenpairs of a symmetric Gaussian 4096², zarr to zarr."""

    params = (FIGURES,)

    def setup_cache(self) -> dict[str, Sample]:
        return _compared("eigh", _symmetric(), lambda w, v: (v, w, v))


class LeadingEigh(Workload):
    """Its ten largest eigenpairs. They lie close together, which is hard for Lanczos."""

    params = (FIGURES,)

    def setup_cache(self) -> dict[str, Sample]:
        return _compared("eigh", _symmetric(), lambda w, v: (v, w, v), subset_by_index=[N - 10, N - 1])

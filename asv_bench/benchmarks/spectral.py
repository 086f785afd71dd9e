"""Full spectra on tiles, zarr to zarr, beside LAPACK in RAM."""

from __future__ import annotations

import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import dask
import numpy as np
import scipy.linalg
import zarr

import daskblas

from ._harness import REPEATS, SHRINK, Sample, Workload, interleaved, on_cluster, testbed, timed

N = max(48, 6144 // SHRINK)
FIGURES = [
    "seconds: daskblas / lapack",
    "lapack.seconds",
    "lapack.error",
    *(
        f"daskblas.{x}"
        for x in ("seconds", "peak_bytes", "spilled_bytes", "restarts", "scratch_copies", "error")
    ),
]


def _stored(a: Any) -> Any:
    zarr.create_array("a.zarr", data=a, chunks=(N // 6,) * 2, compressors=None, overwrite=True)
    return a


def _gaussian(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape)


def _kinship(n: int) -> Any:
    x = _gaussian(n, n // 2)
    return _stored(x @ x.T / n)


def _error(a: Any, *found: Any) -> float:
    """The worst of the residual and the losses of orthogonality, along a random vector; or of the values."""
    if len(found) == 1:
        errors = [abs(np.linalg.norm(found[0]) / np.linalg.norm(a) - 1), abs(found[0].sum() / a.trace() - 1)]
    else:
        left, values, right = (found[1], *found) if len(found) == 2 else (*found[:2], found[2].T)
        x = _gaussian(len(values))
        parts = [
            (a @ (right @ x) - left @ (values * x)) / abs(values).max(),
            *(q.T @ (q @ x) - x for q in (left, right)),
        ]
        errors = [np.linalg.norm(part) / np.linalg.norm(x) for part in parts]
    if not (error := max(errors)) < 1e-13:
        raise AssertionError(f"the decomposition is wrong by {error:.1e}")
    return float(error)


@contextmanager
def _scratch_sizes() -> Iterator[list[int]]:
    """Gives the run a scratch of its own, and measures that five times a second."""
    sizes, done, root = [0], threading.Event(), os.path.abspath("scratch")

    def watch() -> None:
        while not done.wait(0.2):
            sizes.append(0)
            for path in (os.path.join(folder, name) for folder, _, names in os.walk(root) for name in names):
                with suppress(FileNotFoundError):
                    sizes[-1] += os.path.getsize(path)

    (watcher := threading.Thread(target=watch)).start()
    try:
        with dask.config.set({"daskblas.scratch": root}):
            yield sizes
    finally:
        done.set()
        watcher.join()


def _several(found: Any) -> tuple[Any, ...]:
    return tuple(found) if isinstance(found, tuple) else (found,)


def _on_tiles(name: str, a: Any, **options: Any) -> Sample:
    paths: list[str] = []

    def work() -> None:
        results = _several(getattr(daskblas.linalg, name)(daskblas.from_zarr("a.zarr"), **options))
        paths.extend(f"results/{i}.zarr" for i in range(len(results)))
        daskblas.to_zarr_many(dict(zip(paths, results, strict=True)))

    # A shrunken matrix would fit a task.
    with (
        _scratch_sizes() as sizes,
        dask.config.set({"daskblas.memory": max(2 * a.nbytes, 64_000)} if SHRINK > 1 else {}),
    ):
        sample = on_cluster(work)
    sample |= {"error": _error(a, *map(zarr.load, paths)), "scratch_copies": max(sizes) / a.nbytes}
    shutil.rmtree("results")
    return sample


def _compared(
    name: str, a: Any, peer: Callable[[Any], Any], repeats: int = REPEATS, **options: Any
) -> dict[str, Sample]:
    def lapack() -> Sample:
        found: list[Any] = []
        sample = timed(lambda: found.extend(_several(peer(a))))
        return sample | {"error": _error(a, *found)}

    with testbed():
        return interleaved({"daskblas": lambda: _on_tiles(name, a, **options), "lapack": lapack}, repeats)


class Eigh(Workload):
    """E1: all eigenpairs of X·Xᵀ/n, for a Gaussian X of 6144 × 3072."""

    params = (FIGURES,)

    def setup_cache(self) -> dict[str, Sample]:
        return _compared("eigh", _kinship(N), np.linalg.eigh)


class Eigvalsh(Workload):
    """E2: its eigenvalues."""

    params = (FIGURES,)

    def setup_cache(self) -> dict[str, Sample]:
        return _compared("eigvalsh", _kinship(N), np.linalg.eigvalsh)


class Svd(Workload):
    """E3: the SVD of a Gaussian 6144²."""

    params = (FIGURES,)

    def setup_cache(self) -> dict[str, Sample]:
        return _compared("svd", _stored(_gaussian(N, N)), np.linalg.svd)


class Growth(Workload):
    """E1 at twice the order."""

    params = (["seconds: twice / once", "twice.peak_bytes", "twice.spilled_bytes", "twice.scratch_copies"],)

    def setup_cache(self) -> dict[str, Sample]:
        with testbed():
            sizes = {
                "once": lambda: _on_tiles("eigh", _kinship(N)),
                "twice": lambda: _on_tiles("eigh", _kinship(2 * N)),
            }
            return interleaved(sizes, repeats=1)


class LeadingEigh(Workload):
    """The ten largest eigenpairs of E1's matrix. They lie close together, which is hard for Lanczos."""

    params = (FIGURES,)

    def setup_cache(self) -> dict[str, Sample]:
        subset = {"subset_by_index": [N - 10, N - 1]}
        return _compared("eigh", _kinship(N), lambda a: scipy.linalg.eigh(a, **subset), 1, **subset)


class JacobiEigh(Workload):
    """E1 at half the order, by block Jacobi."""

    params = (FIGURES,)

    def setup_cache(self) -> dict[str, Sample]:
        return _compared("eigh", _kinship(N // 2), np.linalg.eigh, 1, method="jacobi")

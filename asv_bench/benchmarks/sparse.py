"""Products of stored sparse counts on two workers, beside SciPy in RAM."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import zarr
from scipy.sparse.linalg import eigsh

import daskblas

from ._harness import SHRINK, Sample, Workload, interleaved, on_cluster, timed
from .pca import S1, _loaded

FIGURES = ["seconds: daskblas / scipy", "daskblas.seconds", "daskblas.peak_bytes", "daskblas.spilled_bytes"]
WIDTH = 50


def _beside_scipy(ours: Callable[[], Any], theirs: Callable[[], Any], rtol: float) -> dict[str, Sample]:
    found = {}

    def stored() -> Sample:
        shutil.rmtree("sparse.zarr", ignore_errors=True)
        return on_cluster(lambda: daskblas.to_zarr(ours(), "sparse.zarr"))

    results = interleaved({"daskblas": stored, "scipy": lambda: timed(lambda: found.update(c=theirs()))})
    atol = rtol * np.abs(found["c"]).max()
    np.testing.assert_allclose(zarr.load("sparse.zarr"), found["c"], rtol=0, atol=atol)
    return results


class SparseTimesDense(Workload):
    """S1's matrix times 50 columns."""

    params = (FIGURES,)

    def setup_cache(self) -> dict[str, Sample]:
        a = _loaded(path := S1.stored())
        b = np.random.default_rng(0).standard_normal((a.shape[1], WIDTH), "f4")
        return _beside_scipy(lambda: daskblas.matmul(daskblas.open_matrix(path), b), lambda: a @ b, 1e-5)


class DenseTimesSparse(Workload):
    """50 rows times S1's matrix."""

    params = (FIGURES,)

    def setup_cache(self) -> dict[str, Sample]:
        a = _loaded(path := S1.stored())
        b = np.random.default_rng(0).standard_normal((WIDTH, a.shape[0]), "f4")
        left = daskblas.from_zarr(zarr.create_array("left.zarr", data=b, overwrite=True).store)
        return _beside_scipy(lambda: daskblas.matmul(left, daskblas.open_matrix(path)), lambda: b @ a, 1e-3)


class SparseGram(Workload):
    """The Gram matrix of a tenth of S1's rows."""

    params = (FIGURES,)

    def setup_cache(self) -> dict[str, Sample]:
        a = _loaded(path := S1.stored())[: S1.rows // SHRINK // 10]
        x = daskblas.open_matrix(path)[: a.shape[0]]
        return _beside_scipy(lambda: daskblas.gram(x), lambda: (a.T @ a).toarray(), 1e-5)


class SparseEigh(Workload):
    """The five largest eigenvalues of the Laplacian of a 200 × 201 grid, beside ARPACK."""

    params = (FIGURES,)

    def setup_cache(self) -> dict[str, Sample]:
        sides = (max(200 // SHRINK, 8) + i for i in (0, 1))
        lines = (scipy.sparse.diags_array([-1, 2.0, -1], offsets=[-1, 0, 1], shape=(n, n)) for n in sides)
        n = (a := scipy.sparse.kronsum(*lines, format="csr")).shape[0]
        return _beside_scipy(
            lambda: daskblas.linalg.eigvalsh(a, subset_by_index=[n - 5, n - 1]),
            lambda: np.sort(eigsh(a, 5, which="LA", return_eigenvectors=False)),
            1e-12,
        )

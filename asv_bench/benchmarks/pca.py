"""Principal components of stored sparse counts, beside scikit-learn in RAM and scanpy on Dask."""

from __future__ import annotations

import importlib.util
import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import zarr

import daskblas

from ._harness import SHRINK, Sample, Workload, interleaved, on_cluster, timed

K, FACTORS = (50, 60) if SHRINK == 1 else (5, 6)
WORKERS = [f"daskblas.{name}" for name in ("seconds", "peak_bytes", "spilled_bytes", "restarts", "passes")]
_ROWS_AT_ONCE, _TABLE, _CHUNK = 10_000, 2**18, 2**20
_FACTORS_IN_A_ROW, _BACKGROUND = 3, 0.3


class Counts(NamedTuple):
    """Each row draws its counts from a background and three factors, of which some are rarer."""

    rows: int
    columns: int
    draws: int
    """For each row, on average; as many as give the workload's share of non-zeros."""

    def stored(self) -> str:
        m, n = self.rows // SHRINK, max(self.columns // SHRINK, 100)
        path = Path(os.environ.get("DASKBLAS_BENCH_DATA", "."), f"counts-{m}-{n}.zarr")
        if not path.exists():
            _write(partial_path := path.with_suffix(".partial"), m, n, self.draws * n / self.columns)
            partial_path.rename(path)
        return str(path)


S1, S2 = Counts(500_000, 4000, 318), Counts(200_000, 30_000, 620)


def _write(path: Path, m: int, n: int, draws: float) -> None:
    rng = np.random.default_rng(0)
    background = rng.lognormal(0, 0.7, n)
    rates = [background, *(background * rng.lognormal(0, 1.5, (FACTORS, n)))]
    tables = np.array([rng.choice(n, _TABLE, p=x / x.sum()) for x in rates], np.int32)
    shares = np.geomspace(1, 0.3, FACTORS)
    attributes = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": [m, n]}
    group = zarr.create_group(path, overwrite=True, attributes=attributes)
    create = partial(group.create_array, chunks=(max(_CHUNK // SHRINK**2, 2**12),), compressors=None)
    data, indices = create("data", shape=(0,), dtype="f4"), create("indices", shape=(0,), dtype="i4")
    indptr = [np.zeros(1, np.int64)]
    for start in range(0, m, _ROWS_AT_ONCE):
        count = min(_ROWS_AT_ONCE, m - start)
        lengths = rng.poisson(draws * rng.gamma(10, 0.1, count))
        factors = 1 + rng.choice(FACTORS, (count, _FACTORS_IN_A_ROW), p=shares / shares.sum())
        row = np.repeat(np.arange(count), lengths)
        source = factors[row, rng.integers(_FACTORS_IN_A_ROW, size=len(row))] * (
            rng.random(len(row)) > _BACKGROUND
        )
        places, counts = np.unique(
            row * n + tables[source, rng.integers(_TABLE, size=len(row))], return_counts=True
        )
        indptr.append(data.shape[0] + places.searchsorted(n * np.arange(1, count + 1)))
        data.append(counts.astype("f4"))
        indices.append((places % n).astype("i4"))
    create("indptr", data=np.concatenate(indptr).astype("i4"))


def _loaded(path: str) -> Any:
    group = zarr.open_group(path, mode="r")
    arrays = tuple(group[name][:] for name in ("data", "indices", "indptr"))
    return scipy.sparse.csr_matrix(arrays, tuple(group.attrs["shape"]))


def _daskblas(path: str, scale: bool) -> Sample:
    names = "scores", "components", "explained_variance", "mean", "scale", "passes"

    def work() -> None:
        fit = daskblas.linalg.pca(daskblas.open_matrix(path), K, scale=scale)
        daskblas.to_zarr_many({f"fit/{name}": getattr(fit, name) for name in names})

    shutil.rmtree("fit", ignore_errors=True)
    return on_cluster(work) | {"passes": float(zarr.open_array("fit/passes")[()])}


def _error(variances: Any) -> float:
    return float(np.abs(zarr.load("fit/explained_variance") / variances - 1).max())


def _check_in_double(a: Any) -> dict[str, float]:
    """With SciPy alone. An exact variance lies within the residual of each one that was found."""
    v, variances, mean, scale, scores = (
        zarr.load(f"fit/{name}").astype(float)
        for name in ("components", "explained_variance", "mean", "scale", "scores")
    )
    x, product = (v / scale).T.copy(), 0
    for start in range(0, a.shape[0], 10 * _ROWS_AT_ONCE):
        rows = slice(start, start + 10 * _ROWS_AT_ONCE)
        band = a[rows].astype(float)
        y = band @ x - mean @ x
        product += band.T @ y - np.outer(mean, y.sum(0))
        np.testing.assert_allclose(scores[rows], y, rtol=0, atol=1e-4 * np.abs(y).max())
    residuals = product / scale[:, None] / (a.shape[0] - 1) - v.T * variances
    if not (residual := (np.linalg.norm(residuals, axis=0) / variances).max()) <= 1e-4:
        raise AssertionError(f"the residual is {residual:.1e}")
    return {"residual": float(residual)}


def _beside_scikit_learn(counts: Counts) -> dict[str, Sample]:
    from sklearn.decomposition import PCA
    from sklearn.preprocessing import StandardScaler

    a, peer = _loaded(path := counts.stored()), PCA(K, svd_solver="arpack", random_state=0)

    def in_ram() -> Sample:
        sample = timed(lambda: peer.fit_transform(StandardScaler(with_mean=False).fit_transform(a)))
        return sample | {"difference": _error(peer.explained_variance_)}

    results = interleaved({"daskblas": partial(_daskblas, path, True), "sklearn": in_ram}, repeats=1)
    results["daskblas"] |= _check_in_double(a)
    return results


class PcaS1(Workload):
    """50 components, centred and scaled, and the scores, of 500,000 × 4000 with 7% non-zero."""

    params = (
        [
            "seconds: daskblas / sklearn",
            "sklearn.seconds",
            "sklearn.difference",
            "daskblas.residual",
            *WORKERS,
        ],
    )

    def setup_cache(self) -> dict[str, Sample]:
        return _beside_scikit_learn(S1)


class PcaS2(Workload):
    """The same for 200,000 × 30,000 with 2% non-zero, whose covariance matrix fits no worker."""

    params = PcaS1.params

    def setup_cache(self) -> dict[str, Sample]:
        return _beside_scikit_learn(S2)


def _import_scanpy() -> None:
    __import__("scanpy")


class PcaScanpy(Workload):
    """S1 without scaling, beside scanpy on the same cluster, if that is installed."""

    params = (
        [
            "seconds: scanpy / daskblas",
            "scanpy.seconds",
            "scanpy.difference",
            "scanpy.spilled_bytes",
            *WORKERS,
        ],
    )

    def setup_cache(self) -> dict[str, Sample]:
        if importlib.util.find_spec("scanpy") is None:
            return {}
        import anndata
        import scanpy

        path = S1.stored()

        def peer() -> Sample:
            def work() -> None:
                cells.X = anndata.experimental.read_elem_lazy(group, (min(_ROWS_AT_ONCE, m), n))
                scanpy.pp.pca(cells, K, svd_solver="covariance_eigh")
                cells.obsm["X_pca"].to_zarr("fit/scanpy")

            m, n = (group := zarr.open_group(path, mode="r")).attrs["shape"]
            cells = anndata.AnnData(shape=(m, n))
            return on_cluster(work, _import_scanpy) | {"difference": _error(cells.uns["pca"]["variance"])}

        return interleaved({"daskblas": partial(_daskblas, path, False), "scanpy": peer}, repeats=1)


class PcaRows(Workload):
    """S1 beside a tenth of its rows."""

    params = (["seconds: daskblas / tenth", "peak_bytes: daskblas / tenth", "tenth.passes", *WORKERS],)

    def setup_cache(self) -> dict[str, Sample]:
        sizes = {"tenth": S1._replace(rows=S1.rows // 10), "daskblas": S1}
        return interleaved({name: partial(_daskblas, x.stored(), True) for name, x in sizes.items()})

"""Ridge regression on stored rows: twenty penalties from one pass, and the best by cross-validation."""

import tempfile
from pathlib import Path

import dask
import dask.array as da
import numpy as np

import daskblas

ROWS, COLUMNS, ALPHAS = 40_000, 60, np.geomspace(1e-3, 1e6, 20)
truth = np.random.default_rng(0).standard_normal(COLUMNS)

with tempfile.TemporaryDirectory() as name, dask.config.set({"daskblas.memory": "10MB"}):
    # Sensors that all follow one signal closely, and read about a million.
    folder, random, chunks = Path(name), da.random.default_rng(0), (2000, COLUMNS)
    signal = random.standard_normal((ROWS, 1), chunks=chunks)
    readings = signal + 0.02 * random.standard_normal((ROWS, COLUMNS), chunks=chunks)
    response = 7 + readings @ truth + 5 * random.standard_normal(ROWS, chunks=2000)
    daskblas.to_zarr_many({folder / "a.zarr": readings + 1e6, folder / "b.zarr": response})

    a, b = daskblas.from_zarr(folder / "a.zarr"), daskblas.from_zarr(folder / "b.zarr")
    fit = daskblas.linalg.ridge(a, b, ALPHAS, intercept=True)
    print(daskblas.explain(*fit))
    coef, intercept, gcv = dask.compute(*fit)

best, errors = gcv.argmin(), np.linalg.norm(coef - truth, axis=1)
print(
    f"The best penalty is {ALPHAS[best]:.3g}. It takes the error from {errors[0]:.1f} to {errors[best]:.1f}"
)
assert errors[best] < 0.7 * errors[0]
assert abs(intercept[best] + 1e6 * coef[best].sum() - 7) < 0.1

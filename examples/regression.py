"""A regression on a million stored rows in one pass, with standard errors from the R of the design."""

import tempfile
from pathlib import Path

import dask
import dask.array as da
import numpy as np

import daskblas

ROWS, TRUTH = 1_000_000, np.array([3.0, -2.0, 0.5, 1e-4, 40.0])

with tempfile.TemporaryDirectory() as name, dask.config.set({"daskblas.memory": "20MB"}):
    folder, random = Path(name), da.random.default_rng(0)
    design = random.standard_normal((ROWS, 5), chunks=(50_000, 5)) * [0, 1, 1, 1e4, 1e-2] + [1, 0, 5, 0, 0]
    response = design @ TRUTH + random.standard_normal(ROWS, chunks=50_000)
    daskblas.to_zarr_many({folder / "a.zarr": design, folder / "b.zarr": response})

    a, b = daskblas.from_zarr(folder / "a.zarr"), daskblas.from_zarr(folder / "b.zarr")
    results = daskblas.linalg.lstsq(a, b)
    print(daskblas.explain(*results))
    x, [squares], rank, _ = dask.compute(*results)
    r = daskblas.linalg.qr(a, mode="r").compute()  # one more pass

errors = np.sqrt(squares / (ROWS - rank)) * np.linalg.norm(np.linalg.inv(r), axis=1)
for estimate, error, truth in zip(x, errors, TRUTH, strict=True):
    print(f"{estimate:12.6g} ± {error:.1e}   (true: {truth:g})")
    assert abs(estimate - truth) < 5 * error

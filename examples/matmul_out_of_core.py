"""Multiply two stored matrices with less memory than either takes, and compare the plan with the run."""

import tempfile
from pathlib import Path

import dask
import dask.array as da
import numpy as np

import daskblas

with tempfile.TemporaryDirectory() as name:
    folder, random = Path(name), da.random.default_rng(0)
    daskblas.to_zarr(random.standard_normal((2000, 3000), chunks=250), folder / "a.zarr")  # 48 MB
    daskblas.to_zarr(random.standard_normal((3000, 2000), chunks=250), folder / "b.zarr")
    a, b = daskblas.from_zarr(folder / "a.zarr"), daskblas.from_zarr(folder / "b.zarr")

    with dask.config.set({"daskblas.memory": "16MB"}):
        c = daskblas.matmul(a, b)
        print(daskblas.explain(c))
        print(daskblas.to_zarr(c, folder / "c.zarr"))
        print("The same call again runs", daskblas.to_zarr(c, folder / "c.zarr").tasks, "tasks.")

    row = daskblas.from_zarr(folder / "c.zarr")[7].compute()
    np.testing.assert_allclose(row, (a[7] @ b).compute(), atol=1e-10)

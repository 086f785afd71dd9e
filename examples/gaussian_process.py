"""A Gaussian process whose kernel matrix is four times a task's memory: its fit and log-likelihood."""

import tempfile

import dask
import dask.array as da
import numpy as np

import daskblas
from daskblas import linalg

n, length, noise = 2000, 0.3, 0.1
random = np.random.default_rng(0)
x = random.uniform(0, 10, n)
y = np.sin(x) + noise * random.standard_normal(n)


def kernel(left, right):
    left, right = da.from_array(left, 250), da.from_array(right, 250)
    return da.exp(-(((left[:, None] - right) / length) ** 2) / 2)


with tempfile.TemporaryDirectory() as folder, dask.config.set({"daskblas.memory": "8MB"}):
    factor = linalg.cholesky(kernel(x, x) + noise**2 * da.eye(n, chunks=250), lower=True)
    weights = linalg.cho_solve((factor, True), y)
    print(daskblas.to_zarr_many({f"{folder}/l.zarr": factor, f"{folder}/weights.zarr": weights}))

    factor, weights = (daskblas.from_zarr(f"{folder}/{name}.zarr") for name in ("l", "weights"))
    likelihood = -daskblas.dot(y, weights) / 2 - da.log(da.diagonal(factor)).sum() - n * np.log(2 * np.pi) / 2
    new = np.linspace(1, 9, 50)
    likelihood, predicted = dask.compute(likelihood, daskblas.matmul(kernel(new, x), weights))

error = np.abs(predicted - np.sin(new)).max()
print(f"log-likelihood {likelihood:.1f}; the predictions are within {error:.3f} of the truth")
assert error < noise / 2

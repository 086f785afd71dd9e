"""Kriging with a covariance matrix of four times a task's memory, which is a formula and is never stored."""

import tempfile

import dask
import dask.array as da
import numpy as np
from scipy.spatial.distance import cdist

import daskblas
from daskblas import linalg

N, NOISE = 2000, 0.1
rng = np.random.default_rng(0)
sites, new_sites = rng.uniform(0, 6, (N, 2)), rng.uniform(1, 5, (50, 2))


def truth(points):
    return np.sin(points[:, 0]) * np.cos(points[:, 1])


def covariance(left, right):
    return np.exp(-cdist(left, right, "sqeuclidean") / 2)


measured = truth(sites) + NOISE * rng.standard_normal(N)

with tempfile.TemporaryDirectory() as folder, dask.config.set({"daskblas.memory": "8MB"}):
    # In dask.array's own terms. Each task of the factorisation computes the tile that it needs.
    x = da.from_array(sites, (250, 2))
    s = (x**2).sum(1)
    k = da.exp(-(s[:, None] + s - 2 * x @ x.T) / 2) + NOISE**2 * da.eye(N, chunks=250)
    weights = linalg.solve(k, measured, assume_a="pos")
    print(daskblas.explain(weights))

    # Any function of the rows and columns will do as well.
    cross = daskblas.from_function(
        lambda rows, columns: covariance(new_sites[rows], sites[columns]), (50, N), float, token="cross 1"
    )
    daskblas.to_zarr(daskblas.matmul(cross, weights), f"{folder}/predicted.zarr")
    predicted = daskblas.from_zarr(f"{folder}/predicted.zarr").compute()

error = np.abs(predicted - truth(new_sites)).max()
print(f"The predictions are within {error:.3f} of the truth")
assert error < NOISE / 2

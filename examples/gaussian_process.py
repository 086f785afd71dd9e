"""A Gaussian process from points to predictions. Its kernel, four times a task's memory, is a formula."""

import tempfile

import dask
import numpy as np
from scipy.spatial.distance import cdist

import daskblas
from daskblas import linalg

N, LENGTH, NOISE = 2000, 1.0, 0.1
random = np.random.default_rng(0)
points, new = random.uniform(0, 6, (N, 2)), random.uniform(-1, 7, (300, 2))
y = np.sin(points[:, 0]) * np.cos(points[:, 1]) + NOISE * random.standard_normal(N)


def kernel(left, right):
    return np.exp(-cdist(left, right, "sqeuclidean") / (2 * LENGTH**2))


def covariance(rows, columns):
    is_diagonal = np.arange(N)[rows, None] == np.arange(N)[columns]
    return kernel(points[rows], points[columns]) + NOISE**2 * is_diagonal


with tempfile.TemporaryDirectory() as folder, dask.config.set({"daskblas.memory": "8MB"}):
    # Fit: factor K = L·Lᵀ once, and store L. After a kill, the same call resumes.
    k = daskblas.from_function(covariance, (N, N), float, token=f"seed 0, {LENGTH}, {NOISE}")
    print(daskblas.to_zarr(linalg.cholesky(k, lower=True), f"{folder}/factor.zarr"))

    # All else comes from the stored factor, now or in another process.
    factor, as_factor = daskblas.from_zarr(f"{folder}/factor.zarr"), {"assume_a": "cholesky", "lower": True}
    weights, log_determinant, precisions = dask.compute(
        linalg.solve(factor, y, **as_factor),
        linalg.slogdet(factor, **as_factor).logabsdet,
        linalg.inv_diagonal(factor, **as_factor),
    )
    cross = daskblas.from_function(lambda i, j: kernel(points[i], new[j]), (N, len(new)), float)
    explained = (linalg.solve_triangular(factor, cross, lower=True) ** 2).sum(0)
    mean, variance = dask.compute(daskblas.matmul(weights, cross), 1 - explained)

likelihood = -(y @ weights + log_determinant + N * np.log(2 * np.pi)) / 2
left_out = weights / precisions  # the error of predicting each point from all the others
print(f"log-likelihood {likelihood:.1f}; leave-one-out error {left_out.std():.3f} at a noise of {NOISE}")
print(f"The predictions' standard deviations are {variance.min() ** 0.5:.3f} to {variance.max() ** 0.5:.3f}")

# The same with NumPy, in memory.
whole, between = covariance(slice(None), slice(None)), kernel(points, new)
inverse = np.linalg.inv(whole)
assert np.allclose(mean, y @ inverse @ between)
assert np.allclose(variance, 1 - (between * (inverse @ between)).sum(0))
assert np.allclose(precisions, inverse.diagonal())
assert np.isclose(likelihood, -(y @ inverse @ y + np.linalg.slogdet(2 * np.pi * whole).logabsdet) / 2)

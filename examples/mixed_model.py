"""A linear mixed model, from stored genotypes to effect sizes, with a kinship matrix that no task can hold.

The trait is y = covariates·α + snp·β + g + e, where g has the covariance h·K and e has (1 − h)·I. With
K = V·diag(w)·Vᵀ, the rows of Vᵀ·y are independent, so every SNP takes one weighted regression.
"""

import tempfile

import dask
import numpy as np
import zarr
from scipy.optimize import minimize_scalar

import daskblas
from daskblas import linalg

PEOPLE, SNPS, FAMILY = 1200, 4000, 6
CAUSAL = {100: 0.45, 2500: -0.4}
rng = np.random.default_rng(0)

# Siblings draw one allele from each parent.
parents = rng.random((2, 2, PEOPLE // FAMILY, SNPS)) < rng.uniform(0.2, 0.8, SNPS)
parents = parents.repeat(FAMILY, axis=2)
genotypes = np.where(rng.random((2, PEOPLE, SNPS)) < 0.5, parents[0], parents[1]).sum(0, dtype="i1")
covariates = np.c_[np.ones(PEOPLE), rng.standard_normal(PEOPLE)]


def standardised(x):
    return (x - x.mean(0)) / x.std(0)


true_effects = 0.7 * rng.standard_normal(SNPS) / SNPS**0.5
true_effects[list(CAUSAL)] = list(CAUSAL.values())
trait = standardised(genotypes) @ true_effects + covariates @ [3, 0.5] + 0.7 * rng.standard_normal(PEOPLE)


def null_model(w, y, c):
    """The heritability of the highest likelihood. Its weights, weighted covariates and residuals."""

    def fitted(h):
        weights = (h * w + 1 - h) ** -0.5
        q = np.linalg.qr(c * weights[:, None])[0]
        return weights, q, weights * y - q @ (q.T @ (weights * y))

    def deviance(h):
        weights, _, rest = fitted(h)
        return len(y) * np.log(rest @ rest) - 2 * np.log(weights).sum()

    h = round(minimize_scalar(deviance, bounds=(0.01, 0.99)).x, 3)
    return h, *fitted(h)


def effect_sizes(snps, weights, q, rest):
    """`snps` is Vᵀ·Z, in NumPy or in Dask."""
    x = snps * weights[:, None]
    return (rest @ x) / ((x * x).sum(0) - ((q.T @ x) ** 2).sum(0))


with tempfile.TemporaryDirectory() as folder, dask.config.set({"daskblas.memory": "8MB"}):
    zarr.create_array(f"{folder}/genotypes.zarr", data=genotypes, chunks=(200, 200))
    z = standardised(daskblas.from_zarr(f"{folder}/genotypes.zarr"))
    daskblas.to_zarr(daskblas.matmul(z, z.T) / SNPS, f"{folder}/kinship.zarr")

    w, v = linalg.eigh(daskblas.from_zarr(f"{folder}/kinship.zarr"))
    print(daskblas.to_zarr_many({f"{folder}/w.zarr": w, f"{folder}/v.zarr": v}))
    w, v = (daskblas.from_zarr(f"{folder}/{name}.zarr") for name in "wv")

    rotated = daskblas.matmul(v.T, np.c_[trait, covariates]).compute()
    heritability, *model = null_model(w.compute(), rotated[:, 0], rotated[:, 1:])
    daskblas.to_zarr(daskblas.matmul(v.T, z), f"{folder}/rotated.zarr")
    effects = effect_sizes(daskblas.from_zarr(f"{folder}/rotated.zarr"), *model).compute()

print(f"The heritability is {heritability}")
for snp in (strongest := np.argsort(-abs(effects))[: len(CAUSAL)]):
    print(f"SNP {snp} has the effect {effects[snp]:.3f}; the truth is {true_effects[snp]:.3f}")
assert set(strongest) == set(CAUSAL)

# The same in NumPy.
z = standardised(genotypes)
w, v = np.linalg.eigh(z @ z.T / SNPS)
_, *model = null_model(w, v.T @ trait, v.T @ covariates)
np.testing.assert_allclose(effects, effect_sizes(v.T @ z, *model), rtol=0, atol=1e-12)

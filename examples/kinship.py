"""A kinship matrix and its leading components from int8 genotypes, which are never all held as floats."""

import tempfile
from pathlib import Path

import dask
import dask.array as da
import numpy as np

import daskblas

SAMPLES, VARIANTS = 600, 20_000

with tempfile.TemporaryDirectory() as name, dask.config.set({"daskblas.memory": "30MB"}):
    # Two made-up populations whose allele frequencies have drifted apart.
    folder, rng = Path(name), np.random.default_rng(0)
    population = np.arange(SAMPLES) % 2
    frequencies = rng.uniform(0.2, 0.8, VARIANTS) + rng.uniform(-0.1, 0.1, (2, VARIANTS))
    daskblas.to_zarr(
        rng.binomial(2, frequencies[population]).astype("i1"), folder / "g.zarr", chunks=(300, 2000)
    )

    genotypes = daskblas.from_zarr(folder / "g.zarr")
    p = (genotypes.mean(0, dtype="f4") / 2).compute()
    x = (genotypes - 2 * p) / np.sqrt(2 * p * (1 - p))  # evaluated inside the tasks that read the genotypes

    print(daskblas.to_zarr(daskblas.gemm(x, x.T, alpha=1 / VARIANTS), folder / "kinship.zarr"))
    kinship = daskblas.from_zarr(folder / "kinship.zarr")
    u, s, _ = daskblas.linalg.svd_compressed(kinship, 2, seed=0)
    components, self_kinship = dask.compute(u * da.sqrt(s), da.diag(kinship).mean())

separation = abs(np.corrcoef(components[:, 0], population)[0, 1])
print(f"Mean self-kinship {self_kinship:.3f}; PC 1 follows the population with r = {separation:.3f}")
assert abs(self_kinship - 1) < 0.05 and separation > 0.99

"""A kinship matrix and its leading components from int8 calls, which are never all held as floats."""

import tempfile
from pathlib import Path

import dask
import dask.array as da
import numpy as np

import daskblas

VARIANTS, SAMPLES = 20_000, 600

with tempfile.TemporaryDirectory() as name, dask.config.set({"daskblas.memory": "60MB"}):
    # Two made-up populations whose allele frequencies have drifted apart, with two calls for each sample.
    folder, rng = Path(name), np.random.default_rng(0)
    population = np.arange(SAMPLES) % 2
    frequencies = rng.uniform(0.2, 0.8, (VARIANTS, 1)) + rng.uniform(-0.1, 0.1, (VARIANTS, 2))
    alleles = rng.random((VARIANTS, SAMPLES, 2), "f4") < frequencies[:, population, None]
    daskblas.to_zarr(alleles.astype("i1"), folder / "calls.zarr", chunks=(2000, 300, 2))
    passed_quality_control = rng.random(VARIANTS) < 0.9

    # The tasks of the product do all of this on the chunks that they read.
    dosage = da.from_zarr(folder / "calls.zarr").sum(2)[passed_quality_control].astype("f4")
    z = (dosage - dosage.mean(1, keepdims=True)) / dosage.std(1, keepdims=True)
    kinship = daskblas.gram(z) / len(z)
    print(daskblas.explain(kinship))
    daskblas.to_zarr(kinship, folder / "kinship.zarr")

    kinship = daskblas.from_zarr(folder / "kinship.zarr")
    u, s, _ = daskblas.linalg.svd_compressed(kinship, 2, seed=0)
    components, self_kinship = dask.compute(u * da.sqrt(s), da.diag(kinship).mean())

separation = abs(np.corrcoef(components[:, 0], population)[0, 1])
print(f"Mean self-kinship {self_kinship:.3f}; PC 1 follows the population with r = {separation:.3f}")
assert abs(self_kinship - 1) < 1e-3 and separation > 0.99

"""Principal components of single-cell counts in an AnnData store, put back into the AnnData."""

import tempfile

import anndata
import dask
import numpy as np
import scipy.sparse

import daskblas


def make_data(path: str) -> np.ndarray:
    """Made-up counts of 500 genes in 3000 cells of four types."""
    rng = np.random.default_rng(0)
    types, rates = rng.integers(4, size=3000), rng.gamma(0.2, 0.6, (4, 500))
    anndata.AnnData(scipy.sparse.csr_matrix(rng.poisson(rates[types]).astype("f4"))).write_h5ad(path)
    return types


with tempfile.TemporaryDirectory() as folder:
    types = make_data(f"{folder}/cells.h5ad")
    adata = anndata.read_h5ad(f"{folder}/cells.h5ad", backed="r")  # the counts stay in the file

    # Each task normalises the rows that it reads. They stay sparse, centring and scaling included.
    counts = daskblas.open_matrix(f"{folder}/cells.h5ad", "X")
    normalised = np.log1p(counts / counts.sum(1, keepdims=True) * 100)
    fit = daskblas.linalg.pca(normalised, 10, scale=True)
    print(daskblas.explain(fit.scores))

    shares = {"variance": fit.explained_variance, "variance_ratio": fit.explained_variance_ratio}
    adata.obsm["X_pca"], adata.varm["PCs"], adata.uns["pca"] = dask.compute(
        fit.scores, fit.components.T, shares
    )
    adata.file.close()

print("Shares of the variance:", adata.uns["pca"]["variance_ratio"].round(3))
scores = adata.obsm["X_pca"][:, :3]
centres = np.array([scores[types == i].mean(0) for i in range(4)])
nearest = np.linalg.norm(scores[:, None] - centres, axis=2).argmin(1)
print(f"Three components give {np.mean(nearest == types):.1%} of the cells their type")
assert np.mean(nearest == types) > 0.99

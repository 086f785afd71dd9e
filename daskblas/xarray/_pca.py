"""Principal components of an array with any number of named dimensions."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import dask.array as da
import xarray as xr

from daskblas import linalg
from daskblas.xarray._alignment import aligned
from daskblas.xarray._dimensions import Axis, Dims, dataset_of, dims_in, labelled, matrix_of, values_of


def pca(
    array: xr.DataArray, dim: Dims, k: int, weights: xr.DataArray | None, new_dim: Hashable, **options: Any
) -> xr.Dataset:
    a, samples, features = matrix_of(array, dim)
    if weights is not None:
        weights = aligned({"the array": array, "weights": weights})[1]
        dims_in(weights.dims, list(features.sizes), f"weights has {weights.dims}, but a sample")
        values = values_of(weights, list(features.sizes), "weights")
        options["weights"] = da.broadcast_to(values, tuple(features.sizes.values())).reshape(-1)
    fit = linalg.pca(a, k, **options)
    modes = Axis.new(new_dim, int(k), array)
    return dataset_of(
        components=labelled(fit.components, modes, features),
        scores=labelled(fit.scores, samples, modes),
        explained_variance=labelled(fit.explained_variance, modes),
        explained_variance_ratio=labelled(fit.explained_variance_ratio, modes),
        singular_values=labelled(fit.singular_values, modes),
        mean=labelled(fit.mean, features),
        scale=labelled(fit.scale, features),
        accuracy=labelled(fit.accuracy),
        passes=labelled(fit.passes),
    )

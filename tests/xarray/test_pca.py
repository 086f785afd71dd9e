import numpy as np
import pytest
import xarray as xr

import daskblas.xarray
from daskblas.errors import ShapeError
from tests.algorithms.pca.reference import NAMES, assert_fit, planted

LAT = np.linspace(-60, 60, 9)
A = planted((30, 9 * 12), "f4")
A[:, 20:50] = np.nan
FIELD = xr.DataArray(A.reshape(30, 9, 12), {"time": np.arange(30), "lat": LAT}, ("time", "lat", "lon"))


def test_eofs_of_a_stored_field_with_land_and_weights(tmp_path):
    FIELD.transpose("lat", "time", "lon").chunk(lat=4, time=16).to_dataset(name="t").to_zarr(
        tmp_path / "t", consolidated=False
    )
    field = xr.open_zarr(tmp_path / "t", consolidated=False).t
    weights = np.sqrt(np.cos(np.radians(field.lat + 20)))
    fit = field.daskblas.pca("time", 3, weights=weights[::-1], scale=True)
    daskblas.to_zarr(fit, tmp_path / "fit")
    fit = xr.open_zarr(tmp_path / "fit", consolidated=False).compute()
    assert (fit.components.dims, fit.scores.dims) == (("mode", "lat", "lon"), ("time", "mode"))
    np.testing.assert_array_equal(fit.lat, LAT)
    flat = fit.stack(cell=("lat", "lon"))
    got = {name: flat[name].values for name in (*NAMES, "accuracy")}
    assert_fit(got, A, 3, scale=True, weights=np.repeat(weights.values, 12))


def test_samples_along_several_dimensions():
    fit = FIELD.fillna(0).daskblas.pca(["time", "lon"], 2, new_dim="pc").compute()
    assert (fit.components.dims, fit.scores.dims) == (("pc", "lat"), ("time", "lon", "pc"))
    flat = fit.stack(sample=("time", "lon")).transpose("sample", "pc", "lat")
    a = FIELD.fillna(0).transpose("time", "lon", "lat").values.reshape(-1, 9)
    assert_fit({name: flat[name].values for name in (*NAMES, "accuracy")}, a, 2)


def test_weights_along_the_samples_are_refused():
    with pytest.raises(ShapeError, match="no dimension 'time'"):
        FIELD.daskblas.pca("time", 2, weights=FIELD.time)

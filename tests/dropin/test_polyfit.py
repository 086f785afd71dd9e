"""xarray's `polyfit`, unedited."""

import numpy as np
import pytest
import xarray as xr

import daskblas
from tests.helpers import assert_same, budget, no_computing, values


def field(path, data, chunks):
    array = xr.DataArray(data, {"t": np.arange(len(data)) + 1980.0}, ("t", "y", "x"), name="v")
    array.to_zarr(path, encoding={"v": {"chunks": chunks, "compressors": None}}, consolidated=False)
    return xr.open_zarr(path, consolidated=False).v


@pytest.mark.parametrize("skipna", [None, False])
@pytest.mark.parametrize("chunks", [(40, 10, 8), (15, 20, 16)])
def test_one_pass_and_dasks_chunks(tmp_path, skipna, chunks):
    x = field(tmp_path / "v", values((40, 30, 20)), chunks)
    with budget("4MB"), no_computing(), daskblas.accelerate(strict=True):
        ours = x.polyfit("t", 1, skipna=skipna).polyfit_coefficients.data
        plan = daskblas.explain(ours)
    assert ("polyfit" if skipna is None else "lstsq: strips") in plan.algorithm
    assert plan.bytes_read < 1.2 * sum(f.stat().st_size for f in tmp_path.glob("v/v/c/*/*/*"))
    assert ours.chunks == ((2,), *x.chunks[1:])
    assert_same(ours, x.compute().polyfit("t", 1).polyfit_coefficients, terms=10**6)


@pytest.mark.filterwarnings("ignore:Polyfit may be poorly conditioned")
@pytest.mark.parametrize(("degree", "dtype"), [(0, "f8"), (1, "f4"), (2, "f8"), (30, "f8")])
def test_series_with_gaps_get_xarrays_own_values(tmp_path, degree, dtype):
    data = values((30, 9, 8), dtype) + 280
    data[np.random.default_rng(0).random(data.shape) < np.linspace(0, 1, 8)] = np.nan
    data[3:, 0], data[1:, 1, 0] = np.nan, np.nan
    x = field(tmp_path / "v", data, (30, 4, 5)).assign_coords(t=np.linspace(-1, 1, 30))
    wanted = x.polyfit("t", degree, full=True)
    with daskblas.accelerate(strict=True) as acceleration:
        got = x.polyfit("t", degree, full=True)
    assert "apply_along_axis" in str(acceleration.summary())
    xr.testing.assert_allclose(got.compute(), wanted.compute(), rtol=1e-8, atol=1e-8)


def test_other_functions_along_an_axis_are_dasks():
    x = xr.DataArray(values((4, 3))).chunk(2).data
    with daskblas.accelerate(strict=True):
        assert_same(np.apply_along_axis(np.sum, 0, x), x.compute().sum(0))

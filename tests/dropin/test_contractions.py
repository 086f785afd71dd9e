import warnings

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import daskblas
from tests.engine.test_resume import killed_at
from tests.helpers import assert_same, budget, load, no_computing, store, values
from tests.products.test_einsum import problems, spelled

FIELD = xr.DataArray(
    values((60, 6, 8)),
    {"time": np.arange(60), "lat": np.linspace(-60, 60, 6), "height": 2.0},
    ("time", "lat", "lon"),
    "sst",
    {"units": "K"},
)
OTHER = xr.DataArray(values((5, 60, 7), seed=1), {"time": np.arange(60)}, ("y", "time", "x"))
WEIGHTS = np.cos(np.deg2rad(FIELD.lat))


def both_ways(function):
    """The result with daskblas, which must take every call, and the one without."""
    with warnings.catch_warnings(action="ignore"):
        theirs = function()
    with daskblas.accelerate(strict=True) as acceleration:
        ours = function()
    assert acceleration.summary().taken
    assert (ours.chunks, ours.dtype) == (theirs.chunks, theirs.dtype)
    return ours, theirs


@settings(max_examples=settings.default.max_examples // 2)
@given(problems(), st.booleans(), st.data())
def test_einsum_has_the_chunks_and_dtype_of_dask(problem, as_text, data):
    terms, out, arrays = problem
    arrays = [x.astype("i2") if x.dtype.kind == "b" else x for x in arrays]
    lazy = [da.from_array(x, data.draw(st.integers(1, 4))) for x in arrays]
    try:
        with warnings.catch_warnings(action="ignore"):
            da.einsum(*spelled(terms, out, lazy, as_text))
    except (ValueError, ZeroDivisionError):
        return  # Dask cannot take every empty array
    ours, _ = both_ways(lambda: np.einsum(*spelled(terms, out, lazy, as_text)))
    assert_same(ours, np.einsum(*spelled(terms, out, arrays, as_text), dtype=ours.dtype), 10**5)


def test_a_sum_of_booleans_is_left_to_dask():
    x = da.ones(6, dtype=bool, chunks=2)
    wanted = da.einsum("i,i", x, x).compute()
    with daskblas.accelerate() as acceleration:
        assert da.einsum("i,i", x, x).compute() == wanted
    assert acceleration.summary().left == 1


@pytest.mark.parametrize(
    "function",
    [
        np.cov,
        np.corrcoef,
        lambda x: da.cov(x, x[0], ddof=2, aweights=x[1] ** 2, dtype="f4"),
        lambda x: da.corrcoef(x.T, x[:2].T, False),
    ],
)
def test_covariances(function):
    x = da.from_array(values((9, 40), "f4"), (4, 15))
    ours, theirs = both_ways(lambda: function(x))
    assert_same(ours, theirs)


def test_weights_that_only_dask_takes_are_left_to_it():
    x, weights = da.from_array(values((3, 40)), 15), da.arange(40, chunks=15) - 1
    wanted = da.cov(x, aweights=weights).compute()
    with daskblas.accelerate(), pytest.warns(da.PerformanceWarning, match="cannot be negative"):
        assert_same(da.cov(x, aweights=weights), wanted)


def test_multi_dot_stays_lazy():
    a, b = values((20, 30)), values((30, 30), seed=1)
    with daskblas.accelerate(strict=True), no_computing():
        result = np.linalg.multi_dot([da.from_array(a, 10), b, b[0]])
    assert_same(result, a @ b @ b[0], 1000)


@pytest.mark.parametrize("use_opt_einsum", [True, False])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: xr.dot(a, b, dim="time"),
        lambda a, b: xr.dot(a, a + 1, dim="time"),
        lambda a, b: xr.dot(a, WEIGHTS, b, dim=["lat", "time"]),
        lambda a, b: a.where(a < 1).weighted(WEIGHTS).mean(("lat", "lon")),
        lambda a, b: a.weighted(WEIGHTS).std("lat"),
    ],
)
def test_xarray_dot_and_weighted(function, use_opt_einsum):
    with xr.set_options(use_opt_einsum=use_opt_einsum), no_computing():
        ours, _ = both_ways(lambda: function(FIELD.chunk(time=25, lon=4), OTHER.chunk(time=25)))
    xr.testing.assert_allclose(ours, function(FIELD, OTHER), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("use_opt_einsum", [True, pytest.param(False, marks=pytest.mark.long)])
@pytest.mark.parametrize("function", [xr.dot, xr.corr])
def test_the_tasks_of_the_product_write_it_and_a_killed_run_resumes(tmp_path, function, use_opt_einsum):
    a, b = (x.copy(data=store(tmp_path / x.dims[0], x.data, (3, 3, 4))) for x in (FIELD, OTHER))
    with xr.set_options(use_opt_einsum=use_opt_einsum), budget("20kB" if function is xr.dot else "60kB"):
        with daskblas.accelerate(strict=True):
            result = function(a, b, dim="time").data
        plan = daskblas.explain(result)
        objects = np.prod(-(np.array(result.shape) // np.negative(result.chunksize)))
        with killed_at(objects * 4 // 5, within=tmp_path / "out"):
            daskblas.to_zarr(result, tmp_path / "out")
        assert daskblas.to_zarr(result, tmp_path / "out").flops <= plan.flops / 2
    assert "copy" not in plan.algorithm and plan.resumes == "by recipe"
    assert_same(load(tmp_path / "out"), function(FIELD, OTHER, dim="time").data)


@settings(max_examples=settings.default.max_examples // 3)
@given(
    st.data(), st.sampled_from([0, 0.3, 0.9]), st.sampled_from(["f8", "f4"]), st.sampled_from([None, 0, 1, 3])
)
def test_xarray_cov_and_corr_with_gaps(data, missing, dtype, ddof):
    a = FIELD.where(np.abs(values(FIELD.shape, seed=2)) >= 2 * missing).where(FIELD.lat < 50).astype(dtype)
    b = data.draw(
        st.sampled_from([OTHER, OTHER[0, 5:, 0], FIELD[:, :, 0].rename(None) ** 2, FIELD[:, :, ::-1]])
    )
    b = b.where(np.abs(values(b.shape, seed=3)) >= missing).astype(dtype)
    dim = data.draw(st.sampled_from(["time", ["time", "lat"]] if "lat" in b.dims else ["time"]))

    def function(x, y):
        return xr.corr(x, y, dim) if ddof is None else xr.cov(x, y, dim, ddof)

    lazy = a.chunk(time=data.draw(st.integers(7, 60)), lon=3)
    with budget("150kB"):
        ours, theirs = both_ways(lambda: function(lazy, b))
    with warnings.catch_warnings(action="ignore"):
        wanted = function(a.astype("f8"), b.astype("f8"))
    xr.testing.assert_allclose(ours, wanted, rtol=0, atol=100 * np.finfo(ours.dtype).eps)
    assert (ours.name, ours.attrs) == (theirs.name, theirs.attrs)


@pytest.mark.parametrize("spoiler", [1e6, 1e20, np.inf])
def test_large_means_and_values_that_the_other_series_lacks_do_no_harm(spoiler):
    a, b = FIELD + 1e6, (OTHER + 1e6).where(OTHER.time % 7 > 0)
    wanted = xr.corr(a - 1e6, b - 1e6, "time")
    with daskblas.accelerate(strict=True):
        got = xr.corr(a.where(a.time % 7 > 0, spoiler).chunk(time=20), b, "time")
    xr.testing.assert_allclose(got, wanted, rtol=0, atol=1e-9)


def test_a_chunk_whose_states_would_not_fit_a_task_is_written(tmp_path):
    a, b = (xr.DataArray(values((12, 100), seed=i), dims=("time", f"x{i}")) for i in (0, 1))
    with budget("400kB"), daskblas.accelerate(strict=True):
        result = xr.corr(a.chunk(), b, "time").data
        daskblas.to_zarr(result, tmp_path / "out")
    assert result.chunks == ((100,), (100,))
    assert_same(load(tmp_path / "out"), xr.corr(a, b, "time").data)


@pytest.mark.long
@pytest.mark.parametrize("shapes", [[(5, 600), (5, 1100)], [(4000, 3), (4000, 2)]])
def test_panels_of_several_blocks(shapes):
    a, b = (xr.DataArray(values(shape, seed=i), dims=("time", f"x{i}")) for i, shape in enumerate(shapes))
    a[0, ::2] = np.nan
    with daskblas.accelerate(strict=True):
        result = xr.cov(a.chunk(), b, "time")
    xr.testing.assert_allclose(result, xr.cov(a, b, "time"), rtol=0, atol=1e-13)


def test_a_constant_series_has_no_correlation():
    a = FIELD.where(FIELD.lat < 50, 0.1).chunk(time=13)
    with daskblas.accelerate(strict=True):
        for b in (OTHER, OTHER.where(OTHER < 1)):
            got = xr.corr(a, b, "time").compute()
            assert got[-1].isnull().all() and got[:-1].notnull().all()


def test_what_is_no_product_of_lazy_arrays_is_not_counted():
    with daskblas.accelerate(strict=True) as acceleration:
        xr.cov(FIELD, OTHER, "time")
        xr.cov(FIELD.chunk(), FIELD)
        xr.corr(FIELD.chunk(), OTHER, ["time", "lat"])
    assert not acceleration.summary().calls


@pytest.mark.filterwarnings("error::daskblas.errors.OverflowWarning")
@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "f4"])
def test_xarray_sums_narrow_integers_as_dask_does(dtype):
    days = xr.DataArray(np.full(120, 31, "u1"), dims="t")
    x = xr.DataArray((np.arange(240).reshape(120, 2) % 3).astype(dtype), dims=("t", "x")).chunk(t=4)

    def results():
        return x.weighted(days).mean("t"), x.weighted(days).sum("t"), xr.dot(x, x.rename(x="y"))

    with daskblas.accelerate(strict=True):
        ours = results()
        if dtype == "i4":
            assert da.tensordot(x.data, x.data).dtype == dtype
    for mine, theirs in zip(ours, results(), strict=True):
        assert mine.dtype == theirs.dtype
        xr.testing.assert_equal(mine, theirs)

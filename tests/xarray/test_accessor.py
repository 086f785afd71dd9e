"""`array.daskblas`, against xarray and NumPy."""

import doctest

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import daskblas
import daskblas.xarray
from daskblas.errors import DtypeError, LinAlgError, ShapeError, UsageError
from tests.engine.test_resume import killed_at
from tests.helpers import assert_same, budget, no_computing, values
from tests.xarray.test_datasets import opened

SIZES = {"time": 9, "lat": 3, "lon": 4, "term": 2, "one": 1}
LABELS = {
    "time": pd.date_range("2001-01-01", periods=9),
    "lat": [-10.0, 0.0, 10.0],
    "lon": [0, 90, 180, 270],
    "term": ["level", "slope"],
    "one": [7],
}


def array(*dims, seed=0, dtype="f8"):
    coords = {dim: (dim, LABELS[dim], {"long_name": dim}) for dim in dims}
    return xr.DataArray(values([SIZES[dim] for dim in dims], dtype, seed), coords, dims)


def shuffled(x, seed=0):
    return x.isel({dim: np.random.default_rng(seed).permutation(n) for dim, n in x.sizes.items()})


def assert_labelled(got, wanted):
    xr.testing.assert_allclose(got.compute(), wanted, atol=1e-11)
    xr.testing.assert_identical(got.coords.to_dataset(), wanted.coords.to_dataset())


some_dims = st.lists(st.sampled_from(list(SIZES)), unique=True, max_size=4)


@settings(max_examples=20)
@given(st.lists(some_dims, min_size=1, max_size=3), st.data())
def test_dot_is_xarrays_in_any_order_of_labels(factors, data):
    arrays = [array(*dims, seed=i) for i, dims in enumerate(factors)]
    dims = sorted({dim for x in factors for dim in x})
    dim = data.draw(st.sampled_from([None, ..., dims[::2]]))
    first, *others = arrays[0].chunk(2), *map(shuffled, arrays[1:])
    with no_computing():
        got = first.daskblas.dot(*others, dim=dim)
    wanted = xr.dot(*arrays, dim=dim)
    assert_labelled(got.reindex_like(wanted), wanted)


@settings(max_examples=12)
@given(some_dims.filter(bool), st.sampled_from(["f8", "c16"]), st.data())
def test_factors_multiply_back_by_their_names(dims, dtype, data):
    x = array(*dims, dtype=dtype).assign_coords(height=2.0)
    rows = data.draw(st.lists(st.sampled_from(dims), unique=True, min_size=1))
    lazy = x.chunk(data.draw(st.integers(1, 5)))
    with no_computing():
        svd, qr = lazy.daskblas.svd(rows), lazy.daskblas.qr(rows, new_dim="k")
    svd, qr = svd.compute(), qr.compute()
    assert svd.u.dims == (*rows, "mode") and qr.r.dims == ("k", *(dim for dim in dims if dim not in rows))
    assert_labelled(xr.dot(svd.u, svd.s, svd.vh, dim="mode").transpose(*dims), x)
    assert_labelled(xr.dot(qr.q, qr.r, dim="k").transpose(*dims), x)
    matrix = x.transpose(*rows, ...).values.reshape(np.prod([SIZES[dim] for dim in rows]), -1)
    assert_same(svd.s, np.linalg.svdvals(matrix))
    assert_same(xr.dot(qr.q.conj(), qr.q.rename(k="j"), dim=rows), np.eye(min(matrix.shape), dtype=dtype))


def test_eofs_of_a_masked_field_unstack():
    field = array("time", "lat", "lon").assign_coords(area=array("lat", "lon", seed=1))
    field[:, 0, :2] = np.nan
    with pytest.raises(LinAlgError, match="NaN"):
        field.daskblas.svd("time").compute()
    eofs = field.stack(cell=["lat", "lon"]).dropna("cell").daskblas.svd("time").compute().unstack("cell")
    found = xr.dot(eofs.u, eofs.s, eofs.vh, dim="mode").reindex_like(field)
    assert_same(found, field)
    assert_same(eofs.area.reindex_like(field)[1:], field.area[1:])


@pytest.mark.long
def test_leading_modes_are_written_in_one_run_that_is_known_again(tmp_path):
    shape = (60, 8, 10)
    field = xr.DataArray(values(shape), {"lat": np.arange(8.0)}, ("time", "lat", "lon")) * 0.7 ** np.arange(
        10
    )
    field.to_dataset(name="sst").to_zarr(
        tmp_path / "in", encoding={"sst": {"chunks": (20, 4, 5)}}, zarr_format=2
    )
    wanted = np.linalg.svdvals(field.values.reshape(60, -1))
    for k in (None, 3):
        for is_rerun in (False, True):
            eofs = xr.open_zarr(tmp_path / "in").sst.daskblas.svd("time", k)
            assert (daskblas.to_zarr(eofs, tmp_path / str(k)).tasks == 0) == is_rerun
        found = opened(tmp_path / str(k))
        np.testing.assert_allclose(found.s, wanted[:k], rtol=1e-6)
        np.testing.assert_allclose(xr.dot(field, found.vh), found.u * found.s, atol=1e-2 if k else 1e-11)


@pytest.mark.parametrize("routine", ["svd", pytest.param("qr", marks=pytest.mark.long)])
def test_the_long_factor_of_a_field_in_tiles_takes_two_passes(tmp_path, routine):
    """A task holds a few chunks, but not a band of them across all longitudes."""
    field = xr.DataArray(values((20, 60, 400)), dims=("time", "lat", "lon"))
    encoding = {"a": {"chunks": (10, 30, 25), "compressors": None}}
    field.to_dataset(name="a").to_zarr(tmp_path / "in", encoding=encoding, zarr_format=2)
    with budget("1500kB"):
        factors = getattr(xr.open_zarr(tmp_path / "in").a.daskblas, routine)(["lat", "lon"])
        report = daskblas.to_zarr(factors, tmp_path / "out")
    assert report.bytes_read < 2.1 * field.nbytes
    found = opened(tmp_path / "out").data_vars.values()
    assert_same(xr.dot(*found, dim="mode").transpose(*field.dims), field, terms=10_000)


def test_killed_factors_resume(tmp_path):
    field, out = xr.DataArray(values((6, 8, 40)), dims=("time", "lat", "lon")), tmp_path / "out"
    with budget("30kB"):
        with killed_at(12, out / "vh"):
            daskblas.to_zarr(field.chunk(lat=4, lon=5).daskblas.svd("time"), out)
        assert daskblas.to_zarr(field.chunk(lat=4, lon=5).daskblas.svd("time"), out).tiles_skipped
    assert_same(xr.dot(*opened(out).data_vars.values(), dim="mode").transpose(*field.dims), field, terms=1000)


def test_a_stored_field_is_read_in_the_tasks(tmp_path):
    field = xr.DataArray(values((400, 6, 8)), dims=("time", "lat", "lon")).transpose("lat", "time", "lon")
    field.to_dataset(name="a").to_zarr(tmp_path, encoding={"a": {"chunks": (3, 50, 4)}}, zarr_format=2)
    with budget("1MB"):
        plan = daskblas.explain(xr.open_zarr(tmp_path).a.daskblas.svd("time")[["s"]])
    assert [x.tier for x in plan.operands] == [1] and plan.bytes_read < 1.1 * field.nbytes


@pytest.mark.parametrize("b_dims", [("time",), ("lon", "time", "lat")])
def test_lstsq_pairs_observations_by_label(b_dims):
    a, b = array("term", "time"), array(*b_dims, seed=1)
    fit = a.daskblas.lstsq(b.isel(time=slice(None, None, -1)).chunk(2)).compute()
    model = b.isel(time=0, drop=True)
    x, residuals, rank, s = np.linalg.lstsq(a.values.T, b.transpose("time", ...).values.reshape(9, -1))
    assert fit.solution.dims == ("term", *model.dims) and list(fit.term) == LABELS["term"]
    assert_same(fit.solution, x.reshape(2, *model.shape))
    assert_labelled(fit.residuals, model.copy(data=residuals.reshape(model.shape)))
    assert fit["rank"] == rank
    assert_same(fit.s, s)


def test_lstsq_over_several_dimensions_in_any_order():
    a, truth = array("lat", "term", "lon"), array("term", "time", seed=1)
    b = shuffled(xr.dot(a, truth).transpose("lon", "time", "lat"))
    assert_labelled(a.daskblas.lstsq(b, ["lon", "lat"]).solution.sortby("time"), truth)


def test_jacobi_takes_its_options_by_name():
    u = array("time", "lon").assign_attrs(units="K", daskblas="{}").rename("heat")
    source, fixed = array("lon", "time", seed=1), array("lon", seed=2) > 0
    options = {"spacing": {"lon": 0.5, "time": 2}, "boundary": {"lon": "periodic"}}
    got = u.daskblas.jacobi(3, source=shuffled(source), fixed=shuffled(fixed), omega=0.8, **options)
    wanted = daskblas.jacobi(
        u.values,
        3,
        source=source.values.T,
        fixed=fixed.values,
        omega=0.8,
        spacing=[2, 0.5],
        boundary={1: "periodic"},
    )
    xr.testing.assert_identical(
        got.compute(), u.copy(data=wanted.compute()).drop_attrs(deep=False).assign_attrs(units="K")
    )
    assert_same(u.daskblas.jacobi(2, source=1.5), daskblas.jacobi(u.values, 2, source=1.5))


def test_stacked_dimensions_are_matched_level_by_level():
    a, b = array("lat", "lon"), array("lat", "lon", seed=1)
    got = a.stack(cell=["lat", "lon"]).daskblas.dot(b.stack(cell=["lon", "lat"]))
    assert_same(got, xr.dot(a, b))


def test_an_index_decides_for_arrays_on_both_sides_of_one_without():
    a, b, c = (array("lon", seed=i) for i in range(3))
    assert_same(a.drop_vars("lon").daskblas.dot(b, shuffled(c, 1)), xr.dot(a, b, c))


X = array("time", "lon")
STATIONS = xr.DataArray([1.0, 2.0], {"name": ("station", ["a", "b"])}, "station")
CELLS = X.stack(cell=["time", "lon"])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: X.daskblas.dot(X[1:]), ShapeError, "have 9 and 8 labels of 'time'.*align"),
        (lambda: X[:-1].daskblas.dot(X[1:]), ShapeError, "different labels of 'time', such as 2001-01-01"),
        (lambda: X.daskblas.dot(X.assign_coords(lon=X.lon + 1e-9)), ShapeError, "different labels of 'lon'"),
        (lambda: X[[0, 0, 1]].daskblas.dot(X[[0, 1, 0]]), ShapeError, "some are repeated"),
        (lambda: STATIONS.daskblas.dot(STATIONS[::-1]), ShapeError, "coordinate 'name', and no index"),
        (lambda: CELLS.daskblas.dot(X.rename(lon="x").stack(cell=["time", "x"])), ShapeError, "stack"),
        (lambda: X.daskblas.dot(X.values), DtypeError, "factor 2 must be a DataArray"),
        (lambda: X.daskblas.dot(X, dim="lat"), ShapeError, "no dimension 'lat'"),
        (lambda: X.daskblas.svd("lat"), ShapeError, r"no dimension 'lat', only \('time', 'lon'\)"),
        (lambda: X.daskblas.svd(["lon", "lon"]), UsageError, "named twice"),
        (lambda: X.daskblas.qr("time", new_dim="lon"), UsageError, "another name as new_dim"),
        (lambda: X.rename(lon="r").daskblas.qr("time"), UsageError, "rename .* 'r'"),
        (lambda: X.daskblas.lstsq(array("lat")), ShapeError, "share no dimension"),
        (lambda: X.daskblas.lstsq(X, "time"), ShapeError, "also share 'lon'"),
        (lambda: X[:-1].daskblas.lstsq(array("time")[1:]), ShapeError, "different labels"),
        (lambda: X.daskblas.jacobi(1, source=array("lat")), ShapeError, "source has .*no dimension 'lat'"),
        (lambda: X.daskblas.jacobi(1, source=X.values), DtypeError, "source must be a DataArray"),
        (lambda: X.daskblas.jacobi(1, fixed=X[:, 1:] > 0), ShapeError, "labels of 'lon'"),
        (lambda: X.daskblas.jacobi(1, spacing={"lon": 1}), UsageError, "no value for .*'time'"),
        (lambda: X.daskblas.jacobi(1, spacing=[1, 2]), UsageError, "map the names"),
        (lambda: X.daskblas.jacobi(1, boundary={"lat": "periodic"}), ShapeError, "no dimension 'lat'"),
    ],
)
def test_what_does_not_match_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.long
def test_the_examples_in_its_docstrings():
    failed, tried = doctest.testmod(daskblas.xarray._accessor)
    assert tried > 20 and not failed


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "f4"])
def test_dot_sums_integers_in_64_bits(dtype):
    x = xr.DataArray(np.full((200, 2), 2, dtype), dims=("v", "s")).chunk(v=20)
    ours, theirs = x.daskblas.dot(x.rename(s="t")), xr.dot(x, x.rename(s="t"))
    assert ours.dtype == theirs.dtype
    assert (ours == 800).all()

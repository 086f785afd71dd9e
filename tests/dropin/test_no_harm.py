"""What works with plain Dask works under `accelerate`, with the same chunks."""

import warnings

import dask
import dask.array as da
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sparse
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import daskblas
from daskblas.errors import BudgetError, DtypeError, ShapeError
from tests.algorithms.test_square import definite
from tests.dropin.test_accelerate import TALL, A, X, Y, is_ours
from tests.helpers import assert_same, budget, no_computing, regular_chunks, values

CALLS = {
    "matmul": lambda a, b, s: a.T @ b,
    "dot": lambda a, b, s: da.dot(a.T, b),
    "dot of a vector": lambda a, b, s: da.dot(b[:, 0], a),
    "dot of NumPy's": lambda a, b, s: da.dot(np.ones(a.shape).T, b),
    "tensordot": lambda a, b, s: da.tensordot(a, b, 0),
    "vdot": lambda a, b, s: da.vdot(a, a),
    "qr": lambda a, b, s: da.linalg.qr(a),
    "np.qr": lambda a, b, s: np.linalg.qr(a),
    "tsqr": lambda a, b, s: da.linalg.tsqr(a),
    "tsqr's svd": lambda a, b, s: da.linalg.tsqr(a, compute_svd=True),
    "sfqr": lambda a, b, s: da.linalg.sfqr(a),
    "svd": lambda a, b, s: da.linalg.svd(a),
    "np.svd": lambda a, b, s: np.linalg.svd(a, full_matrices=False),
    "svd_compressed": lambda a, b, s: da.linalg.svd_compressed(a, 2, n_power_iter=0),
    "compression_matrix": lambda a, b, s: da.linalg.compression_matrix(a, 2, n_power_iter=0),
    "lstsq": lambda a, b, s: da.linalg.lstsq(a, b),
    "lstsq of a vector": lambda a, b, s: np.linalg.lstsq(a, b[:, 0]),
    "norm": lambda a, b, s: da.linalg.norm(a, 1, axis=0, keepdims=True),
    "cholesky": lambda a, b, s: da.linalg.cholesky(s),
    "lu": lambda a, b, s: da.linalg.lu(s),
    "inv": lambda a, b, s: da.linalg.inv(s),
    "solve": lambda a, b, s: da.linalg.solve(s, b),
    "solve_triangular": lambda a, b, s: da.linalg.solve_triangular(s, b),
}


@st.composite
def chunked(draw, shape):
    whole = draw(st.sampled_from([0, 1, 1, None]))
    sizes = draw(regular_chunks(shape))
    return da.from_array(values(shape), tuple(-1 if i == whole else n for i, n in enumerate(sizes)))


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=12)
@given(data=st.data(), m=st.sampled_from([4, 6, 24]), n=st.sampled_from([1, 3, 6, 30]))
def test_results_have_dasks_chunks_and_dtypes(name, data, m, n):
    arrays = data.draw(chunked((m, n))), data.draw(chunked((m, 5)))
    arrays += (da.from_array(definite(m, "f8"), data.draw(st.sampled_from([m // 2, m]))),)

    def outline():
        results = CALLS[name](*arrays)
        return [(x.chunks, x.dtype) for x in (results if isinstance(results, tuple) else [results])]

    try:
        with warnings.catch_warnings(action="ignore"):
            wanted = outline()
    except (ValueError, NotImplementedError):
        return
    with daskblas.accelerate(strict=True):
        found = outline()
    for (chunks, dtype), (dasks, dasks_dtype) in zip(found, wanted, strict=True):
        if list(map(sum, chunks)) == list(map(sum, dasks)):
            assert (chunks, dtype) == (dasks, dasks_dtype)
        else:  # Dask declares shapes that its own blocks do not have
            assert n > m and name in ("qr", "np.qr", "tsqr", "lstsq", "lstsq of a vector")


def test_polyfit():
    field = xr.DataArray(values((3, 2, 2)), dims=("t", "y", "x"), coords={"t": [0, 1, 2]}).chunk(y=1)
    wanted = field.polyfit("t", 1, skipna=False)
    with daskblas.accelerate(strict=True):
        found = field.polyfit("t", 1, skipna=False)
    assert is_ours(found.polyfit_coefficients.data) and found.chunks == wanted.chunks
    xr.testing.assert_allclose(found, wanted)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: da.linalg.svd(x)[1],
        lambda x: np.linalg.svd(x, full_matrices=False)[1],
        lambda x: da.linalg.svd_compressed(x, 2, seed=0)[1],
        lambda x: da.linalg.qr(x)[1],
        lambda x: da.linalg.lstsq(x, x[:, 0])[0],
        lambda x: da.linalg.norm(x, 2),
    ],
)
def test_a_factorisation_of_chunks_beyond_the_budget_is_left_to_dask(call):
    x = da.from_array(values((4000, 30)), (2000, 30)).map_blocks(np.copy)
    wanted = call(x)
    warns = pytest.warns(da.PerformanceWarning, match="leaves .* to Dask.* a budget of")
    with daskblas.accelerate() as acceleration, budget("300kB"), warns as caught:
        found = call(x)
    assert [warning.filename for warning in caught] == [__file__]
    assert found.name == wanted.name and (acceleration.summary().taken, acceleration.summary().left) == (0, 1)


def test_numpys_cholesky_is_lower_whatever_the_budget():
    s = definite(8, "f8")
    with daskblas.accelerate(), budget(100), pytest.warns(da.PerformanceWarning):
        found = np.linalg.cholesky(da.from_array(s, 4))
    assert not is_ours(found)
    assert_same(found, np.linalg.cholesky(s))


def test_unknown_sizes_are_left_to_dask_where_daskblas_needs_them():
    with daskblas.accelerate() as acceleration, pytest.warns(FutureWarning, match="not implemented by Dask"):
        found = np.linalg.eigvalsh(X[X[:, 0] < 9])
    assert_same(found, np.linalg.eigvalsh(A))
    assert "compute_chunk_sizes" in str(acceleration.summary())


@pytest.mark.parametrize("turned", [False, True])
def test_an_unknown_axis_may_turn_out_to_be_the_shorter_one(turned):
    keep = np.arange(12) % 5 == 0
    x, a = Y[da.from_array(keep, 4)], TALL[keep]
    with daskblas.accelerate(strict=True):
        (u, s, vh), (q, r) = dask.compute(da.linalg.svd(x.T if turned else x), da.linalg.qr(x))
        assert_same(da.linalg.norm(x, "nuc"), np.linalg.norm(a, "nuc"))
    assert_same(s, np.linalg.svdvals(a))
    assert_same(u * s @ vh, a.T if turned else a)
    assert_same(q @ r, a)
    with pytest.raises(ShapeError, match="shorter one"):
        daskblas.linalg.svd(x)[1].compute()


def test_a_call_that_both_refuse_raises_daskblass_error_with_dasks():
    with daskblas.accelerate(), no_computing():
        with pytest.raises(ShapeError, match=r"(?s)b has 12 rows but a has 8 columns.*Dask refuses it too"):
            X @ Y
        with pytest.raises(ShapeError, match="must be square"):
            np.linalg.eigh(Y)
        with budget(100), pytest.raises(BudgetError) as caught:
            da.linalg.svd(X)
    assert caught.value.needed > 100


def test_an_error_inside_daskblas_costs_only_its_speed(monkeypatch):
    monkeypatch.setattr("daskblas.engine.recipes.machine_for", lambda *_: 1 / 0)
    with daskblas.accelerate(), pytest.warns(da.PerformanceWarning, match="ZeroDivisionError"):
        assert_same(X @ X, A @ A)


WHOLE = np.arange(64).reshape(8, 8)


def halved(a):
    return da.from_array(a, 4).map_blocks(lambda block: block / 2, dtype=a.dtype)


@pytest.mark.parametrize(
    "call",
    [
        lambda: da.dot(halved(2 * WHOLE), WHOLE),
        lambda: da.dot(halved(WHOLE), X),
        lambda: da.dot(X, halved(WHOLE.astype("i1")).T),
        lambda: (halved(WHOLE) - 0.25) @ X,
        lambda: da.dot(halved(WHOLE)[X[:, 0] > 0], X),
        lambda: da.linalg.svd(halved(WHOLE**2)[:, :3])[1],
    ],
)
def test_blocks_that_misreport_their_dtype_give_dasks_value(call):
    with daskblas.accelerate(strict=True):
        found = call()
    assert_same(found.compute(), call().compute(), terms=1e4)


def test_fractions_are_refused_in_a_result_of_integers():
    with daskblas.accelerate(), pytest.raises(DtypeError, match="claims int64, which cannot hold its values"):
        da.dot(halved(WHOLE), WHOLE).compute()


@pytest.mark.parametrize(
    "convert",
    [np.ma.masked_invalid, sparse.COO, scipy.sparse.csr_array, pd.DataFrame, lambda b: b.astype(object)],
)
def test_other_blocks_behind_a_plain_meta_give_their_values(convert):
    with daskblas.accelerate(strict=True):
        assert_same(da.dot(X.map_blocks(convert, meta=A[:0, :0]), X), A @ A)


def test_a_netcdf_variable_is_refused_only_if_it_has_masked_entries(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file, dask.config.set(scheduler="sync"):
        variable = file.createVariable("a", "f8", [file.createDimension("x", 8)] * 2, fill_value=-999)
        variable[:] = A
        with daskblas.accelerate():
            product = da.dot(da.from_array(variable, 4, name=False, meta=A[:0, :0]), X)
        assert_same(product, A @ A)
        variable[0, 0] = np.ma.masked
        with pytest.raises(DtypeError, match="mask would be lost"):
            product.compute()


@pytest.mark.parametrize("call", [da.dot, da.matmul, lambda a, b: da.tensordot(a, b, 1)])
@pytest.mark.parametrize("data", [X[:4], A[:4]])
def test_a_data_array_is_taken(call, data):
    labelled = xr.DataArray(data)
    with daskblas.accelerate(strict=True):
        found = call(Y, labelled)
    assert is_ours(found) and found.chunks == call(Y, labelled).chunks
    assert_same(found, TALL @ A[:4])


@pytest.mark.parametrize("convert", [sparse.COO, scipy.sparse.csr_matrix])
@pytest.mark.parametrize("call", [da.dot, lambda a, b: da.dot(a, X), lambda a, b: da.dot(A, b)])
def test_sparse_chunks_give_what_dask_gives(convert, call):
    x = X.map_blocks(convert, meta=convert(A[:0, :0]))
    with daskblas.accelerate():
        found = call(x, x)
    assert found.name == call(x, x).name

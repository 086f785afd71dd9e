"""QR, SVD and least squares on tiles, with budgets that the small factor does not fit."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.io
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st

import daskblas
from daskblas import linalg
from daskblas.errors import BudgetError
from tests.helpers import (
    FLOATS,
    assert_same,
    assert_stable,
    budget,
    folder,
    no_computing,
    presented,
    public_data,
    values,
    with_spectrum,
)

PUBLIC = ["494_bus", "LFAT5", "Ragusa16", "ash219", "lp_afiro", "pts5ldd03", "w156", "west0067"]


@pytest.fixture(autouse=True)
def _in_one_thread():
    with dask.config.set(scheduler="sync"):
        yield


def tiles_of(side, short, dtype, rotating=True):
    """A budget for tiles about so wide."""
    item = np.dtype(dtype).itemsize
    per_entry = 48 * np.result_type(dtype, "f8").itemsize if rotating else 10 * item
    return budget(per_entry * side**2 + short * (64 + 24 * item))


def on_tiles(*results):
    assert all("through scratch" in x.dask.layers[x.name].algorithm for x in results)
    found = dask.compute(*results)
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in found]
    return found


def spectrum(kind, n, dtype):
    eps = float(np.finfo(dtype).eps)
    return {
        "random": abs(values(n)),
        "graded": eps ** np.linspace(0, 1, n),
        "clustered": np.resize([1, 2, 0.5], n) + eps**0.6 * np.arange(n) / n,
        "deficient": np.resize([1.0, 0, 1], n),
    }[kind]


KINDS = ["random", "graded", "clustered", "deficient"]


def public(name, dtype):
    a = scipy.io.mmread(public_data(f"mtx/{name}.mtx")).toarray()
    return a.astype(np.result_type(dtype, "c8") if a.dtype.kind == "c" else dtype)


def norm(x):
    return np.sqrt(max(np.linalg.eigvalsh(x.conj().T @ x)[-1], 0))


def svd_errors(a, u, s, vh):
    a, u, vh = (x.astype(np.result_type(x, "f8")) for x in (a, u, vh))
    losses = [norm(x.conj().T @ x - np.eye(len(s))) for x in (u, vh.T)]
    return np.array([norm(a - u * s @ vh) / (norm(a) or 1), *losses])


def assert_near_lapack(errors, lapack, dtype):
    assert (errors <= np.maximum(10 * lapack, 50 * np.finfo(dtype).eps)).all(), (errors, lapack)


def assert_svd(a, u, s, vh):
    assert_near_lapack(svd_errors(a, u, s, vh), svd_errors(a, *scipy.linalg.svd(a, False)), a.dtype)
    assert (s[:-1] >= s[1:]).all() and s[-1] >= 0


def assert_qr(a, q, r):
    assert_stable(a, q, r)
    assert (np.triu(r) == r).all() and (r.diagonal() == abs(r.diagonal())).all()


@settings(max_examples=12)
@given(st.data(), st.integers(30, 50), st.integers(0, 150), st.booleans(), st.sampled_from(FLOATS))
def test_qr_of_any_shape_and_chunking(data, short, more, wide, dtype):
    a = values((short, short + more)[:: 1 if wide else -1], dtype)
    with folder() as path, tiles_of(data.draw(st.integers(15, 24)), short, dtype, rotating=False):
        try:
            x = data.draw(presented(a, path / "a"))
            with no_computing():
                q, r = linalg.qr(x)
        except BudgetError as refusal:
            assert "one chunk of a" in str(refusal)
            q, r = linalg.qr(a)
        assert_qr(a, *on_tiles(q, r))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("kind", "shape"), [*zip(KINDS, [(70, 61), (61, 150), (61, 61), (200, 61)], strict=True)]
)
@pytest.mark.long
def test_stable_for_any_spectrum(kind, shape, dtype):
    a = with_spectrum(shape, spectrum(kind, 61, dtype), dtype)
    with tiles_of(16, 61, dtype, rotating=False):
        assert_qr(a, *on_tiles(*linalg.qr(a)))
    with tiles_of(16, 61, dtype):
        for method in ("auto", "jacobi"):
            assert_svd(a, *on_tiles(*linalg.svd(a, method=method)))


@pytest.mark.parametrize(("name", "dtype"), [*zip(PUBLIC, FLOATS * 2, strict=True)])
def test_public_matrices(name, dtype):
    a = public(name, dtype)
    side = max(8, min(a.shape) // 3 + 1)
    with tiles_of(side, min(a.shape), a.dtype, rotating=False):
        assert_qr(a, *on_tiles(*linalg.qr(a)))
    with tiles_of(side, min(a.shape), a.dtype):
        assert_svd(a, *dask.compute(*linalg.svd(a)))


@pytest.mark.parametrize("scale", [0, 1e-280, 1e290])
def test_extreme_scales(scale):
    a = values((50, 48))
    with tiles_of(16, 48, "f8"):
        u, s, vh = on_tiles(*linalg.svd(a * scale))
        x, rank = on_tiles(*linalg.lstsq(a * scale, a[:, 0] * scale)[::2])
    assert_svd(a * bool(scale), u, s / (scale or 1), vh)
    assert_same(x, np.eye(48)[0] * bool(scale), terms=1e4)
    assert rank == 48 * bool(scale)


@pytest.mark.parametrize(("shape", "dtype", "centred"), [((60, 48), "c16", False), ((48, 60), "f8", True)])
def test_signs_are_those_of_a_matrix_that_fits(shape, dtype, centred):
    a = with_spectrum(shape, np.arange(48, 0, -1), dtype)
    a = a - a.mean(1, keepdims=True) if centred else a
    wanted = dask.compute(*linalg.svd(a))
    with tiles_of(16, 48, dtype):
        for got, expected in zip(linalg.svd(a), wanted, strict=True):  # each in a run of its own
            assert_same(on_tiles(got)[0], expected, terms=1e7)
        assert_same(linalg.norm(a, 2), wanted[1][0])
        u, s, vh = on_tiles(*linalg.svd_compressed(a, 20, n_oversamples=28))
    assert_same(u * s @ vh, wanted[0][:, :20] * wanted[1][:20] @ wanted[2][:20], terms=1e7)


@pytest.mark.parametrize(
    ("shape", "rank", "dtype", "columns"),
    [
        ((130, 50), 50, "f4", ()),
        ((50, 50), 31, "c8", (2,)),
        ((70, 50), 17, "f8", (20,)),
        ((50, 70), 50, "c16", (3,)),
        ((50, 70), 40, "f8", ()),
    ],
)
def test_lstsq_pinv_and_rank(shape, rank, dtype, columns):
    a, b = with_spectrum(shape, np.linspace(1, 2, rank), dtype), values((shape[0], *columns), dtype, 5)
    rcond = 1e-3 if dtype in ("f4", "c8") else None  # rounding has made the rank of those full
    with tiles_of(17, 50, dtype):
        x, residuals, found, s = on_tiles(*linalg.lstsq(a, b, rcond=rcond))
        inverse, *ranks = on_tiles(*linalg.pinv(a, return_rank=True))
        assert [found, *ranks, linalg.matrix_rank(a).compute()] == [rank] * 3
    assert_same(x, np.linalg.lstsq(a, b, rcond=1e-3)[0], terms=1e4)
    assert_same(residuals, np.atleast_1d((abs(a @ x - b) ** 2).sum(0)), terms=1e4)
    assert_same(s, np.linalg.svdvals(a))
    assert_same(inverse, np.linalg.pinv(a, 1e-3), terms=1e3)


@pytest.mark.parametrize("dependent", [False, True])
@pytest.mark.parametrize(("dtype", "digits"), [("f8", 12), ("f4", 4)])
def test_the_units_of_columns_do_not_decide_the_rank(dependent, dtype, digits):
    units = np.random.default_rng(0).permutation(np.logspace(0, -digits, 48))
    a, b = values((90, 48)) * units, values(90, dtype, seed=1)
    a[:, 7] *= 1e-30
    if dependent:
        a[:, units.argmax() - 1] = 2 * a[:, units.argmax()]
    a = a.astype(dtype)
    wanted, squares, rank, _ = dask.compute(*linalg.lstsq(a, b))
    with tiles_of(16, 48, dtype):
        x, residuals, found = on_tiles(*linalg.lstsq(a, b)[:3])
    assert found == rank == 48 - dependent
    assert_same(residuals, squares, terms=1e4)
    rounding = 100 * np.finfo(dtype).eps * (abs(a) @ (abs(x) + abs(wanted))).max()
    np.testing.assert_allclose(a @ x, a @ wanted, rtol=0, atol=rounding)
    assert np.linalg.norm(x) == pytest.approx(np.linalg.norm(wanted), rel=1e-4)
    if not dependent:
        np.testing.assert_allclose(x, wanted, rtol=1e5 * np.finfo(dtype).eps)


def test_cut_offs():
    a, b = with_spectrum((60, 48), np.repeat([2, 1e-3, 1e-9], 16)), values(60)
    with tiles_of(16, 48, "f8"):
        options = [{}, {"tol": 1e-5}, {"rtol": 7e-4}, {"tol": 0.9e-9}, {"tol": 3}]
        assert [linalg.matrix_rank(a, **o).compute() for o in options] == [48, 32, 16, 48, 0]
        x, rank = on_tiles(*linalg.lstsq(a, b, rcond=1e-6)[::2])
    assert rank == 32
    assert_same(x, np.linalg.lstsq(a, b, rcond=1e-6)[0], terms=1e8)


def test_a_rank_that_is_plainly_full_takes_no_svd(tmp_path):
    a, b = values((200, 60)), values(200, seed=1)
    with tiles_of(20, 60, "f8"):
        report = daskblas.to_zarr(linalg.lstsq(a, b)[0], tmp_path / "x")
    assert report.flops < 1.2 * 2 * a.size * 60


@pytest.mark.parametrize(("shape", "dtype"), [((50, 41), "f8"), ((41, 50), "c8")])
def test_block_jacobi(shape, dtype):
    with tiles_of(16, 41, dtype):
        assert_svd(a := values(shape, dtype), *on_tiles(*linalg.svd(a, method="jacobi")))


def test_bad_input():
    a = values((50, 60))
    a[41, 7] = np.nan
    with tiles_of(16, 50, "f8"):
        for x in (linalg.qr(a)[1], linalg.svdvals(a), linalg.pinv(a)):
            with pytest.raises(linalg.LinAlgError, match="a has NaN or infinity at row 41, column 7"):
                x.compute()
        with pytest.raises(linalg.LinAlgError, match="b has NaN or infinity at row 41"):
            linalg.lstsq(a[:, 8:], a[:, 7])[0].compute()
        with pytest.raises(linalg.LinAlgError, match="too large for float64"):
            linalg.svdvals(np.full((60, 60), 1e307)).compute()
    x = da.ones((2000, 2000), chunks=20)
    with budget("200kB"), no_computing(), pytest.raises(BudgetError, match="needs 518 kB") as caught:
        linalg.qr(x)
    with budget(caught.value.needed):
        linalg.qr(x)


def test_a_subnormal_matrix_is_refused_and_not_taken_for_zero():
    a = values((90, 70)) * 1e-310
    with budget("100kB"), pytest.raises(linalg.LinAlgError, match="scale it up"):
        linalg.lstsq(a, a[:, 0])[0].compute()
    with pytest.raises(linalg.LinAlgError, match="overflows"):
        linalg.pinv(a).compute()

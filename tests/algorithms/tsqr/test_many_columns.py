"""Blocks with hundreds of columns: the shape of an EOF analysis."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.linalg

import daskblas
from daskblas import linalg
from daskblas.algorithms.tsqr import tasks
from daskblas.algorithms.tsqr.tree import trees
from daskblas.kernels import reflectors
from daskblas.kernels.backend import HOST
from daskblas.kernels.cpu.qr import CholeskyQr, factor_block, space_for
from daskblas.kernels.householder import MANY_COLUMNS, HouseholderQr
from tests.helpers import FLOATS, assert_stable, budget, store, values, with_spectrum

N = MANY_COLUMNS + 3


def with_last(a, columns):
    return np.hstack([a[:, : -columns.shape[1]], columns])


KINDS_OF_BLOCK = {
    "gaussian": (lambda a: a, CholeskyQr),
    "units": (lambda a: a * np.geomspace(1e-6, 1e6, N), CholeskyQr),
    "fitted": (
        lambda a: with_last(a, a[:, :-2] @ values((N - 2, 2), a.dtype) + 1e-2 * a[:, -2:]),
        CholeskyQr,
    ),
    "zero right-hand side": (lambda a: with_last(a, 0 * a[:, :1]), HouseholderQr),
    "ill-conditioned": (lambda a: a @ with_spectrum((N, N), np.geomspace(1, 1e-5, N)), HouseholderQr),
    "centred": (lambda a: a - a[:, :-2].mean(1, keepdims=True), HouseholderQr),
    "two alike": (lambda a: a + 9 * a[:, 99:100] * (np.arange(N) == 200), HouseholderQr),
    "one strong mode": (lambda a: a + 0.2 * a[:, :1] * (np.arange(N) >= 99), HouseholderQr),
    "short": (lambda a: a[: 2 * N], HouseholderQr),
    "tiny": (lambda a: a * np.finfo(a.dtype).tiny ** 0.6, HouseholderQr),
    "huge": (lambda a: a * np.finfo(a.dtype).max ** 0.6, HouseholderQr),
}


@pytest.mark.parametrize(("dtype", "order"), [("f4", "F"), ("f8", "C"), ("c8", "C")])
@pytest.mark.parametrize("kind", KINDS_OF_BLOCK)
def test_cholesky_qr_is_used_only_where_it_is_as_good(dtype, order, kind):
    change, method = KINDS_OF_BLOCK[kind]
    a = change(values((6 * N, N), dtype)).astype(dtype, order=order)
    block = factor_block([a[:, :-2], a[:, -2:]], np.empty(space_for(*a.shape, a.dtype), dtype))
    block.times(np.eye(N, dtype=dtype), q := np.empty_like(a))
    assert type(block) is method
    scale = np.where(a.any(0), abs(a).max(0), 1)
    assert_stable(a / scale, q, block.r / scale)


def test_nan_is_found_in_contiguous_columns():
    a = np.ones((5 * N, N), order="F")
    a[-1, -1] = np.nan
    assert factor_block([a], np.empty(space_for(*a.shape, a.dtype))) is None


def test_blocks_are_tall_and_shrink_to_the_same_least():
    found = list(trees(tuple(range(0, 120_001, 1000)), 1000))
    assert 4500 <= np.diff(found[0].edges).min() <= np.diff(found[0].edges).max() <= 9000
    assert found[-1].block_rows == 2000


@pytest.mark.parametrize(("dtype", "centred"), [("f4", False), ("f8", True)])
def test_svd_of_a_wide_matrix(tmp_path, monkeypatch, dtype, centred):
    a = values((N, 24_000), dtype)
    if centred:
        a = a.cumsum(0)
        a -= a.mean(0)
    searched, leaf_peaks = [], tasks.leaf_peaks

    def counted(leaf, given):
        searched.append(given.c.shape[1])
        return leaf_peaks(leaf, given)

    monkeypatch.setattr(tasks, "leaf_peaks", counted)
    with budget("150MB", 2):
        u, s, vh = dask.compute(*linalg.svd(store(tmp_path, a, (200, 1000))), scheduler="sync")
    assert_stable(a.T, vh.T, (u * s).T)
    assert abs(s - scipy.linalg.svdvals(a.astype(float))).max() <= 20 * np.finfo(dtype).eps * s[0]
    if centred:  # the null vector takes no pass for its sign
        assert searched and not any(searched)
        assert (vh.sum(1) > 0).all()


def test_a_good_fit():
    a = values((24_000, N))
    b = a @ values((N, 2)) + 1e-9 * np.sin(np.arange(48_000)).reshape(-1, 2)
    x = linalg.lstsq(da.from_array(a, (2000, N)), b)[0].compute()
    np.testing.assert_allclose(x, np.linalg.lstsq(a, b)[0], rtol=0, atol=1e-13)


def test_nan_in_a_right_hand_side_spoils_only_its_column():
    a, b = values((4000, N)), values((4000, 2), seed=1)
    b[3000, 0] = np.nan
    with budget("30MB", 4):
        x = linalg.lstsq(da.from_array(a, (500, N)), b)[0].compute()
    assert np.isnan(x[:, 0]).all()
    np.testing.assert_allclose(x[:, 1], np.linalg.lstsq(a, b[:, 1])[0], rtol=0, atol=1e-14)


def test_the_plan_counts_the_packed_factors(tmp_path):
    with budget("150MB", 2):
        s = linalg.svdvals(store(tmp_path / "a", values((24_000, N)), (1000, N)))
        planned, counted = daskblas.explain(s), daskblas.to_zarr(s, tmp_path / "s")
    assert counted.bytes_written > 4 * N * N
    for name in ("flops", "bytes_read", "bytes_written"):
        assert getattr(counted, name) == pytest.approx(getattr(planned, name), rel=0.05)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("rows", "n"), [(420, 385), (150, 424), (1, 512)])
def test_a_wide_tile_is_folded_into_a_triangle(dtype, rows, n):
    a = values((n + rows, n), dtype)
    a[:n] = np.triu(a[:n])
    r, q = a[:n].copy("F"), np.eye(n + rows, n, dtype=dtype)
    packed = reflectors.factor_below(r, a[n:])
    reflectors.reflect(HOST, packed, q[:n], q[n:], adjoint=False)
    assert_stable(a, q, r)

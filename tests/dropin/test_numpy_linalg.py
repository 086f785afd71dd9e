"""`numpy.linalg` on dask arrays: full factors, odd arguments, and stacks."""

import dask
import dask.array as da
import numpy as np
import pytest
from dask.callbacks import Callback

import daskblas
from tests.helpers import assert_same, budget, no_computing, store, values


@pytest.fixture(autouse=True)
def _strictly():
    with daskblas.accelerate(strict=True):
        yield


def test_slices_of_a_full_svd_cost_what_the_thin_one_does(tmp_path):
    a = values((600, 4408))
    x = store(tmp_path / "a", a, (600, 500))
    with budget("64MB"):
        with no_computing():
            u, s, vh = np.linalg.svd(x)
        assert (u.shape, vh.shape) == ((600, 600), (4408, 4408))
        thin = np.linalg.svd(x, full_matrices=False)
        assert daskblas.explain(vh[:5]).flops == daskblas.explain(thin.Vh[:5]).flops
        done = []
        with Callback(pretask=lambda key, *_: done.append(str(key))):
            u, s, vh = dask.compute(u[:, :5], s[:5], vh[:5])
    assert sum("tsqr-finish" in key for key in done) == 1
    assert not any("completion" in key or "polar" in key for key in done)
    assert_same(u.T @ a, s[:, None] * vh, terms=10**4)
    assert_same(s**2, np.linalg.eigvalsh(a @ a.T)[:-6:-1], terms=10**4)


def test_a_full_factor_of_terabytes_is_only_a_graph():
    with budget("600MB"), no_computing():
        q, r = np.linalg.qr(da.ones((10**6, 3), chunks=(10**4, 3)), "complete")
    assert (q.shape, r.shape) == ((10**6, 10**6), (10**6, 3))
    assert max(q.npartitions, r.npartitions) < 25_000


@pytest.mark.parametrize(
    ("shape", "memory"), [((300, 4), "400kB"), ((2, 200, 3), "300kB"), ((3, 5, 2), None)]
)
@pytest.mark.parametrize("dtype", ["f8", "c16"])
def test_full_factors_are_unitary(shape, memory, dtype):
    a, (m, k) = values(shape, dtype), shape[-2:]
    a[..., :2, :] = 0  # so that the first rows of the thin factor are singular
    with budget(memory):
        x = da.from_array(a, 50)
        (q, r), (u, s, vh) = dask.compute(np.linalg.qr(x, "complete"), np.linalg.svd(x.swapaxes(-1, -2)))
    for square in (q, vh):
        assert_same(square @ square.conj().mT, np.broadcast_to(np.eye(m, dtype=dtype), square.shape))
    assert_same(q @ r, a)
    assert_same(u * s[..., None, :] @ vh[..., :k, :], a.mT)


@pytest.mark.parametrize("shape", [(2, 0), (0, 2), (0, 0), (3, 2, 0), (0, 3, 2)])
def test_full_factors_of_empty_matrices(shape):
    x, a = da.zeros(shape, chunks=-1), np.zeros(shape)
    lazy = *np.linalg.qr(x, "complete"), *np.linalg.svd(x)
    for got, wanted in zip(lazy, (*np.linalg.qr(a, "complete"), *np.linalg.svd(a)), strict=True):
        assert_same(got, wanted)


def test_tolerances_may_be_arrays():
    a = np.diag([2, 1, 0.1])
    x, stack = da.from_array(a, 2), da.from_array(np.stack([a, a]), 2)
    assert np.linalg.matrix_rank(x, tol=np.array(0.5)).compute() == 2
    assert_same(np.linalg.pinv(x, np.array(0.1)), np.linalg.pinv(a, 0.1))
    for y in (x, stack):
        assert np.linalg.matrix_rank(y, tol=np.array([0.5, 1.5])).compute().tolist() == [2, 1]
    assert_same(np.linalg.pinv(stack, [0.1, 0.6]), np.linalg.pinv(np.stack([a, a]), [0.1, 0.6]))


@pytest.mark.parametrize(
    "call",
    [
        np.linalg.cholesky,
        np.linalg.det,
        np.linalg.eigvalsh,
        np.linalg.inv,
        np.linalg.matrix_rank,
        np.linalg.pinv,
        np.linalg.slogdet,
        np.linalg.svdvals,
        lambda a: np.linalg.eigh(a, "U").eigenvalues,
        lambda a: np.linalg.norm(a, "nuc", (3, 2), keepdims=True),
        lambda a: np.linalg.pinv(a + np.tri(4, k=-1).T, hermitian=True),
        lambda a: np.linalg.solve(a, np.arange(4)),
        lambda a: np.linalg.svd(a, compute_uv=False, hermitian=True),
    ],
)
def test_stacks(call):
    a = values((3, 2, 4, 4))
    a = a @ a.mT + np.eye(4)
    with no_computing():
        lazy = call(da.from_array(a, (2, 1, 3, 4)))
    wanted = call(a)
    assert getattr(lazy, "_fields", None) == getattr(wanted, "_fields", None)
    assert_same(dask.compute(lazy)[0], wanted, terms=10**4)

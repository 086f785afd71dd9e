import inspect

import dask
import dask.array as da
import numpy as np
import pytest
import sparse
import xarray as xr
from dask.array.linalg import solve as imported_early

import daskblas
from tests.algorithms.test_square import definite
from tests.helpers import assert_same, budget, values

A, S, TALL = values((8, 8)), definite(8, "c16"), values((12, 4))
X, Y = da.from_array(A, 4), da.from_array(TALL, (4, 4))


def is_ours(x):
    return any(type(layer).__name__ == "ResultLayer" for layer in x.dask.layers.values())


ROUTES = {
    "@": lambda x: x @ x,
    "reflected @": lambda x: A @ x,
    "list @": lambda x: A.tolist() @ x,
    "matmul": lambda x: np.matmul(x, x),
    "method": lambda x: x.dot(x),
    "dot": lambda x: np.dot(x, A),
    "tensordot": lambda x: np.tensordot(x, x, axes=1),
    "vdot": lambda x: np.vdot(x, x),
    "cov": np.cov,
    "inv": np.linalg.inv,
    "solve": lambda x: (imported_early if isinstance(x, da.Array) else np.linalg.solve)(x, x[:, 0]),
}


@pytest.mark.parametrize("name", ROUTES)
def test_every_route_uses_daskblas_only_inside_the_block(name):
    with daskblas.accelerate():
        result = ROUTES[name](X)
    assert is_ours(result)
    assert not is_ours(ROUTES[name](X))
    assert_same(result.compute(), ROUTES[name](A), terms=1e4)


def test_dask_is_restored_after_an_error_and_after_the_last_of_several():
    before = [(f.__code__, f.__kwdefaults__, dict(vars(f))) for f in (da.matmul, da.linalg.svd)]
    signature, outer = inspect.signature(da.linalg.svd), daskblas.accelerate()
    with pytest.raises(ZeroDivisionError), daskblas.accelerate():
        assert inspect.signature(da.linalg.svd) == signature
        raise ZeroDivisionError
    assert is_ours(X @ X)
    outer.close()
    outer.close()
    assert before == [(f.__code__, f.__kwdefaults__, vars(f)) for f in (da.matmul, da.linalg.svd)]


def test_every_function_of_dasks_linalg_exists_with_its_arguments():
    for name, theirs in inspect.getmembers(da.linalg, inspect.isfunction):
        if theirs.__module__ == da.linalg.__name__ and not name.startswith("_"):
            wanted = list(inspect.signature(theirs).parameters)
            assert list(inspect.signature(getattr(daskblas.linalg, name)).parameters)[: len(wanted)] == wanted


@pytest.mark.parametrize(
    "convert", [sparse.COO, lambda x: np.ma.masked_less(x, 0), lambda x: x.astype(object)]
)
def test_other_chunks_are_left_to_dask(convert):
    x = X.map_blocks(convert, meta=convert(A[:0, :0]))
    plain = da.tensordot(x, x, 1)
    with daskblas.accelerate():
        assert da.tensordot(x, x, 1).name == plain.name


def test_a_product_beyond_the_budget_is_left_to_dask():
    with daskblas.accelerate(), budget(100), pytest.warns(da.PerformanceWarning, match="needs"):
        assert_same((X @ X).compute(), A @ A)


def test_xarray_keeps_its_labels():
    labelled = xr.DataArray(X, dims=("i", "j"))
    with daskblas.accelerate():
        result = labelled @ labelled.rename(i="k")
    assert result.dims == ("i", "k")
    assert_same(result.values, A @ A.T)


@pytest.mark.parametrize(
    "call",
    [
        lambda a, s, t: np.linalg.cholesky(s),
        lambda a, s, t: np.linalg.cholesky(s, upper=True),
        lambda a, s, t: np.linalg.solve(a, s),
        lambda a, s, t: np.linalg.det(s),
        lambda a, s, t: np.linalg.slogdet(a).logabsdet,
        lambda a, s, t: np.linalg.matmul(t, t.T),
        lambda a, s, t: np.linalg.norm(t, 2),
        lambda a, s, t: np.linalg.matrix_rank(t),
        lambda a, s, t: np.linalg.matrix_rank(np.tril(a * 0 + 1), hermitian=True),
        lambda a, s, t: np.linalg.pinv(a + 1j * a.T, hermitian=True),
        lambda a, s, t: np.linalg.svd(a, hermitian=True).S,
        lambda a, s, t: np.linalg.pinv(t, 0.9),
        lambda a, s, t: np.linalg.lstsq(t, t[:, 0] ** 2)[0],
        lambda a, s, t: np.linalg.svd(t, compute_uv=False),
        lambda a, s, t: abs(np.linalg.svd(t, full_matrices=False).U),
        lambda a, s, t: abs(np.linalg.qr(t, "r")),
        lambda a, s, t: np.linalg.eigvalsh(a, "U"),
        lambda a, s, t: abs(np.linalg.eigh(a).eigenvectors),
    ],
)
def test_numpys_functions_keep_numpys_conventions(call):
    with daskblas.accelerate():
        result = call(X, da.from_array(S, 3), Y)
    assert is_ours(result)
    assert_same(result.compute(), call(A, S, TALL), terms=1e4)


def test_numpys_square_factors():
    with daskblas.accelerate():
        (q, r), (u, s, vh) = dask.compute(tuple(np.linalg.qr(Y, "complete")), tuple(np.linalg.svd(Y.T)))
    assert_same(q @ r, TALL)
    assert_same(u * s @ vh[:4], TALL.T)
    for square in (q, vh):
        assert_same(square.T @ square, np.eye(12))


def test_compression_matrix_spans_the_range():
    a = values((60, 3), "c16") @ values((3, 40), "c16", 1)
    c = daskblas.linalg.compression_matrix(a, 3, seed=0).compute()
    assert c.shape == (20, 60)
    assert_same(c.conj().T @ (c @ a), a, terms=1e4)

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from daskblas.kernels.cpu import blas, sparse


def values(rng, shape, dtype):
    """Small integers, so that every order of summation gives the same bits."""
    x = rng.integers(-3, 4, shape)
    return (x + 1j * rng.integers(-3, 4, shape) if np.dtype(dtype).kind == "c" else x).astype(dtype)


def untidy(rng, shape, per_row, dtype, index=np.int32):
    """With empty rows, unsorted and repeated indices, and explicit zeros."""
    indptr = np.r_[0, rng.integers(0, 2 * per_row + 1, shape[0]).cumsum()]
    a = scipy.sparse.csr_array(
        (values(rng, indptr[-1], dtype), rng.integers(0, shape[1], indptr[-1]), indptr), shape
    )
    a.indices, a.indptr = a.indices.astype(index), a.indptr.astype(index)
    return a


KINDS = [
    ("f4", np.int32),
    ("f8", np.int64),
    *(
        pytest.param(*kind, marks=pytest.mark.long)
        for kind in [("c16", np.int32), ("i8", np.int64), ("?", np.int32)]
    ),
]


@pytest.mark.parametrize(("dtype", "index"), KINDS)
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.integers(0, 40),
    st.integers(1, 300),
    st.integers(0, 60),
    st.sampled_from([0, 1, 3, 64, 70]),
    st.booleans(),
)
def test_products_are_scipys(dtype, index, m, n, per_row, width, transpose):
    rng = np.random.default_rng(m * n)
    a = untidy(rng, (m, n), per_row, dtype, index)
    before = a.copy()
    full = a.toarray().T if transpose else a.toarray()
    dense, out = values(rng, (width, full.shape[1]), dtype).T, values(rng, (len(full), width), dtype)
    expected = out + full @ dense
    sparse.csrmm(out, a, dense, transpose)
    np.testing.assert_array_equal(out, expected)

    b, full = untidy(rng, (m, 7), 2, dtype, index), a.toarray()
    left = full.conj().T if transpose else full.T
    square, oblong = np.zeros((n, n), dtype), np.zeros((n, 7), dtype)
    sparse.csrgram(square, a, hermitian=transpose)
    sparse.csrgram(oblong, a, b, hermitian=transpose)
    np.testing.assert_array_equal(np.tril(square), np.tril(left @ full))
    np.testing.assert_array_equal(oblong, left @ b.toarray())
    np.testing.assert_array_equal(a.indices, before.indices)
    np.testing.assert_array_equal(a.data, before.data)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_work_in_parts_that_fit_the_cache(monkeypatch, is_sorted):
    monkeypatch.setattr(sparse, "_CACHED", 2**12)
    monkeypatch.setattr(sparse, "_GRAM_ENTRIES", 150)
    rng = np.random.default_rng(0)
    a = untidy(rng, (30, 2000), 100, "f4")
    if is_sorted:
        a.sort_indices()
    x, y, z = values(rng, (2000, 64), "f4"), np.zeros((30, 64), "f4"), np.zeros((2000, 64), "f4")
    sparse.csrmm(y, a, x)
    sparse.csrmm(z, a, y, transpose=True)
    np.testing.assert_array_equal(z, a.T @ (a @ x))
    square = np.zeros((2000, 2000), "f4")
    sparse.csrgram(square, a)
    np.testing.assert_array_equal(square, np.tril((a.T @ a).toarray()))


@pytest.mark.parametrize(("density", "by_blas"), [(0.02, False), (0.9, True)])
def test_density_chooses_between_loops_and_blas(monkeypatch, density, by_blas):
    calls = []
    monkeypatch.setattr(blas, "call", lambda name, *args: calls.append(name))
    a = scipy.sparse.random_array((200, 300), density=density, format="csr", dtype="f4")
    sparse.csrmm(np.zeros((200, 256), "f4"), a, np.ones((300, 256), "f4"))
    sparse.csrgram(np.zeros((300, 300), "f4"), a)
    assert calls == ["sgemm", "ssyrk"] * by_blas


def test_a_zero_that_is_not_stored_hides_a_nan_at_any_density():
    full, dense = np.ones((50, 50), "f4"), np.ones((50, 256), "f4")
    full[0, 0], dense[0] = 0, np.nan
    a, out = scipy.sparse.csr_array(full), np.zeros((50, 256), "f4")
    sparse.csrmm(out, a, dense)
    np.testing.assert_array_equal(out, a @ dense)


def test_shapes_that_do_not_match_are_refused():
    a = scipy.sparse.eye_array(4, 5, format="csr")
    with pytest.raises(ValueError, match="do not give"):
        sparse.csrmm(np.zeros((4, 2)), a, np.zeros((4, 2)))
    with pytest.raises(ValueError, match="do not give"):
        sparse.csrgram(np.zeros((4, 4)), a)


@pytest.mark.parametrize("dtype", ["f4", "c16", "i2"])
def test_moments(dtype):
    a = untidy(np.random.default_rng(0), (50, 30), 6, dtype)
    mean, squares, nans = sparse.column_moments(a)
    full = a.toarray().astype(np.result_type(dtype, float))
    np.testing.assert_allclose(mean, full.mean(0), atol=1e-14)
    np.testing.assert_allclose(squares, 50 * full.var(0))
    assert not nans.any()


def test_moments_of_offset_constant_and_nan_columns():
    noise = np.random.default_rng(0).standard_normal(99)
    full = np.c_[1e9 + noise, np.full(99, 0.1), np.where(noise > 0, np.nan, 1)]
    mean, squares, nans = sparse.column_moments(scipy.sparse.csr_array(full))
    assert squares[0] == pytest.approx(99 * noise.var(), rel=1e-6)
    assert (mean[1], squares[1]) == (0.1, 0)
    assert list(nans) == [0, 0, (noise > 0).sum()]

"""The routines of `linalg` on sparse matrices, against SciPy."""

from unittest import mock

import dask
import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.linalg import cg, spsolve

import daskblas
from daskblas import linalg
from daskblas.algorithms.spectral import lanczos
from tests.algorithms.sparse.test_products import ways, worked_on
from tests.helpers import assert_same, budget, folder, load, public_data, values
from tests.sparse_helpers import lazy, sprinkled, stored, write_zarr

MATRICES = ["494_bus", "LFAT5", "Ragusa16", "ash219", "lp_afiro", "pts5ldd03", "w156", "west0067"]


def laplacian(*sides):
    lines = (scipy.sparse.diags_array([-1, 2.0, -1], offsets=[-1, 0, 1], shape=(n, n)) for n in sides)
    return scipy.sparse.csr_array(scipy.sparse.kronsum(*lines))


def suitesparse(name):
    return scipy.sparse.csr_array(scipy.io.mmread(public_data(f"mtx/{name}.mtx")))


@pytest.mark.parametrize("name", MATRICES)
@pytest.mark.parametrize("kind", ["csr", pytest.param("csc", marks=pytest.mark.long)])
def test_products_with_suitesparse_matrices(tmp_path, name, kind):
    a = suitesparse(name)
    x, (m, n) = stored(tmp_path, a, 200, kind), a.shape
    right, left = values((n, 3)), values((2, m))
    with budget("2MB"):
        assert_same(daskblas.matmul(x, right), a @ right)
        assert_same(daskblas.matmul(left, x), left @ a)
        assert_same(daskblas.gram(x), (a.conj().T @ a).toarray())
        assert_same(daskblas.matmul(a.tocoo(), x.T), (a @ a.T).toarray())
        assert_same(linalg.aslinearoperator(x).H @ left.T, a.conj().T @ left.T)


@pytest.mark.long
@pytest.mark.parametrize("name", MATRICES)
def test_factorisations_of_suitesparse_matrices(tmp_path, name):
    a = suitesparse(name)
    x, s = stored(tmp_path, a, 200), scipy.linalg.svdvals(a.toarray())
    assert_same(linalg.svdvals(x), s)
    np.testing.assert_allclose(linalg.svd_compressed(x, 3, n_power_iter=12, seed=0)[1], s[:3], rtol=1e-3)
    if a.shape[0] == a.shape[1] and s[-1] > 1e-12 * s[0]:
        b = a @ values(a.shape[:1])
        assert np.linalg.norm(a @ linalg.solve(x, b).compute() - b) <= 1e-13 * s[0] * len(b)


@pytest.mark.long
@pytest.mark.parametrize("name", ["494_bus", "pts5ldd03"])
def test_the_top_of_the_spectrum_of_suitesparse_matrices(name):
    a = suitesparse(name)
    n = a.shape[0]
    with budget(n * 3500 + 700_000):  # too little for LAPACK
        w, _ = linalg.eigh(a, subset_by_index=[n - 2, n - 1])
        assert "sparse" in daskblas.explain(w).algorithm
        assert_same(w, scipy.linalg.eigvalsh(a.toarray())[-2:])


def assert_pairs(a, w, v, subset):
    assert_same(w, np.linalg.eigvalsh(a)[subset[0] : subset[1] + 1].astype(w.dtype))
    assert_same(a @ v, v * w, 1000)
    assert_same(v.conj().T @ v, np.eye(len(w), dtype=v.dtype))
    np.testing.assert_allclose(v.real.max(0), np.abs(v).max(0), rtol=1e-3)  # a largest entry is positive


@pytest.mark.parametrize(
    ("dtype", "kind", "lower", "subset"),
    [("f8", "csr", True, (395, 399)), ("f4", "csc", True, (0, 2)), ("c16", "csc", False, (397, 398))],
)
def test_eigh_finds_multiple_eigenvalues_from_one_triangle(tmp_path, dtype, kind, lower, subset):
    phases = np.exp(1j * np.arange(400)) if dtype == "c16" else np.ones(400)
    a = (phases[:, None] * laplacian(20, 20).toarray() * phases.conj()).astype(dtype)
    rubbish = np.where(sprinkled(a.shape, 0.002) > 0, np.nan, 0).astype(dtype)
    given = np.tril(a) + np.triu(rubbish, 1) if lower else np.triu(a) + np.tril(rubbish, -1)
    with budget(400_000 * np.dtype(dtype).itemsize):
        w, v = linalg.eigh(stored(tmp_path, given, 300, kind), lower=lower, subset_by_index=subset)
        assert "kept sparse" in ways(daskblas.explain(v))
        assert_pairs(a, *dask.compute(w, v), subset)


@pytest.mark.long
@pytest.mark.parametrize("outlier", [0, 1000])
def test_eigh_takes_few_ritz_steps_although_eigenvalues_lie_close(outlier):
    n = 1500
    a = laplacian(n, 1) + scipy.sparse.diags_array(float(outlier) * (np.arange(n) == 700))
    wanted = scipy.linalg.eigvalsh_tridiagonal(a.diagonal(), a.diagonal(1))[-3:]
    with budget("10MB"), mock.patch.object(lanczos, "ritz_step", wraps=lanczos.ritz_step) as step:
        assert_same(linalg.eigvalsh(a, subset_by_index=[n - 3, n - 1]), wanted)
    assert 0 < step.call_count <= 20


@pytest.mark.long
def test_eigh_streams_a_matrix_that_no_task_can_hold(tmp_path):
    a = sprinkled((600, 600), 0.3)
    a = a + a.T + np.diag(np.arange(600) < 2) * [[1e3]] + np.diag(np.arange(600) == 0) * 500
    with budget("3.6MB"):
        w, v = linalg.eigh(stored(tmp_path / "a", a, 4000), subset_by_index=(598, 599))
        assert "a pass for each step" in daskblas.explain(v).algorithm
        daskblas.to_zarr_many({tmp_path / "w": w, tmp_path / "v": v})
    assert_pairs(a, load(tmp_path / "w"), load(tmp_path / "v"), (598, 599))


@pytest.mark.parametrize(("sign", "dent", "subset"), [(1, 0, (0, 3)), (1, 1, (0, 3)), (-1, 0, (598, 599))])
def test_eigh_of_an_eigenvalue_that_fills_the_block(sign, dent, subset):
    path = laplacian(20, 1).toarray()
    path -= np.diag(path.sum(1))
    a = scipy.sparse.block_diag([scipy.sparse.csr_array(sign * path)] * 30, format="csr")
    a[7, 7] -= dent  # gives one lower eigenvalue
    with budget("6MB"), mock.patch.object(lanczos, "ritz_step", wraps=lanczos.ritz_step) as step:
        w, v = dask.compute(*linalg.eigh(a, subset_by_index=subset))
    assert 0 < step.call_count < lanczos.MOST_PASSES // 4
    np.testing.assert_allclose(w, np.linalg.eigvalsh(a.toarray())[subset[0] : subset[1] + 1], atol=1e-13)
    np.testing.assert_allclose(a @ v, v * w, atol=1e-13)
    assert_same(v.T @ v, np.eye(len(w)))


def test_eigh_says_where_a_nan_is():
    a = laplacian(20, 20).tolil()
    a[300, 7] = np.nan
    with budget("3MB"), pytest.raises(linalg.LinAlgError, match="a has NaN or infinity at row 300, column 7"):
        linalg.eigvalsh(a.tocsc(), subset_by_index=[399, 399]).compute()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*sort the list")
@given(st.data(), st.sampled_from(["f8", "c16"]), st.sampled_from(["120kB", "1GB"]))
def test_any_sparse_operand_as_an_operator(data, dtype, memory):
    with folder() as path, budget(memory, 3):
        x, a = data.draw(worked_on(path / "a", dtype))
        operator, right, left = linalg.aslinearoperator(x), values((a.shape[1], 2)), values(len(a), "c16")
        assert_same(operator @ right, a @ right, 10_000)
        assert_same(operator.H @ left, a.conj().T @ left, 10_000)


@pytest.mark.parametrize(("memory", "is_kept"), [("20MB", True), ("400kB", False)])
def test_an_operator_keeps_the_entries_if_they_fit(tmp_path, memory, is_kept):
    a = scipy.sparse.random_array((1000, 1000), density=0.08, format="csr", rng=0)
    with budget(memory):
        operator = linalg.aslinearoperator(stored(tmp_path, a, 2000))
        assert_same(operator @ np.ones(1000), a.sum(1))
        write_zarr(tmp_path, 2 * a, 2000)
        assert_same(operator @ np.ones(1000), a.sum(1) * (1 if is_kept else 2))


@pytest.mark.long
def test_conjugate_gradients_on_a_cluster(client):
    a, b = laplacian(6, 7), values((42,))
    x, info = cg(linalg.aslinearoperator(lazy(a.toarray(), (10, 42))), b, rtol=1e-10)
    assert info == 0
    np.testing.assert_allclose(x, spsolve(a, b), atol=1e-8)


@pytest.mark.parametrize(("kind", "block_size", "shift"), [("csr", 1, 0), ("csc", 7, 0), ("csc", 4, 0.001)])
def test_jacobi_takes_the_steps_that_it_takes_on_the_dense_matrix(tmp_path, kind, block_size, shift):
    a, b, row = sprinkled((90, 90), 0.05) + 200 * np.eye(90), values((90,)), shift * np.arange(90)
    x = stored(tmp_path, a, kind=kind)
    steps = [], []
    for matrix, seen in zip((x - row if shift else x, a - row), steps, strict=True):
        with budget("100kB"):
            assert (
                linalg.jacobi_solve(matrix, b, rtol=1e-9, block_size=block_size, callback=seen.append)[1] == 0
            )
    assert_same(*map(np.array, steps))


def test_svd_compressed_of_a_centred_matrix_stays_sparse(tmp_path):
    a = sprinkled((300, 80), 0.1)
    a[:100, :20] *= 30
    x = stored(tmp_path, a, 500)
    results = linalg.svd_compressed(x - x.mean(0), 4, n_power_iter=2, seed=0)
    assert "kept sparse" in (why := ways(daskblas.explain(results[0]))) and "made dense" not in why
    for got, wanted in zip(
        dask.compute(*results), linalg.svd_compressed(a - a.mean(0), 4, n_power_iter=2, seed=0), strict=True
    ):
        np.testing.assert_allclose(got, wanted, atol=1e-9)


SQUARE = (laplacian(8, 9) + scipy.sparse.eye_array(72)).toarray()
DENSE = {
    "copy": (lambda x: x + 0, lambda a: a),
    "qr": (lambda x: abs(linalg.qr(x[:, :9], mode="r")), lambda a: abs(np.linalg.qr(a[:, :9], "r"))),
    "lstsq": (lambda x: linalg.lstsq(x[:, :9], SQUARE[0])[0], lambda a: np.linalg.lstsq(a[:, :9], a[0])[0]),
    "cholesky": (lambda x: linalg.cholesky(x, lower=True), np.linalg.cholesky),
    "inv": (linalg.inv, np.linalg.inv),
    "eigvalsh": (linalg.eigvalsh, np.linalg.eigvalsh),
}


@pytest.mark.parametrize("name", DENSE)
@pytest.mark.parametrize(
    "kind", ["stored", *(pytest.param(x, marks=pytest.mark.long) for x in ("memory", "blocks"))]
)
def test_other_routines_make_dense_tiles_in_the_task_and_say_so(tmp_path, name, kind):
    routine, reference = DENSE[name]
    x = stored(tmp_path / "a", SQUARE, 1000) if kind == "stored" else lazy(SQUARE, (20, 40))
    with budget("400kB" if name == "eigvalsh" else "100kB"):
        x = scipy.sparse.csc_array(SQUARE) if kind == "memory" else x
        result = x if name == "copy" else routine(x)
        report = daskblas.to_zarr(result, tmp_path / "c")
    assert "sparse, but made dense tile by tile in the task" in ways(report)
    assert_same(load(tmp_path / "c"), reference(SQUARE))

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse.linalg as spla
from hypothesis import given
from hypothesis import strategies as st

import daskblas
from daskblas.errors import BudgetError, DtypeError, LinAlgError, ShapeError, UsageError
from daskblas.linalg import aslinearoperator, jacobi_solve
from tests.helpers import FLOATS, budget, folder, no_computing, presented, public_data, store, values
from tests.proxy import proxy_to

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def dominant(n, dtype="f8"):
    a = values((n, n), dtype) // 64 if np.dtype(dtype).kind == "i" else values((n, n), dtype)
    return a + np.diag(2 * np.abs(a).sum(1) + 1).astype(dtype)


def residual(a, x, b):
    return np.linalg.norm(b - a.astype("c16") @ x) / np.linalg.norm(b)


A, B = dominant(96), values(96, seed=1)


@given(
    st.data(),
    st.integers(1, 60),
    st.sampled_from([*FLOATS, "i2"]),
    st.sampled_from(FLOATS),
    st.sampled_from([1, 1, 2, 7, 100]),
    st.sampled_from([1.0, 0.7]),
    st.sampled_from([4, 1000]),
)
def test_the_iterates_are_the_textbooks(data, n, dtype, b_dtype, size, omega, chunks_in_budget):
    a, b, seen = dominant(n, dtype), values(n, b_dtype, 1), []
    x0 = data.draw(st.sampled_from([None, values(n, b_dtype, 2) / 100]))
    with folder() as path:
        operand = data.draw(presented(a, path / "a"))
        chunk = np.prod(getattr(operand, "chunksize", 1)) * a.itemsize
        with budget(int(12_000 + chunks_in_budget * chunk + 16 * n * size), data.draw(st.integers(1, 4))):
            x, info = jacobi_solve(
                operand, b, x0, rtol=1e-4, block_size=size, omega=omega, callback=seen.append
            )
    assert (info, x.shape, x.dtype) == (0, (n,), np.result_type("f8" if dtype == "i2" else dtype, b_dtype))
    assert residual(a, x, b) <= 1e-4 + 10 * np.finfo(x.dtype).eps
    d = scipy.linalg.block_diag(*[a[i : i + size, i : i + size] for i in range(0, n, size)]).astype("c16")
    wanted = np.zeros(n) if x0 is None else x0
    for iterate in seen:
        wanted = wanted + omega * np.linalg.solve(d, b - a.astype("c16") @ wanted)
        assert np.linalg.norm(iterate - wanted) <= 100 * np.finfo(x.dtype).eps * np.linalg.norm(wanted)
    np.testing.assert_array_equal(x, seen[-1])


@pytest.mark.parametrize("memory", ["30kB", "10MB"])
def test_one_read_for_each_iteration_or_one_in_all(s3, s3_folder, memory):
    store(s3_folder, A, (24, 24), storage_options=s3.options)
    with proxy_to(s3) as proxy, budget(memory):
        a, seen = daskblas.from_zarr(s3_folder, storage_options=proxy.options), []
        proxy.reset()
        x, info = jacobi_solve(a, B, callback=seen.append)
        assert info == 0 and residual(A, x, B) <= 1e-5 and len(seen) > 2
        # The quarter is the chunks on the diagonal.
        assert proxy.bytes_out == A.nbytes * (1 if memory == "10MB" else len(seen) + 0.25)


@pytest.mark.parametrize("memory", ["30kB", "10MB"])
def test_a_lazy_matrix_is_computed_once_also_for_a_b_that_is_made_from_it(tmp_path, memory):
    calls = []

    def jitter(block):
        calls.append(1)
        return block * np.random.default_rng().uniform(0.9, 1.1, block.shape)

    a = da.from_array(A, 24).map_blocks(jitter, meta=A[:0, :0])
    with budget(memory), dask.config.set({"daskblas.scratch": str(tmp_path)}):
        x, info = jacobi_solve(a, a @ B, rtol=1e-12)
    assert (info, len(calls)) == (0, 16)
    np.testing.assert_allclose(x, B, atol=1e-10)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("memory", ["30kB", None])
def test_on_a_cluster(client, tmp_path, memory):
    a, b = store(tmp_path / "a", A, (24, 16)), store(tmp_path / "b", B[:, None], (10, 1))
    with budget(memory):
        for matrix in (a, a.map_blocks(np.copy), aslinearoperator(a)):
            for rhs, size in ((b, 1), (da.from_array(B, 7).persist(), 20)):
                x, info = jacobi_solve(matrix, rhs, block_size=size)
                assert info == 0 and residual(A, x, B) <= 1e-5


def test_an_operator_keeps_the_matrix_between_solves(tmp_path):
    op = aslinearoperator(store(tmp_path / "a", A, (24, 24)))
    jacobi_solve(op, B)
    (tmp_path / "a").rename(tmp_path / "gone")
    x, info = jacobi_solve(op, 1j * B, block_size=5)
    assert info == 0 and residual(A, x, 1j * B) <= 1e-5


def test_a_real_laplacian():
    a = scipy.io.mmread(public_data("mtx/pts5ldd03.mtx")).toarray()
    b, counts = np.ones(len(a)), []
    for size in (1, 32):
        seen = []
        x, info = jacobi_solve(a, b, rtol=1e-10, block_size=size, callback=seen.append)
        assert info == 0
        np.testing.assert_allclose(x, np.linalg.solve(a, b), rtol=1e-8)
        counts.append(len(seen))
    assert counts[1] < counts[0] / 2


def test_starts_and_tolerances():
    seen, exact = [], np.linalg.solve(A, B)
    x, info = jacobi_solve(A, B, exact, callback=seen.append)
    assert (info, seen) == (0, []) and x is not exact
    np.testing.assert_array_equal(x, exact)
    x, info = jacobi_solve(A, B, rtol=0, atol=1e-3, callback=lambda x: x.fill(np.nan))
    assert info == 0 and 1e-6 < np.linalg.norm(B - A @ x) <= 1e-3
    x, info = jacobi_solve(A, 0 * B, B)
    assert info == 0 and not x.any()
    x, info = jacobi_solve(np.zeros((0, 0)), np.zeros(0))
    assert (x.shape, info) == ((0,), 0)


@pytest.mark.parametrize(("dtype", "scale"), [("f8", 1e-200), ("f8", 1e200), ("f4", 1e-25), ("f4", 1e25)])
def test_the_scale_of_b_does_not_matter(dtype, scale):
    x, info = jacobi_solve(A.astype(dtype), (B * scale).astype(dtype), rtol=1e-4)
    assert info == 0 and residual(A, x.astype("f8") / scale, B) <= 1e-4


@pytest.mark.parametrize("size", [1, 8])
def test_units_are_taken_neither_for_divergence_nor_for_singularity(size):
    units = np.logspace(-12, 12, 96)[np.argsort(B)]
    b = np.eye(96)[units.argmin()]
    x, info = jacobi_solve(A / units, B, block_size=size, rtol=1e-10)
    assert info == 0
    np.testing.assert_allclose(x / units, np.linalg.solve(A, B), atol=1e-10)
    with pytest.warns(RuntimeWarning, match="did not converge in 3"):
        assert jacobi_solve(units[:, None] * A, b, block_size=size, maxiter=3)[1] == 3


def test_running_out_of_iterations():
    seen = []
    assert jacobi_solve(A, B, callback=seen.append)[1] == jacobi_solve(A, B, maxiter=len(seen))[1] == 0
    with pytest.warns(RuntimeWarning, match=f"did not converge in {len(seen) - 1} iterations") as caught:
        x, info = jacobi_solve(A, B, maxiter=len(seen) - 1)
    assert info == len(seen) - 1 and caught[0].filename == __file__
    np.testing.assert_array_equal(x, seen[-2])


def test_a_tolerance_below_rounding_does_not_run_for_ever():
    with pytest.warns(RuntimeWarning, match="stalled at the rounding error of float32"):
        x, info = jacobi_solve(A.astype("f4"), B.astype("f4"), rtol=1e-12, maxiter=10**6)
    assert 0 < info < 200 and residual(A, x, B) < 1e-6


@pytest.mark.parametrize(("dtype", "scale"), [("f8", 1), ("c8", 1), ("f4", 1e36), ("f8", 1e305)])
def test_divergence_is_reported_early_and_damping_cures_it(dtype, scale):
    a, b, seen = (np.ones((8, 8)) + np.eye(8)).astype(dtype), np.full(8, scale, dtype), []
    with pytest.warns(RuntimeWarning, match="diverged after"):
        x, info = jacobi_solve(a, b, callback=seen.append)
    assert info == -1 and len(seen) < 20 and np.isfinite(x).all()
    x, info = jacobi_solve(a, b, omega=0.2)
    assert info == 0
    np.testing.assert_allclose(x, b / 9, rtol=1e-4)


def test_a_zero_on_the_diagonal_is_refused_and_blocks_get_round_it():
    a = scipy.linalg.block_diag(np.eye(2), [[0, 2], [3, 0]])
    with pytest.raises(LinAlgError, match=r"zero on its diagonal in row 2 \(2 in all\)"):
        jacobi_solve(a, np.ones(4))
    np.testing.assert_allclose(jacobi_solve(a, np.ones(4), block_size=2)[0], [1, 1, 1 / 3, 1 / 2])


@pytest.mark.parametrize("block", [np.ones((3, 3)), np.zeros((3, 3)), np.arange(1, 10).reshape(3, 3) / 10])
def test_a_singular_block_is_refused(block):
    with pytest.raises(LinAlgError, match="block of a in rows 4 to 6 is singular"):
        jacobi_solve(scipy.linalg.block_diag(np.eye(4), block), np.ones(7), block_size=4)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("column", [5, 70])
@pytest.mark.parametrize("b", [B, np.eye(96)[0]])
def test_nan_in_the_matrix_is_named(bad, column, b):
    a = A.copy()
    a[5, column] = bad
    with pytest.raises(LinAlgError, match="a has NaN or infinity in row 5"):
        jacobi_solve(a, b)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": A[:90]}, ShapeError, "must be square"),
        ({"a": B}, ShapeError, "must be 2D"),
        ({"a": spla.aslinearoperator(A)}, DtypeError, "diagonal cannot be read"),
        ({"b": B[:90]}, ShapeError, r"b has shape \(90,\), but a has 96 rows"),
        ({"b": A}, ShapeError, r"b has shape \(96, 96\)"),
        ({"b": B.astype(str)}, DtypeError, "b has dtype"),
        ({"b": np.r_[B[1:], np.nan]}, LinAlgError, "b has NaN or infinity in row 95"),
        ({"b": np.full(96, 1e308)}, LinAlgError, "norm of b overflows"),
        ({"x0": np.r_[np.inf, B[1:]]}, LinAlgError, "x0 has NaN or infinity in row 0"),
        ({"x0": 0.0}, ShapeError, "x0 has shape"),
        ({"rtol": -1}, UsageError, "rtol must be"),
        ({"atol": np.nan}, UsageError, "atol must be"),
        ({"maxiter": 0}, UsageError, "maxiter must be"),
        ({"maxiter": 2.5}, UsageError, "maxiter must be"),
        ({"block_size": 0}, UsageError, "block_size must be"),
        ({"block_size": 96}, BudgetError, r"diagonal blocks need 73\.8 kB"),
        ({"omega": 2}, UsageError, "omega must lie"),
        ({"callback": 1}, UsageError, "callback must be"),
    ],
)
def test_bad_input_is_refused_before_any_work(change, error, message):
    with budget("50kB"), no_computing(), pytest.raises(error, match=message):
        jacobi_solve(**{"a": A, "b": B} | change)

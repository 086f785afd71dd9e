"""Products with a sparse factor, against NumPy on the dense matrix."""

from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import sparse
from hypothesis import given, note
from hypothesis import strategies as st

import daskblas
from daskblas.errors import OutputExistsError
from daskblas.operands.sparse.arrays import with_dense_blocks
from tests import standin
from tests.engine.test_resume import killed_at
from tests.helpers import assert_same, budget, folder, load, presented, values
from tests.sparse_helpers import lazy, presented_sparse, sprinkled, stored, write_zarr


def row(x, seed=1):
    return np.random.default_rng(seed).random(x.shape[1]) + 1


def column(x, seed=2):
    return np.random.default_rng(seed).random((x.shape[0], 1)) + 1


def some(n, seed=3):
    return np.random.default_rng(seed).integers(0, n, n + 2)


STEPS = {
    "transpose": lambda x: x.T,
    "slice": lambda x: x[1:, :-1],
    "reverse": lambda x: x[::-1, ::-1],
    "mask rows": lambda x: x[np.arange(x.shape[0]) % 5 != 2],
    "list rows": lambda x: x[some(x.shape[0])],
    "list columns": lambda x: x[:, some(x.shape[1])],
    "scale rows": lambda x: x / column(x),
    "scale columns": lambda x: row(x) * x,
    "square": lambda x: x**2,
    "log1p": lambda x: np.log1p(abs(x)),
    "rechunk": lambda x: x.rechunk(5) if isinstance(x, da.Array) else x,
}
SHIFTS = {
    "none": lambda x: x,
    "centre": lambda x: x - row(x),
    "standardise": lambda x: (x - row(x)) / row(x, 5),
    "both ways": lambda x: 3 * (column(x) - (x - row(x)) * column(x, 6)),
    "outer": lambda x: x - (da if isinstance(x, da.Array) else np).outer(column(x)[:, 0], row(x)),
    "clip": lambda x: np.clip(abs(x) - row(x), -1.5, 0.1),
    "then select": lambda x: (x - row(x))[:, some(x.shape[1])][::2],
}


def ways(plan):
    return " ".join(x.why for x in plan.operands)


@st.composite
def worked_on(draw, path, dtype):
    """A lazy sparse operand and its values."""
    shape = draw(st.tuples(st.integers(6, 40), st.integers(6, 30)))
    a = sprinkled(shape, draw(st.sampled_from([0.05, 0.3, 0.99])), dtype, draw(st.integers(0, 9)))
    x = draw(presented_sparse(a, path))
    x = x if isinstance(x._meta, np.ndarray) else with_dense_blocks(x)
    note(names := draw(st.lists(st.sampled_from(list(STEPS)), max_size=3)))
    note(shift := draw(st.sampled_from(list(SHIFTS))))
    for step in [*map(STEPS.get, names), SHIFTS[shift]]:
        x, a = step(x), step(a)
    return x, a


@pytest.fixture(autouse=True, scope="module")
def _tasks_for_little_work():
    """Small matrices are then shared out as large ones are."""
    with mock.patch("daskblas.algorithms.sparse.plan._SHORTEST_TASK", 1e-9):
        yield


@pytest.mark.filterwarnings("ignore:.*sort the list")
@given(st.data(), st.sampled_from(["f8", "c16", "i8"]), st.sampled_from(["120kB", "1GB"]))
def test_any_sparse_operand_times_anything(data, dtype, memory):
    with folder() as path, budget(memory, 3):
        x, a = data.draw(worked_on(path / "a", dtype))
        kind = data.draw(st.sampled_from(["right", "left", "vector", "gram", "outer gram", "sparse"]))
        if kind in ("gram", "outer gram"):
            x, a = (x, a) if kind == "gram" else (x.T, a.T)
            result, wanted = daskblas.gram(x), a.conj().T @ a
        elif kind == "sparse":
            b = sprinkled((a.shape[1], 17), 0.3, seed=4)
            result, wanted = daskblas.matmul(x, data.draw(presented_sparse(b, path / "b"))), a @ b
        else:
            b = values({"right": (a.shape[1], 7), "left": (2, 3, len(a)), "vector": a.shape[1:]}[kind])
            y = data.draw(presented(b, path / "b"))
            result, wanted = (
                (daskblas.matmul(y, x), b @ a) if kind == "left" else (daskblas.matmul(x, y), a @ b)
            )
        plan = daskblas.explain(result)
        assert "made dense" not in ways(plan) and "sparse" in plan.algorithm
        if data.draw(st.booleans()):
            daskblas.to_zarr(result, path / "c", chunks=(4,) * result.ndim)
            result = load(path / "c")
        assert_same(result, wanted, 10_000)


A = sprinkled((300, 40))
THIN = values((40, 5))


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "bsr", "lil", "dok", "dia"])
@pytest.mark.parametrize("family", [scipy.sparse.csr_array, scipy.sparse.csr_matrix])
def test_every_format_of_scipy(kind, family):
    assert_same(daskblas.matmul(family(A[:50]).asformat(kind), THIN), A[:50] @ THIN)


def test_a_scipy_matrix_and_its_transpose_are_one_operand_that_later_changes_do_not_reach():
    matrix = scipy.sparse.csr_array(A)
    product = daskblas.matmul(matrix.T, matrix)
    matrix.data[:] = 0
    assert "sparse syrk" in daskblas.explain(product).algorithm
    assert_same(product, A.T @ A)


@pytest.mark.long
@pytest.mark.parametrize("wrap", [da.from_array, lambda a, chunks: lazy(a.todense(), chunks, sparse.COO)])
def test_blocks_of_the_sparse_package_are_centred_although_dask_cannot(wrap):
    x = wrap(sparse.COO(A), (64, 25))
    z, wanted = (x - x.mean(0)) / x.std(0), (A - A.mean(0)) / A.std(0)
    assert "1 rank-one term" in ways(daskblas.explain(daskblas.gram(z)))
    assert_same(daskblas.gram(z), wanted.T @ wanted, 10_000)


def test_operations_on_blocks_of_scipys_matrix_class_mean_what_numpys_do():
    x = lazy(A, (40, 40), scipy.sparse.csr_matrix)
    assert_same(daskblas.matmul(x**2 * row(A) - row(A, 2), THIN), (A**2 * row(A) - row(A, 2)) @ THIN)


@pytest.mark.long
def test_sparse_arrays_that_are_no_matrices_are_read_densely():
    cube = sprinkled((12, 20)).reshape(3, 4, 20)
    x = da.from_array(sparse.COO(cube), 3)
    assert_same(daskblas.matmul(x, THIN[:20]), cube @ THIN[:20])
    assert_same(daskblas.matmul(A, scipy.sparse.coo_array(A[5])), A @ A[5])
    assert_same(daskblas.matmul(scipy.sparse.csr_array(A[:1]), THIN), A[:1] @ THIN)


@pytest.mark.parametrize("dtype", ["?", "i4", "u8", "f2", "f4", "c8"])
def test_dtypes_are_numpys_and_integers_are_exact(tmp_path, dtype):
    a = sprinkled((50, 20), dtype=dtype)
    a = a * np.array(2**29 + 1, dtype) if a.dtype.kind in "iu" else a
    matrix = scipy.sparse.csr_array(a.astype("f4") if dtype == "f2" else a)
    x, b = daskblas.open_matrix(write_zarr(tmp_path, matrix, data=matrix.data.astype(dtype))), a[:20, :3]
    assert_same(daskblas.gram(x), a.conj().T @ a)
    assert_same(daskblas.matmul(x, b), a @ b)


@pytest.mark.parametrize("swapped", [False, True])
def test_alpha_beta_and_c(tmp_path, swapped):
    x, c = stored(tmp_path, A), values((300, 5))
    with budget("100kB"):
        args = (THIN.T, x.T, c.T) if swapped else (x, THIN, c)
        result = daskblas.gemm(*args, alpha=2, beta=-3)
        assert_same(result.T if swapped else result, 2 * A @ THIN - 3 * c)


@pytest.mark.parametrize("kind", ["csr", "csc"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_mean_a_million_times_the_spread_does_not_cancel(tmp_path, kind, dtype):
    a = A.astype(dtype)
    a[:, [3, 17]] = 1e6 + values((300, 2))
    x, mean, std = (
        stored(tmp_path, a, kind=kind),
        a.mean(0, float).astype(dtype),
        a.std(0, float).astype(dtype),
    )
    z, wanted, thin = (x - mean) / std, (a - mean) / std, THIN.astype(dtype)
    assert_same(daskblas.gram(z), wanted.T @ wanted)
    assert_same(daskblas.matmul(z, thin), wanted @ thin)
    assert_same(daskblas.matmul(z.T, wanted[:, :3]), wanted.T @ wanted[:, :3])


def test_a_gram_matrix_of_single_precision_keeps_its_digits():
    a = scipy.sparse.csr_array(
        (np.full(2**18, 1.1, "f4"), np.zeros(2**18, int), range(2**18 + 1)), (2**18, 50)
    )
    assert daskblas.gram(a).compute()[0, 0] == pytest.approx(2**18 * 1.21, rel=1e-6)


def test_entries_that_are_not_stored_stay_zero_as_in_scipy(tmp_path):
    x, sums = stored(tmp_path, A), A.sum(1, keepdims=True)
    assert not sums.all()
    wanted = np.log1p(A / np.where(sums, sums, 1) * 1e4) @ THIN
    assert_same(daskblas.matmul(da.log1p(x / x.sum(1, keepdims=True) * 1e4), THIN), wanted)


@pytest.mark.parametrize("kind", ["csr", "csc"])
def test_concatenations_along_the_stored_axis_stay_sparse(tmp_path, kind):
    turn = np.transpose if kind == "csc" else lambda x: x
    first, second = (turn(stored(tmp_path / name, turn(A), kind=kind)) for name in "ab")
    x = turn(da.concatenate([turn(first[10:]), turn(da.log1p(second))], int(kind == "csc")))
    kept = np.arange(590) % 7 > 0
    wanted = np.concatenate([A[10:], np.log1p(A)])[kept] - row(A)
    with budget("100kB"):
        result = daskblas.gram(x[kept] - row(A))
        assert "made dense" not in ways(daskblas.explain(result))
        assert_same(result, wanted.T @ wanted)
        assert_same(daskblas.linalg.svdvals(x[kept] - row(A)), np.linalg.svd(wanted, compute_uv=False))


@pytest.mark.parametrize(
    "change", [lambda x: x * A, lambda x: np.exp(x - row(A) * column(A)), lambda x: x + x[::-1]]
)
def test_what_is_not_sparse_is_made_dense_in_the_task_and_explain_says_so(tmp_path, change):
    result = daskblas.matmul(change(stored(tmp_path, A)), THIN)
    assert "made dense tile by tile" in ways(daskblas.explain(result))
    assert_same(result, change(A) @ THIN)


@pytest.mark.long
def test_a_matrix_that_could_never_be_dense(tmp_path):
    n = 300_000
    matrix = scipy.sparse.random_array((n, n), density=1 / n, format="csr", rng=0)
    x, v = daskblas.open_matrix(write_zarr(tmp_path, matrix, 2**16)), values((n,))
    with budget("100MB"):
        result = daskblas.matmul(x - x.mean(0), v)
        assert daskblas.explain(result).flops < 4 * n
        assert_same(result, matrix @ v - matrix.mean(0) @ v)


@pytest.mark.parametrize("routine", ["right", "left", "gram"])
def test_each_chunk_is_read_once_and_skewed_rows_fit(tmp_path, routine):
    a = sprinkled((4000, 100), 0.002)
    a[1000:1400] = 1
    matrix, left = scipy.sparse.csr_array(a), values((3, 4000))
    x = daskblas.open_matrix(write_zarr(tmp_path / "a", matrix, 1000, compressors=None))
    with budget("600kB"):
        result, wanted = {
            "right": lambda: (daskblas.matmul(x, left.T[:100]), a @ left.T[:100]),
            "left": lambda: (daskblas.matmul(left, x), left @ a),
            "gram": lambda: (daskblas.gram(x), a.T @ a),
        }[routine]()
        plan, report = daskblas.explain(result), daskblas.to_zarr(result, tmp_path / "c")
    once = matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes
    assert once <= report.bytes_read <= 1.15 * once
    assert report.bytes_read == pytest.approx(plan.bytes_read, rel=0.1)
    assert report.task_memory_bytes <= plan.task_memory_bytes <= 600_000
    assert_same(load(tmp_path / "c"), wanted, 4000)


@pytest.mark.long
def test_blocks_that_are_read_twice_go_through_scratch_sparse(tmp_path):
    a, computed = sprinkled((3000, 100), 0.02), []
    x = lazy(a, (100, 100), lambda block: computed.append(block.size) or sparse.COO(block))
    with budget("400kB"):
        report = daskblas.to_zarr(daskblas.matmul(x - x.mean(0), values((100, 2))), tmp_path / "c")
    assert sum(computed) - a.size in (0, 1)  # Dask tries a function out
    assert 0 < report.bytes_written - 3000 * 2 * 8 < a.nbytes / 10
    assert_same(load(tmp_path / "c"), (a - a.mean(0)) @ values((100, 2)))


def test_products_of_one_run_stay_sparse_and_thin_ones_share_a_pass(tmp_path):
    x = stored(tmp_path / "a", A)
    results = {
        "gram": daskblas.gram(x),
        "first": daskblas.matmul(x.T, A[:, :2]),
        "second": daskblas.matmul(x.T, A[:, 7]),
    }
    report = daskblas.to_zarr_many({tmp_path / name: result for name, result in results.items()})
    assert "made dense" not in ways(report)
    assert report.bytes_read < 2.2 * (12 * np.count_nonzero(A) + 4 * 301)
    for name, columns in (("gram", slice(None)), ("first", slice(2)), ("second", 7)):
        assert_same(load(tmp_path / name), A.T @ A[:, columns])


def test_a_run_is_known_again_resumes_and_notices_a_change(tmp_path):
    def run():
        x = daskblas.open_matrix(tmp_path / "a")
        with budget("100kB"):
            return daskblas.to_zarr(daskblas.matmul(da.log1p(x), THIN), tmp_path / "c", chunks=(30, 5))

    write_zarr(tmp_path / "a", matrix := scipy.sparse.csr_array(A))
    with killed_at(8, tmp_path / "c"):
        run()
    assert run().tiles_skipped > 0 == run().tasks
    write_zarr(tmp_path / "a", 2 * matrix)
    with pytest.raises(OutputExistsError):
        run()
    assert_same(load(tmp_path / "c"), np.log1p(A) @ THIN)


@pytest.mark.long
def test_on_a_cluster(client, tmp_path):
    persisted = lazy(A, (64, 40)).persist()
    for i, x in enumerate(
        [stored(tmp_path / "a", A), scipy.sparse.csc_array(A), persisted, lazy(A, (64, 20))]
    ):
        with dask.config.set({"daskblas.memory": "150kB"}):
            daskblas.to_zarr(daskblas.gram(x[:, some(40)]), tmp_path / str(i))
        assert_same(load(tmp_path / str(i)), A[:, some(40)].T @ A[:, some(40)])


@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_on_a_gpu(gpu, request, tmp_path, dtype):
    a, b = sprinkled((300, 40), dtype=dtype), values((40, 9), dtype)
    x, z = stored(tmp_path / "a", a) - b[:, 0], a - b[:, 0]
    cases = [
        (daskblas.matmul(x, b), z @ b),
        (daskblas.matmul(z.T, x), z.T @ z),
        (daskblas.gram(x), z.conj().T @ z),
    ]
    for result, wanted in cases:
        assert_same(result, wanted)
        assert "hardware" in request.node.name or standin.device.gpu.counts.pop("spmm")

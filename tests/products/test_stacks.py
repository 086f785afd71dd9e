import numpy as np
import pytest
import zarr

import daskblas
from tests.helpers import assert_same, budget, load, store, values


def planned(tmp_path, *operands):
    """The plan for the product of two stored arrays, each given as its shape and its chunks."""
    a, b = (
        zarr.create_array(tmp_path / str(i), shape=shape, chunks=chunks, dtype="f8", compressors=None)
        for i, (shape, chunks) in enumerate(operands)
    )
    with budget("600MB"):
        return daskblas.explain(daskblas.matmul(a, b)), a.nbytes + b.nbytes


@pytest.mark.parametrize(
    ("shape", "chunks"), [((10**8, 3, 3), (10**5, 3, 3)), ((20_000, 200, 200), (1, 200, 200))]
)
def test_many_small_matrices_are_read_once_by_few_tasks(tmp_path, shape, chunks):
    plan, nbytes = planned(tmp_path, (shape, chunks), (shape, chunks))
    assert plan.bytes_read == pytest.approx(nbytes, rel=0.01)
    assert 2 <= plan.tasks <= shape[0] / 100 and plan.scratch_bytes == 0


def test_a_few_huge_matrices_cost_what_each_would_alone(tmp_path):
    stacked, _ = planned(tmp_path / "stack", *[((3, 20_000, 20_000), (1, 1000, 1000))] * 2)
    single, _ = planned(tmp_path / "one", *[((20_000, 20_000), (1000, 1000))] * 2)
    assert stacked.flops == 3 * single.flops and stacked.bytes_read <= 1.2 * 3 * single.bytes_read


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((700, 3, 4), (700, 4, 2)), ((2, 70, 60), (2, 60, 50)), ((3, 1, 30, 20), (4, 20, 9))],
)
def test_stacks_in_little_memory(tmp_path, a_shape, b_shape):
    a, b = values(a_shape), values(b_shape, seed=1)
    x, y = (store(tmp_path / name, v, tuple(-(-n // 5) for n in v.shape)) for name, v in (("a", a), ("b", b)))
    with budget("24kB"):
        report = daskblas.to_zarr(daskblas.matmul(x, y), tmp_path / "out")
    assert report.tasks > 1
    assert_same(load(tmp_path / "out"), np.matmul(a, b))


@pytest.mark.parametrize("kind", ["hermitian", "stack", "sum"])
def test_a_transposed_product_is_written_by_its_own_tasks(tmp_path, kind):
    a = values((60, 50), "c16")
    x = store(tmp_path / "a", a, (10, 10))
    result, wanted = {
        "hermitian": lambda: (daskblas.gram(x).T, (a.conj().T @ a).T),
        "stack": lambda: (
            daskblas.matmul(x.reshape(6, 1, 10, 50), x.T).transpose(3, 1, 0, 2),
            (a.reshape(6, 1, 10, 50) @ a.T).transpose(3, 1, 0, 2),
        ),
        "sum": lambda: (daskblas.gemm(x, x[:50], x, beta=2).T, (a @ a[:50] + 2 * a).T),
    }[kind]()
    with budget("60kB"):
        report = daskblas.to_zarr(result, tmp_path / "out")
    assert "copy" not in report.algorithm
    assert_same(load(tmp_path / "out"), wanted)


def test_other_views_of_a_product_are_right_and_share_it(tmp_path):
    a = values((30, 30))
    product = daskblas.matmul(store(tmp_path / "a", a, (10, 10)), a)
    for i, view in enumerate([lambda x: x.T[::-1], lambda x: x.T[:20], lambda x: x[0], lambda x: x.T]):
        daskblas.to_zarr(view(product), tmp_path / str(i))
        assert_same(load(tmp_path / str(i)), view(a @ a))
    assert daskblas.explain(product.T, product + 1).flops == daskblas.explain(product).flops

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

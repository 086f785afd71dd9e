import dask.array as da
import numpy as np
import pytest
import xarray as xr

import daskblas
from daskblas.engine.tiers.rewriting import expanded
from daskblas.operands.expression import Apply
from daskblas.operands.literals import without_repeats
from daskblas.operands.tracing.surface import trace
from tests.helpers import assert_same, budget, store, values

SHAPE = 1100, 1000
A, V = values(SHAPE, "f4"), values(SHAPE[1])
ROWS, COLUMNS = ~values((SHAPE[0], 1), bool), ~values(SHAPE[1], bool)
ALMOST = np.ones(SHAPE, bool)
ALMOST[-1, -1] = False


def held_masks(x):
    """The bytes of booleans in the tasks that compute `x`."""
    tasks = x.dask.cull(set(x.__dask_keys__())).values()
    return sum(task.nbytes for task in tasks if isinstance(task, np.ndarray) and task.dtype == bool)


@pytest.mark.parametrize("chunks", [-1, 400])
@pytest.mark.parametrize(
    ("mask", "held"), [(True, 0), (False, 0), (ROWS, SHAPE[0]), (COLUMNS, SHAPE[1]), (ALMOST, A.size)]
)
def test_a_mask_that_was_broadcast_reaches_the_tasks_as_it_was_before(tmp_path, chunks, mask, held):
    mask = np.broadcast_to(mask, SHAPE).copy()
    x = da.where(da.from_array(mask, chunks), store(tmp_path / "a", A, (300, 1000)), 2)
    with budget("100MB"):
        product = daskblas.matmul(x, V)
    assert held_masks(product) == held
    assert_same(product, np.where(mask, A, 2) @ V, terms=1000)


def test_xarrays_where_needs_no_room_for_its_mask_and_resumes(tmp_path):
    x = xr.DataArray(store(tmp_path / "a", A, (20, 1000)), dims=("time", "cell"))
    keep = xr.DataArray(COLUMNS, dims="cell") & xr.DataArray(np.ones(len(A), bool), dims="time")
    with budget("1MB"):
        product = daskblas.matmul(x.where(keep, drop=True), V[COLUMNS])
        assert daskblas.explain(product).scratch_bytes == 0
        assert [daskblas.to_zarr(product, tmp_path / "c").tasks > 0 for _ in range(2)] == [True, False]
    assert_same(daskblas.from_zarr(tmp_path / "c"), A[:, COLUMNS] @ V[COLUMNS], terms=1000)


def test_a_matrix_of_repeated_booleans_is_an_operand_by_itself():
    for mask in (True, ROWS):
        a = np.broadcast_to(mask, SHAPE).copy()
        assert_same(daskblas.matmul(a, V), a @ V, terms=1000)
        assert_same(daskblas.linalg.svdvals(a[:, :990])[0], np.sqrt(a[:, :990].sum()), terms=1e4)


@pytest.mark.parametrize(("last", "steps"), [(1, 1), (2, 2)])
def test_weights_that_are_all_one_cost_no_step(tmp_path, last, steps):
    weights = np.append(np.ones(SHAPE[1] - 1), last)
    x = (store(tmp_path / "a", A, (300, 1000)) * np.ones(SHAPE[1]) * weights).reshape(110, 10, 1000)
    [operand] = without_repeats(expanded([trace(x)]))
    [inner] = operand.main.source.operands
    assert sum(isinstance(node, Apply) for node in inner.nodes) == steps  # the first makes it float64
    assert_same(daskblas.matmul(x, V), (A * weights).reshape(110, 10, 1000) @ V, terms=1000)

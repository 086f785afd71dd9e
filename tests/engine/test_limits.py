"""Refusals that say what will work, and graphs that stay small."""

import dask.array as da
import numpy as np
import pytest

import daskblas
from daskblas import linalg
from daskblas.cluster.run import tags_in
from daskblas.engine import recipes
from daskblas.engine.tiles.plan import TilePlan
from daskblas.errors import BudgetError, UsageError
from tests.algorithms.gemm.test_planning import metadata_only
from tests.helpers import assert_same, budget, load, store, values

A = values((128, 128))
DEFINITE = A @ A.T + 128 * np.eye(128)
ROUTINES = {
    "cholesky": linalg.cholesky,
    "solve": lambda x: linalg.solve(x, x[0]),
    "inv": linalg.inv,
    "matmul": lambda x: daskblas.matmul(x, x),
    "qr": lambda x: linalg.qr(x)[0],
    "svd": lambda x: linalg.svd(x)[0],
    "eigh": lambda x: linalg.eigh(x)[1],
    "lstsq": lambda x: linalg.lstsq(x, x[0])[0],
    "jacobi": lambda x: daskblas.jacobi(x, 5),
}


@pytest.mark.parametrize("chunk", [16, 128])
@pytest.mark.parametrize("name", ROUTINES)
def test_the_budget_that_a_refusal_names_works_well(tmp_path, name, chunk):
    x = store(tmp_path / "a", DEFINITE, (chunk, chunk))
    with budget(200), pytest.raises(BudgetError, match=r"; a budget of [\d.]+ \wB works$") as caught:
        ROUTINES[name](x)
    assert caught.value.needed < 40 * A.nbytes
    with budget(caught.value.needed):
        plan = daskblas.explain(ROUTINES[name](x))
    assert plan.tasks < (1500 if name in ("svd", "eigh") else 300)


def test_so_does_that_of_to_zarr(tmp_path):
    x = store(tmp_path / "a", A, (128, 128))
    with budget(200), pytest.raises(BudgetError) as caught:
        daskblas.to_zarr(x, tmp_path / "c", chunks=(128, 128))
    with budget(caught.value.needed):
        daskblas.to_zarr(x, tmp_path / "c", chunks=(128, 128))
    assert_same(load(tmp_path / "c"), A)


def test_too_many_chunks_or_tasks(tmp_path):
    limit = "but the limit is 5,000,000"
    with pytest.raises(UsageError, match=f"1,000,000,000 chunks along one axis, {limit}"):
        metadata_only(tmp_path / "a", (10**10, 10**10), (10, 10))
    with pytest.raises(UsageError, match=f"10,000,000 chunks along one axis, {limit}"):
        linalg.qr(metadata_only(tmp_path / "b", (10**7, 4), (1, 4)))
    archive = metadata_only(tmp_path / "c", (10**5, 10**5), (10, 10))
    with pytest.raises(UsageError, match=f"a has 100,000,000 chunks, {limit}"):
        daskblas.gram(archive)
    assert daskblas.explain(daskblas.gram(archive[:20, :20])).tasks
    for rows in (10**5, 10**6):
        tall = metadata_only(tmp_path / str(rows), (10**9, 10), (rows, 10))
        with budget("1GB"), pytest.raises(UsageError, match=f"(chunks|tasks), {limit}"):
            daskblas.matmul(tall, tall.T)
    with pytest.raises(UsageError, match=f"the output has .* chunks, {limit}"):
        daskblas.to_zarr(da.ones((10**4, 10**4)), tmp_path / "d", chunks=(1, 1))
    assert not (tmp_path / "d").exists()


@pytest.mark.parametrize("lookahead", [(), (1, 4, 16)])
def test_a_cholesky_of_many_tiles_has_few_edges(tmp_path, monkeypatch, lookahead):
    edges = tuple(range(23))
    plan = TilePlan(edges, edges, lookahead, 0, 1, 10**4)
    monkeypatch.setattr("daskblas.algorithms.cholesky.graph.plan_cholesky", lambda *_: plan)
    monkeypatch.setattr("daskblas.engine.tiles.dag._RUN", 4)
    factor = linalg.cholesky(DEFINITE[:22, :22])
    steps = [factor.dask[key] for key in tags_in(factor.dask) if key[0].startswith("cholesky-trsm")]
    assert max(len(step.dependencies) for step in steps) <= 2 * (20 // 4 + 3) + 1
    if not lookahead:
        assert_same(factor, np.linalg.cholesky(DEFINITE[:22, :22]).T)


@pytest.mark.parametrize("name", ["cholesky", "matmul", "qr", "jacobi", "staged"])
@pytest.mark.filterwarnings("ignore::dask.array.PerformanceWarning")
def test_the_tasks_of_many_chunks_are_made_only_when_dask_needs_them(tmp_path, monkeypatch, name):
    x = store(tmp_path / "a", DEFINITE, (32, 32))
    build = ROUTINES.get(name) or (lambda x: daskblas.matmul(x.map_blocks(np.copy), x))
    with budget("200kB" if name != "qr" else None):
        wanted = build(x)
        monkeypatch.setattr(recipes, "_MOST_CHUNKS_AT_ONCE", 1)
        result = build(x)
        daskblas.to_zarr(result, tmp_path / "c")
        daskblas.explain(result + 1)
    assert result.name == wanted.name and "mapping" not in vars(result.dask.layers[result.name])
    assert_same(result + 1, wanted + 1)
    assert_same(load(tmp_path / "c"), wanted)


def test_a_result_of_few_chunks_but_many_tiles_makes_no_tasks_until_they_are_asked_for(monkeypatch):
    added = []
    monkeypatch.setattr("daskblas.engine.graph.check_tasks", added.append)
    with budget("100MB"):
        daskblas.linalg.cholesky(da.ones((10**6, 10**6), chunks=10**4))
    assert len(added) < 10

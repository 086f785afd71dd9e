"""The cluster layer, with each private name of Dask and distributed that it uses gone."""

import os

import dask
import dask.array as da
import psutil
import pytest
from distributed import Client

import daskblas
from daskblas._compat import distributed, tasks
from daskblas.cluster.annotated import annotations_of, with_annotations
from daskblas.cluster.machine import active_client, current_machine
from daskblas.cluster.run import run
from daskblas.errors import UsageError
from tests.conftest import local_cluster
from tests.helpers import assert_same, load, values

A = values((16, 16))
NAMES = [
    tasks.CONVERT_LEGACY_GRAPH,
    tasks.GET_SCHEDULER,
    tasks.CPU_COUNT,
    distributed.MEMORY_LIMIT,
    distributed.APPLY_ANNOTATIONS,
]


@pytest.fixture
def remove(monkeypatch):
    return lambda name: monkeypatch.setitem(vars(name), "value", None)


def annotated():
    x = da.from_array(A, 8)
    with dask.annotate(retries=2):
        return x.map_blocks(lambda block: block + 1)


@pytest.mark.parametrize("name", NAMES, ids=lambda name: name.name)
def test_results_are_right_without_it(name, remove, tmp_path):
    assert name.value is not None
    remove(name)
    daskblas.to_zarr(daskblas.matmul(annotated(), A), tmp_path / "here")
    with local_cluster(n_workers=1, processes=False, memory_limit=0) as cluster, Client(cluster) as client:
        assert active_client() is client
        daskblas.to_zarr(daskblas.matmul(annotated(), A), tmp_path / "there")
    assert active_client() is None
    for place in ("here", "there"):
        assert_same(load(tmp_path / place), (A + 1) @ A)


def test_the_machine_is_the_whole_host(remove):
    remove(tasks.CPU_COUNT)
    remove(distributed.MEMORY_LIMIT)
    with dask.config.set({"daskblas.device": "cpu"}):
        machine = current_machine()
    assert machine.threads == os.cpu_count()
    assert machine.memory == psutil.virtual_memory().total // 2 // machine.slots


def test_only_a_graph_that_is_not_fused_needs_the_conversion(remove):
    remove(tasks.CONVERT_LEGACY_GRAPH)
    x = annotated()
    layer = with_annotations(x.dask, spare=int).layers[x.name]
    assert all(annotations_of(task) == {"retries": 2} for task in layer.values())
    with dask.config.set({"optimization.fuse.active": False}), pytest.raises(UsageError, match="fuse"):
        run(x.dask, [(x.name, 0, 0)], {})

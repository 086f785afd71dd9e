import json
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import daskblas
from daskblas.errors import BudgetError
from tests.helpers import assert_same, budget, folder, load, no_computing, regular_chunks, store, values


def metadata_only(path, shape, chunks, dtype="f8"):
    zarr.create_array(path, shape=shape, chunks=chunks, dtype=dtype, compressors=None)
    return daskblas.from_zarr(path)


@given(st.data(), st.tuples(*[st.integers(40, 200)] * 3), st.integers(100_000, 10**6), st.integers(1, 9))
def test_plan_equals_measurement(data, sizes, memory, workers):
    a, b = values(sizes[:2]), values(sizes[1:], seed=1)
    with folder() as path, budget(memory, workers):
        chunks = [data.draw(st.tuples(st.integers(16, 40), st.integers(16, 40))) for _ in "ab"]
        shards = data.draw(st.sampled_from([None, tuple(2 * n for n in chunks[0])]))
        x, y = store(path / "a", a, chunks[0], shards=shards), store(path / "b", b, chunks[1])
        x, y, wanted = data.draw(
            st.sampled_from([(x, y, a @ b), (x, x.T, a @ a.T), (x[3::2, ::-1] * 2, y, a[3::2, ::-1] * 2 @ b)])
        )
        c = daskblas.matmul(x, y)
        with no_computing():
            plan = daskblas.explain(c)
        report = daskblas.to_zarr(c, path / "c")
        assert_same(load(path / "c"), wanted)
    assert (report.algorithm, report.tasks, report.flops) == (plan.algorithm, plan.tasks, plan.flops)
    for name in ("bytes_read", "bytes_written", "requests"):
        assert getattr(plan, name) == pytest.approx(getattr(report, name), rel=0.05)
    assert report.task_memory_bytes <= plan.task_memory_bytes <= memory
    assert plan.lower_bound_bytes <= plan.bytes_read


@pytest.mark.parametrize("on_s3", [False, True])
@pytest.mark.parametrize("chunk", [16, 40])
def test_a_small_run_makes_exactly_the_planned_requests(on_s3, chunk, tmp_path, s3, s3_folder):
    """Most are for the records, and one too few is more than 5%."""
    x = store(tmp_path / "x", values((40, 40)), (chunk, chunk))
    url, options = (s3_folder, s3.options) if on_s3 else (tmp_path / "c", None)
    with budget("1MB", 1):
        c = daskblas.matmul(x, x.T)
        assert daskblas.explain(c).requests == daskblas.to_zarr(c, url, storage_options=options).requests


@given(st.data(), st.tuples(*[st.integers(1, 3000)] * 3), st.sampled_from(["f8", "f4", "c16"]))
def test_a_budget_of_a_few_chunks_is_enough(data, sizes, dtype):
    chunks = data.draw(regular_chunks(sizes))
    with folder() as path:
        a = metadata_only(path / "a", sizes[:2], chunks[:2], dtype)
        b = metadata_only(path / "b", sizes[1:], chunks[1:], dtype)
        memory = max(1000, 4 * chunks[1] * max(chunks[::2]) * a.itemsize)
        if sizes[0] * sizes[2] * a.itemsize < 100 * memory:  # else the graph is needlessly slow to build
            with budget(memory):
                assert daskblas.explain(daskblas.matmul(a, b)).task_memory_bytes <= memory


def test_a_refusal_states_an_amount_that_works(tmp_path):
    a = metadata_only(tmp_path, (4000, 4000), (1000, 1000))
    with (
        budget("1MB"),
        pytest.raises(BudgetError, match=r"one chunk of a is 8\.00 MB.*daskblas\.memory") as caught,
    ):
        daskblas.matmul(a, a)
    with budget(2 * caught.value.needed):
        daskblas.matmul(a, a)


MEMORY_CASES = {
    "plain": ("f8", {}, lambda x: daskblas.matmul(x, x[::-1])),
    "zstd": ("f8", {"compressors": "auto"}, lambda x: daskblas.matmul(x, x)),
    "sharded": ("f8", {"shards": (400, 400)}, lambda x: daskblas.matmul(x.T, x + 1)),
    "standardised": ("i1", {}, lambda x: daskblas.gram((x - np.arange(1200, dtype="f4")) / 3)),
    "hermitian": ("c16", {}, daskblas.gram),
    "integers": ("i8", {}, lambda x: daskblas.matmul(x[:600, :400], x[:400])),
    "gemm": ("f4", {}, lambda x: daskblas.gemm(x, x, x * 2, beta=1)),
    "generated": (
        "f8",
        {},
        lambda x: daskblas.matmul(*[da.random.random((1200, 1200), chunks=150) for _ in "ab"]),
    ),
}


@pytest.mark.parametrize("name", MEMORY_CASES)
@pytest.mark.long
def test_allocations_stay_within_the_plan(tmp_path, name):
    dtype, options, build = MEMORY_CASES[name]
    x = store(tmp_path / "a", values((1200, 1200), dtype), (200, 200), **options)
    with budget("6MB", workers=1), dask.config.set(scheduler="sync"):
        c = build(x)
        plan, traced = daskblas.explain(c), []

        def start(graph):
            tracemalloc.start()

        def finish(*args):
            traced.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

        def peak_of(path):
            with dask.callbacks.Callback(start=start, finish=finish):
                daskblas.to_zarr(c, path)
            return traced[-1]

        # The whole process is traced, so a run may be charged for another thread or for a table that grows.
        peak = min(peak_of(tmp_path / "c"), peak_of(tmp_path / "again"))
    python_objects = 500_000
    assert plan.task_memory_bytes <= 6_000_000
    assert 0.3 * plan.task_memory_bytes < peak < plan.task_memory_bytes + python_objects


def test_blocks_in_memory_are_taken_a_few_at_a_time():
    a = values((16, 4000))
    x = da.from_array(a, (16, 40))
    with budget("100kB", workers=1):
        c = daskblas.matmul(x, x[::-1].T)
    assert max(len(task.dependencies) for task in c.dask.layers[c.name].values()) * 16 * 40 * 8 <= 100_000
    assert_same(c, a @ a[::-1].T, terms=4000)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x - np.ones(1024)) / 2, lambda x: x[8:, ::2]])
def test_symmetry_halves_the_work(tmp_path, wrap):
    x = wrap(metadata_only(tmp_path, (2048, 1024), (128, 128)))
    with budget("8MB"):
        symmetric, general = (daskblas.explain(daskblas.matmul(x, y)) for y in (x.T, -x.T))
    assert symmetric.flops < 0.51 * general.flops
    assert symmetric.bytes_read < general.bytes_read


def test_a_long_inner_axis_is_split_and_read_once(tmp_path):
    x = metadata_only(tmp_path, (10**6, 100), (10**4, 100))
    with budget("100MB", workers=10):
        plan = daskblas.explain(daskblas.gram(x))
    assert "split 10 ways" in plan.algorithm
    assert plan.bytes_read == pytest.approx(x.nbytes, rel=0.001)


def test_memory_does_not_grow_with_the_inner_axis(tmp_path):
    plans = []
    for k in (8192, 81920):
        a = metadata_only(tmp_path / f"a{k}", (8192, k), (1024, 1024))
        b = metadata_only(tmp_path / f"b{k}", (k, 8192), (1024, 1024))
        with budget("500MB"):
            plans.append(daskblas.explain(daskblas.matmul(a, b)))
    assert plans[0].bytes_read < 2**31
    assert plans[1].task_memory_bytes == plans[0].task_memory_bytes
    assert plans[1].bytes_read == pytest.approx(10 * plans[0].bytes_read, rel=0.001)


def test_a_million_cubed_reads_near_the_lower_bound(tmp_path):
    a, b = (metadata_only(tmp_path / name, (2**20, 2**20), (4096, 4096)) for name in "ab")
    with budget("16GB", workers=1000):
        plan = daskblas.explain(daskblas.matmul(a, b))
    assert plan.lower_bound_bytes == pytest.approx(8 * 2 * 2**60 / 2e9**0.5)
    assert plan.bytes_read <= 1.6 * plan.lower_bound_bytes
    assert plan.task_memory_bytes <= 16e9 and 800 <= plan.tasks <= 3000


def test_the_plan_counts_the_pass_for_a_mean(tmp_path):
    x = metadata_only(tmp_path, (4000, 100), (500, 100))
    assert daskblas.explain(daskblas.gram(x - x.mean(0))).bytes_read == pytest.approx(2 * x.nbytes, rel=0.01)


def test_plan_and_report_as_text_html_and_json(tmp_path):
    c = daskblas.gram(store(tmp_path / "a", values((50, 50)), (10, 10)))
    plan, report = daskblas.explain(c), daskblas.to_zarr(c, tmp_path / "c")
    assert plan.to_dict().keys() < json.loads(json.dumps(report.to_dict())).keys()
    assert "lower bound" in str(plan) and "<table>" in plan._repr_html_()
    assert "tiles skipped" in str(report)
    assert all(seconds > 0 for seconds in report.seconds_by_phase.values())

"""Planning with rates, and the time that follows from them. The rates are made up, so sums can be checked."""

import json
from contextlib import contextmanager
from dataclasses import replace

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import daskblas
from daskblas.cli import main
from daskblas.cluster.machine import current_machine
from daskblas.core.cost import KernelCall, seconds, task_seconds
from daskblas.core.machine import Machine
from daskblas.core.rates import KERNELS, PRICES, Price, Rates
from daskblas.core.summary import Cost, side_by_side
from daskblas.engine.forecast import TimedTask, makespan
from daskblas.errors import UsageError
from tests.helpers import assert_same, budget, load, store, values

INSTANT = Rates(
    store="local",
    slots=2,
    blas_threads=1,
    **dict.fromkeys(KERNELS, ((1, 1e25),)),
    **dict.fromkeys(PRICES, Price(1e-25, 0)),
    **dict.fromkeys(["latency_seconds", "task_seconds", "call_seconds"], 1e-25),
    scheduler_seconds=0,
    fresh_bytes_per_second=1e25,
    link_bytes_per_second=None,
)
GIGA = ((1, 1e9),)


@pytest.fixture
def rates(tmp_path):
    """Within `rates(...)`, only what is named takes any time."""

    @contextmanager
    def using(**changes):
        replace(INSTANT, **changes).save(tmp_path / "rates.json")
        with dask.config.set({"daskblas.rates": tmp_path / "rates.json"}):
            yield

    return using


def empty(path, shape, chunks, dtype="f8", compressors=None):
    zarr.create_array(path, shape=shape, chunks=chunks, dtype=dtype, compressors=compressors)
    return daskblas.from_zarr(path)


def product(tmp_path, **options):
    return daskblas.matmul(*(empty(tmp_path / x, (2000, 2000), (250, 250), **options) for x in "ab"))


def test_without_rates_there_is_no_time_and_names_stay(tmp_path):
    with budget("20MB"):
        plan, machine = daskblas.explain(product(tmp_path)), current_machine()
    assert plan.seconds is None and "seconds" not in f"{plan}{plan.to_dict()}"
    assert repr(replace(machine, threads=2, device="cpu")) == (  # the names of tiled decompositions hash it
        "Machine(memory=20000000, slots=2, threads=2, flops_per_second=40000000000.0, "
        "store_bytes_per_second=200000000.0, link_bytes_per_second=400000000.0, request_seconds=0.001, "
        "step_seconds=0.0003, task_seconds=0.005, device='cpu', gpu_slots=0)"
    )


@pytest.mark.parametrize(("dtype", "kernel"), [("f8", "gemm"), ("f4", "gemm_single")])
@pytest.mark.parametrize("workers", [1, 2])
def test_workers_share_the_flops_of_a_product(tmp_path, rates, dtype, kernel, workers):
    with budget("20MB", workers), rates(**{kernel: GIGA}):
        plan = daskblas.explain(product(tmp_path, dtype=dtype))
    assert plan.seconds == pytest.approx(2 * 2000**3 / 1e9 / workers) and plan.caveat == ""


def test_reads_hide_behind_the_kernel_unless_they_take_its_core(tmp_path, rates):
    c, plans = product(tmp_path), []
    for cpu_seconds in (0, 1e-8):
        with budget("20MB", 1), rates(gemm=GIGA, read_byte=Price(1e-8, cpu_seconds)):
            plans.append(daskblas.explain(c))
    kernel, reading = plans[0].flops / 1e9, plans[0].bytes_read * 1e-8
    assert kernel < plans[0].seconds < kernel + reading / 4
    assert plans[1].seconds == pytest.approx(kernel + reading, rel=1e-4)


def test_a_task_with_no_overlap_takes_what_a_planner_pays_for_its_work():
    prices = {"read_byte": Price(1e-8, 0), "read_request": Price(1e-3, 0), "link_bytes_per_second": 1e8}
    machine = Machine(10**9, 2).with_rates(replace(INSTANT, gemm=GIGA, task_seconds=0.25, **prices))
    cost = Cost(flops=2 * 10**9, bytes_read=10**8, requests=500, bytes_received=2 * 10**8)
    planned = seconds(machine, flops=2e9, stored=1e8, requests=500, sent=1e8, tasks=1)  # half is local
    assert planned == pytest.approx(2 + 1 + 0.5 + 1 + 0.25)
    assert task_seconds(machine, cost, KernelCall("gemm", 1, False), 1, 0) == pytest.approx(planned)


def test_a_slow_store_decides_the_time(tmp_path, rates):
    c = product(tmp_path)
    for price, nbytes in (("read_byte", "bytes_read"), ("write_byte", "bytes_written")):
        with budget("20MB", 1), rates(gemm=GIGA, **{price: Price(1e-4, 0)}):
            plan = daskblas.explain(c)
        assert plan.seconds == pytest.approx(getattr(plan, nbytes) * 1e-4, rel=0.01)


def test_each_routine_goes_by_its_own_kernel(tmp_path, rates):
    tall = empty(tmp_path / "tall", (64_000, 16), (4000, 16))
    grid = empty(tmp_path / "grid", (1000, 1000), (250, 250))
    with budget("20MB", 1):
        with rates(tsqr_r=((4, 1e9), (64, 16e9))):
            plan = daskblas.explain(daskblas.linalg.svdvals(tall))
            assert plan.seconds == pytest.approx(plan.flops / 4e9)
        with rates(tsqr_q=GIGA):
            plan = daskblas.explain(*daskblas.linalg.qr(tall))
            assert plan.seconds == pytest.approx(plan.flops * 2 / 3 / 1e9)
        with rates(stencil=GIGA):
            plan = daskblas.explain(daskblas.jacobi(grid, 10))
            assert plan.seconds == pytest.approx(plan.flops / 1e9)
        with rates(elementwise_byte=Price(1e-6, 0)):
            assert daskblas.explain(grid).seconds < 1e-9 < 8 <= daskblas.explain(grid + 1).seconds


def test_no_number_of_workers_outruns_the_scheduler(tmp_path, rates):
    with budget("20MB", 1000), rates(gemm=GIGA, scheduler_seconds=1.0):
        plan = daskblas.explain(product(tmp_path))
    assert plan.seconds >= plan.tasks > 2
    assert plan.caveat == "the rates of 2 slots are taken to hold for 1,000"


@given(st.data(), st.integers(1, 5))
def test_a_schedule_lies_within_grahams_bounds(data, slots):
    steps, paths = [], []
    for i in range(data.draw(st.integers(1, 20))):
        after = data.draw(st.lists(st.integers(0, i - 1), unique=True, max_size=3)) if i else []
        steps.append(TimedTask(data.draw(st.integers(0, 9)), data.draw(st.integers(0, 3)), after))
        paths.append(steps[-1].seconds + max((paths[j] for j in after), default=0))
    total = sum(step.seconds for step in steps)
    assert max(total / slots, *paths) <= makespan(steps, slots) <= total / slots + max(paths)
    assert makespan([step._replace(slot=slots - 1) for step in steps], slots) == total


def test_what_the_rates_do_not_cover_is_said(tmp_path, rates):
    a = empty(tmp_path / "square", (600, 600), (100, 100))
    with budget("2MB"), rates(gemm=GIGA):
        plan = daskblas.explain(daskblas.matmul(a, da.ones((600, 600), chunks=150).map_blocks(np.copy)))
        assert plan.seconds > 0 and plan.caveat == "the work in 32 of Dask's own tasks comes on top"
        assert daskblas.explain(daskblas.matmul(a, np.ones(600))).caveat == ""
        assert "compressed" in daskblas.explain(a, compressors="auto").caveat
        assert "compressed" in daskblas.explain(empty(tmp_path / "z", (9,), (3,), compressors="auto")).caveat
        assert "few rows" in daskblas.explain(daskblas.linalg.svdvals(a[:, :20])).caveat
        assert "timed as products" in daskblas.explain(daskblas.linalg.cholesky(a)).caveat
        plan = daskblas.explain(daskblas.linalg.svdvals(a))
        assert plan.seconds is None and "unknown: the time of svd" in repr(plan)


def test_rates_of_another_kind_of_store_give_no_time_and_do_not_steer(tmp_path, rates):
    c = product(tmp_path)
    with budget("20MB"):
        typical = daskblas.explain(c)
        with rates(store="s3", gemm=((1, 40e9),), task_seconds=5e-3, read_request=Price(100, 0)):
            plan = daskblas.explain(c)
    assert plan.to_dict() == typical.to_dict() | {
        "seconds": None,
        "caveat": "the rates are for s3 storage, but the run uses local",
    }


def test_rates_steer_the_plan_and_the_result_is_the_same(tmp_path, rates):
    x = values((600, 600))
    c = daskblas.matmul(a := store(tmp_path / "a", x, (100, 100)), a)
    with budget("20MB", 4), rates(gemm=GIGA, task_seconds=100):
        lean = daskblas.explain(c)
    with budget("20MB", 4), rates(gemm=((1, 1e3),), read_byte=Price(1e-9, 0)):
        plan, report = daskblas.explain(c), daskblas.to_zarr(c, tmp_path / "c")
    assert lean.algorithm != plan.algorithm == report.algorithm
    assert_same(load(tmp_path / "c"), x @ x)
    [row] = [line for line in side_by_side(plan, report).splitlines() if line.startswith("seconds")]
    assert f"{plan.seconds:,.0f} (local output)" in row and f"{report.seconds:.2f}" in row


@pytest.mark.parametrize("value", [3, "", "no-such-file.json"])
def test_a_bad_setting_is_refused(value):
    with dask.config.set({"daskblas.rates": value}), pytest.raises(UsageError, match="daskblas bench"):
        daskblas.explain(np.ones(3))


def test_the_scaling_table_keeps_to_s3s_limits(rates, capsys):
    fast = dict.fromkeys(KERNELS, ((1, 1e15),))
    with rates(store="s3", read_byte=Price(1e-14, 0), **fast):
        assert main(["bench", "scaling", "--shrink", "128", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["workers"] for row in rows] == [10, 100, 1000, 10_000] * 3
    assert all(row["bytes_read"] >= row["lower_bound_bytes"] and row["efficiency"] < 1 for row in rows)
    assert all(row["held_by_requests"] and 3500 < row["requests_per_second"] < 9000 for row in rows)

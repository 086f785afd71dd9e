import gc
import itertools
import json
import pickle
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster, span, wait
from prometheus_client.parser import text_string_to_metric_families

import daskblas
from daskblas.cluster.machine import current_machine
from daskblas.cluster.tags import Tag, TaggedTask
from daskblas.core.meter import MOST_STRETCHES, Meter, current_meter, metering, phase
from daskblas.core.summary import Cost
from daskblas.dashboard import activity as activities
from daskblas.dashboard import page, plugin, runs
from daskblas.dashboard.figures import document
from tests.conftest import local_cluster
from tests.helpers import assert_same, budget, store, values

A = values((96, 96))
COUNTS = ("tasks", "flops", "bytes_read", "bytes_written", "requests")

pytestmark = pytest.mark.usefixtures("gate")


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def url(client, path):
    return f"http://127.0.0.1:{client.cluster.scheduler.http_server.port}/{path}"


def fetch(client, path):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url(client, path)) as reply:
        return reply.read().decode()


def figures(client):
    return json.loads(fetch(client, "json/daskblas.json"))


def metrics(client):
    families = text_string_to_metric_families(fetch(client, "metrics"))
    return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}


@contextmanager
def own_client(**options):
    with local_cluster(processes=False, memory_limit=0, **options) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def idle(client):
    """The shared cluster, once it has forgotten all tasks."""
    current_machine()
    eventually(lambda: not client.cluster.scheduler.tasks)
    return client


def half_then_wait(gate):
    """Half of the work on a GPU, and the rest once the file `gate` is there."""
    with phase("device"):
        current_meter().add(flops=500, gpu_flops=500)
    while not Path(gate).exists():
        time.sleep(0.02)
        current_meter().add(requests=0)
    if Path(gate).read_text():
        raise RuntimeError("told to fail")
    current_meter().add(flops=500)


def submit(client, gate, name="future-panel", function=None, flops=1000):
    key = f"{name}-{uuid.uuid4().hex}"
    task = TaggedTask(key, function or half_then_wait, str(gate), tag=Tag(0, 1, Cost(flops)))
    return client.get({key: task}, [key], sync=False)[0]


def half_done(client):
    return eventually(
        lambda: (run := figures(client)["run"]) and 0.4 < run["progress"] < 1 and run["seconds_left"] and run
    )


def test_json_and_metrics_agree_with_the_plan_and_the_report(idle, tmp_path):
    a, before = store(tmp_path / "a", A, (16, 16)), metrics(idle)
    with budget("40kB"):
        plan = daskblas.explain(daskblas.matmul(a, a))
        report = daskblas.to_zarr(daskblas.matmul(a, a), tmp_path / "c")
    run, after = figures(idle)["run"], metrics(idle)
    assert (run["state"], run["progress"], run["seconds_left"], run["retries"]) == ("finished", 1, 0, 0)
    assert list(run["routines"]) == ["gemm"]
    assert run["tasks"] == run["planned"]["tasks"] == plan.tasks == report.tasks > 2
    assert run["flops"] == run["planned"]["flops"] == report.flops == 2 * 96**3
    assert run["bytes_written"] == run["planned"]["bytes_written"] == A.nbytes
    for name in ("bytes_read", "requests"):  # the client's own few requests are in no task
        assert run[name] == pytest.approx(run["planned"][name], rel=0.05)
        assert 0.9 * getattr(report, name) < run[name] <= getattr(report, name)
    assert run["seconds_by_phase"]["kernel"] == pytest.approx(report.seconds_by_phase["kernel"])
    for name in COUNTS:
        assert sum(worker[name] for worker in run["workers"].values()) == run[name]
        device = ["cpu"] * (name == "flops")
        key = (f"daskblas_{name}_total", *device, "gemm")
        assert after[key] - before.get(key, 0) == run[name]
        keys = [key for key in after if key[0] == f"daskblas_worker_{name}_total"]
        assert sum(after[key] - before.get(key, 0) for key in keys) == run[name]
    assert any(key[0].startswith("dask_scheduler") for key in after)


ROUTES = {
    "compute": lambda x: x.compute(),
    "persist": lambda x: wait(x.persist()),
    "delayed": lambda x: dask.delayed(np.sum)(x).compute(),
}


@pytest.mark.parametrize("route", ROUTES)
def test_lazy_results_get_a_row_and_a_span_for_each_routine(idle, tmp_path, route):
    a, spans = store(tmp_path / "a", A, (16, 16)), idle.cluster.scheduler.extensions["spans"].spans
    old, earlier = set(spans), figures(idle)["totals"]["routines"]
    with budget("100kB"):
        ROUTES[route](daskblas.jacobi(daskblas.matmul(a, a), 2))
    now = figures(idle)
    assert now["run"]["state"] == "finished"
    assert [name for name in now["run"]["routines"] if name != "stage"] == ["gemm", "stencil"]
    for name in ("gemm", "stencil"):
        row = now["run"]["routines"][name]
        assert row["tasks"] == row["planned"]["tasks"] > 0
        assert row["flops"] == row["planned"]["flops"] > 0
        assert (
            now["totals"]["routines"][name]["flops"] - earlier.get(name, {"flops": 0})["flops"]
            == row["flops"]
        )
    new = {spans[i].name: spans[i] for i in spans.keys() - old}
    for name in ("gemm", "stencil"):
        assert {group.name.split("-")[0] for group in new["daskblas", name].groups} == {name}
    assert all(found.stop >= found.enqueued for found in new.values())  # Dask fails here on an empty span


def test_spans_lie_inside_the_users_own_and_get_dasks_fine_metrics(idle):
    spans = idle.cluster.scheduler.extensions["spans"].spans
    with span("mine") as outer:
        daskblas.linalg.qr(A)[1].compute()
    inner = {found.name: found for found in spans[outer].traverse_spans()}["mine", "daskblas", "tsqr"]
    eventually(lambda: any(key[1] == "tsqr-leaf" for key in inner.cumulative_worker_metrics))


def test_an_iterative_solver_is_one_run_with_one_span(idle, monkeypatch):
    spans = idle.cluster.scheduler.extensions["spans"].spans
    old, operator = set(spans), daskblas.linalg.aslinearoperator(A)
    monkeypatch.setattr(runs, "PAUSE_SECONDS", 1000)
    operator @ A[0]
    first, made = figures(idle)["run"], len(spans.keys() - old)
    for x in A[:5]:
        operator @ x
    run = figures(idle)["run"]
    assert (run["number"], run["flops"]) == (first["number"], 6 * 2 * A.size)
    assert len(spans.keys() - old) == made
    assert (run["status"], run["open_ended"], run["planned"]["flops"]) == ("running", True, run["flops"])
    monkeypatch.setattr(runs, "PAUSE_SECONDS", 0)
    eventually(lambda: figures(idle)["run"]["status"] == "finished")
    operator @ A[0]  # a run that has ended stays so
    assert figures(idle)["run"]["number"] == run["number"] + 1


def test_a_new_routine_on_a_gpu_is_followed_while_it_runs(idle, tmp_path):
    future = submit(idle, tmp_path / "gate")
    run = half_done(idle)
    assert (run["state"], run["tasks"], run["flops"], run["gpu_flops"]) == ("running", 0, 500, 500)
    assert run["progress"] == pytest.approx(0.5, abs=0.01)
    assert run["seconds_left"] > 0 < run["routines"]["future"]["seconds_by_phase"]["device"]
    assert [worker["running"] for worker in run["workers"].values()] == [1]
    (tmp_path / "gate").touch()
    future.result()
    counters = metrics(idle)
    assert (
        counters["daskblas_flops_total", "future", "gpu"] == counters["daskblas_flops_total", "cpu", "future"]
    )
    assert idle.cluster.scheduler.extensions["spans"].spans_search_by_name["daskblas", "future"]


@pytest.mark.parametrize("how", ["failed", "cancelled"])
def test_a_run_that_ends_early_says_so_and_leaves_nothing_behind(idle, tmp_path, how):
    activity = idle.cluster.scheduler.plugins["daskblas-dashboard"].activity
    future = submit(idle, tmp_path / "gate", "doomed")
    number = half_done(idle)["number"]
    if how == "cancelled":
        future.cancel()
        eventually(lambda: figures(idle)["run"]["state"] == "stopped")
    (tmp_path / "next").write_text("fail")
    (tmp_path / "next").rename(tmp_path / "gate")
    eventually(lambda: figures(idle)["run"]["state"] == "stopped")
    daskblas.matmul(A, A).compute()
    now = figures(idle)
    assert (now["run"]["number"], now["run"]["state"]) == (number + 1, "finished")
    cause = "RuntimeError: told to fail" if how == "failed" else None
    assert [now["earlier_runs"][0][name] for name in ("state", "status", "error")] == ["stopped", how, cause]
    future.release()
    eventually(lambda: not activity.attempts and not activity.tasks)


def test_a_task_whose_worker_leaves_is_planned_once_and_counts_as_a_retry(tmp_path):
    with own_client() as client:
        current_machine()
        future = submit(client, tmp_path / "gate")
        try:
            [address] = half_done(client)["workers"]
            client.sync(client.cluster.scheduler.remove_worker, address, stimulus_id="test", close=False)
            eventually(lambda: figures(client)["run"]["retries"])
        finally:
            (tmp_path / "gate").touch()
        future.result()
        now = figures(client)
    run = now["run"]
    assert (run["number"], run["state"], run["retries"], run["tasks"]) == (1, "finished", 1, 1)
    assert (run["planned"]["flops"], run["flops"]) == (1000, 1500)
    assert run["workers"][address]["name"] is None
    assert address not in now["totals"]["workers"]


def test_the_routes_follow_the_prefix_and_survive_a_second_plugin():
    with own_client(n_workers=1, scheduler_kwargs={"http_prefix": "/my/cluster"}) as client:
        current_machine()
        client.unregister_scheduler_plugin("daskblas-dashboard")
        client.register_plugin(plugin.Dashboard())
        daskblas.matmul(A, A).compute()
        assert "gemm" in fetch(client, "my/cluster/daskblas")
        assert json.loads(fetch(client, "my/cluster/json/daskblas.json"))["run"]["flops"] == 2 * 96**3
        assert fetch(client, "my/cluster/metrics").count("# TYPE daskblas_flops_total") == 1
        assert ("daskblas", "gemm") in client.cluster.scheduler.extensions["spans"].spans_search_by_name


def test_a_scheduler_without_routes_or_extensions_gets_no_page_and_computes():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    bare = {"dashboard": False, "extensions": {}}
    with (
        dask.config.set({"distributed.scheduler.http.routes": []}),
        LocalCluster(
            n_workers=1, processes=False, scheduler_kwargs=bare, extensions={}, **options
        ) as cluster,
        Client(cluster) as client,
    ):
        assert_same(daskblas.matmul(A, A).compute(), A @ A)
        with pytest.raises(urllib.error.HTTPError, match="404"):
            fetch(client, "daskblas")


def test_a_dashboard_that_cannot_be_set_up_stops_nothing(monkeypatch):
    monkeypatch.setattr(plugin, "add_routes", None)
    monkeypatch.setattr("daskblas.dashboard.spans._annotate", None)
    with own_client(n_workers=1):
        assert_same(daskblas.matmul(A, A).compute(), A @ A)


WITHOUT_EXTRAS = """
import sys, urllib.request, numpy, daskblas, distributed
assert not {"bokeh", "prometheus_client"} & sys.modules.keys()
sys.modules.update(bokeh=None, prometheus_client=None)
options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
with distributed.Client(n_workers=1, processes=False, **options) as client:
    assert daskblas.matmul(numpy.eye(4), numpy.eye(4)).compute().trace() == 4
    root = f"http://127.0.0.1:{client.cluster.scheduler.http_server.port}/"
    get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    assert b"gemm" in get(root + "daskblas").read()
    assert b"not available" in get(root + "metrics").read()
"""


def test_neither_bokeh_nor_prometheus_is_needed():
    done = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "daskblas cannot" not in done.stderr


def event(key, worker, seconds, ended=False, **counts):
    known = {"key": key, "scheduled_as": key, "attempt": f"{key} {worker}", "name": "gemm", "worker": worker}
    return known | {"seconds": seconds, "counts": counts, "ended": ended, "done": ended}


def test_rates_and_the_time_left():
    now = 1000.0
    activity = activities.Activity(lambda: now)
    for key in "ab":
        activity.opened(key, "gemm", Tag(0, 1, Cost(flops=10**9)), "graph")
    now += 2  # waiting for a worker
    assert document(activity, {})["run"]["seconds_left"] is None
    activity.record(event("a", "w", 0))
    now += 4
    activity.record(event("a", "w", 4, flops=4 * 10**8))
    run = document(activity, {"w": "0"})["run"]
    assert (run["seconds"], run["flops_per_second"]) == (6, 10**8)
    assert run["seconds_left"] == pytest.approx(16)
    assert run["per_second"]["flops"] == [0, 0, *[10**8] * 4]
    assert b"16.0 s left" in page.render(document(activity, {"w": "0"}))


@pytest.mark.parametrize("call", [None, "series-1", "call"])
def test_the_activity_does_not_grow_with_tasks_workers_runs_or_time(call):
    now, sizes = 0.0, []
    activity = activities.Activity(lambda: now)
    activity.hear({"call": "call", "client": "client", "begin": "solver"})
    for i in range(1500):
        key, worker = f"gemm-{i:04}", f"worker-{i:04}"
        activity.submitted(key, "client", call)
        activity.opened(key, "gemm", Tag(0, 1, Cost(flops=1), shapes=key), key)
        activity.hear({"task": key, "residuals": [1 / (i + 1)], "target": 1e-9})
        activity.record(event(key, f"lost-{i:04}", 0))
        activity.worker_left(f"lost-{i:04}")
        activity.record(event(key, worker, 0.1, True, flops=1))
        activity.closed(key, "done", finished=True)
        activity.forget(key, "forgotten")
        activity.worker_left(worker)
        now += 0.5
        if i in (749, 1499):
            sizes.append(objects_below(activity))
    assert sizes[1] <= 1.02 * sizes[0]
    assert document(activity, {})["totals"]["routines"]["gemm"]["flops"] == 1500


def objects_below(root):
    seen, waiting = {}, [root]
    while waiting:
        if id(item := waiting.pop()) not in seen and not callable(item):
            seen[id(item)] = item
            waiting += gc.get_referents(item)
    return len(seen)


def test_a_phase_inside_another_is_counted_once_and_stretches_are_bounded(monkeypatch):
    ticks = itertools.count()
    with metering(Meter()) as meter:
        monkeypatch.setattr(meter, "seconds", lambda: next(ticks))
        with phase("kernel"), phase("device"):
            pass
        assert meter.snapshot() == {"seconds_kernel": 2, "seconds_device": 1}
        for _ in range(2 * MOST_STRETCHES):
            with phase("read"):
                pass
    assert len(meter.stretches()) == MOST_STRETCHES
    assert meter.snapshot()["seconds_read"] == 2 * MOST_STRETCHES


@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_report_exports_a_chrome_trace(request, tmp_path, on_cluster):
    workers = set(request.getfixturevalue("client").nthreads()) if on_cluster else {"this process"}
    a = store(tmp_path / "a", A, (16, 16))
    with budget("40kB"):
        report = daskblas.to_zarr(daskblas.matmul(a, a), tmp_path / "c")
    assert len(json.dumps(report.to_dict() | {"operands": []})) < 600
    pickle.loads(pickle.dumps(report)).to_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert set() < {e["args"]["name"] for e in events if e["ph"] == "M"} <= workers
    tasks, phases = ([e for e in events if e.get("cat") == kind] for kind in ("task", "phase"))
    assert len(tasks) == report.tasks
    assert {task["name"] for task in tasks} == {"gemm"}
    assert sum(task["args"]["flops"] for task in tasks) == report.flops
    seconds = Counter()
    for inner in phases:
        seconds[inner["name"]] += inner["dur"] / 1e6
        assert any(
            (e["pid"], e["tid"]) == (inner["pid"], inner["tid"])
            and e["ts"] <= inner["ts"] <= e["ts"] + e["dur"] - inner["dur"]
            for e in tasks
        )
    assert seconds.keys() == report.seconds_by_phase.keys()
    for name, spent in report.seconds_by_phase.items():
        assert seconds[name] >= spent - 1e-6 * len(phases)
    for group in (tasks, phases):
        for one, after in itertools.pairwise(sorted(group, key=lambda e: (e["tid"], e["ts"]))):
            assert one["tid"] != after["tid"] or one["ts"] + one["dur"] <= after["ts"]

    daskblas.to_zarr(daskblas.matmul(a, a), tmp_path / "c").to_chrome_trace(tmp_path / "trace.json")
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"] == []

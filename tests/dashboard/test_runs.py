"""What counts as a run, how it ends, and how it gets on: on real clusters, through the JSON."""

import itertools
import json
import math
import subprocess
import sys
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from distributed import Client, KilledWorker, wait
from hypothesis import given
from hypothesis import strategies as st

import daskblas
from daskblas.cluster.causes import cause_of
from daskblas.cluster.tags import Tag
from daskblas.core.summary import Cost
from daskblas.dashboard import page
from daskblas.dashboard.activity import RUNS_KEPT, Activity
from daskblas.dashboard.figures import document
from daskblas.dashboard.runs import MOST_RESIDUALS, Residuals
from daskblas.errors import LinAlgError
from tests.dashboard.test_dashboard import A, event, eventually, fetch, figures, half_done, own_client, submit
from tests.helpers import budget, store, values

DOMINANT = A + 40 * np.eye(len(A))


def runs_after(client, number):
    now = figures(client)
    return [run for run in [*now["earlier_runs"][::-1], now["run"]] if run and run["number"] > number]


def latest_number(client):
    return (figures(client)["run"] or {"number": 0})["number"]


def ended(client):
    return eventually(lambda: (run := figures(client)["run"])["status"] != "running" and run)


@contextmanager
def each_change(client):
    """The latest run after every transition and every event, which is all that a reader could ever see."""
    scheduler, seen = client.cluster.scheduler, []
    plugin, first = scheduler.plugins["daskblas-dashboard"], latest_number(client)

    def watched(method):
        def call(*args, **kwargs):
            method(*args, **kwargs)
            if (run := document(plugin.activity, {"a worker": ""})["run"]) and run["number"] > first:
                seen.append(run)

        return call

    plugin.transition, plugin.log_event = watched(plugin.transition), watched(plugin.log_event)
    try:
        yield seen
    finally:
        del plugin.transition, plugin.log_event


def assert_steady(seen):
    assert len({run["number"] for run in seen}) == 1
    assert [status for status, _ in itertools.groupby(run["status"] for run in seen)] == [
        "running",
        "finished",
    ]
    for before, after in itertools.pairwise(seen):
        assert after["progress"] >= before["progress"] - 1e-12 or after["retries"] > before["retries"]
    assert len({run["progress"] for run in seen}) > 2


def test_each_call_of_a_script_is_a_run_with_its_shapes(client, tmp_path):
    first, clock = latest_number(client), client.cluster.scheduler.extensions["daskblas-activity"].clock
    start = clock()
    daskblas.matmul(A[:30], A[:, :20]).compute()
    dask.compute(*daskblas.linalg.qr(A[:, :8].astype("f4")))
    daskblas.to_zarr(daskblas.jacobi(A, 2), tmp_path / "u")
    assert da.ones(4).sum().compute() == 4  # no run
    with pytest.raises(LinAlgError):
        daskblas.linalg.cholesky(-np.eye(5)).compute()
    ended(client)
    found = runs_after(client, first)
    assert [(run["call"], run["status"], *run["shapes"][0].values()) for run in found] == [
        (None, "finished", "gemm", "a: 30 × 96 float64, b: 96 × 20 float64"),
        (None, "finished", "tsqr", "a: 96 × 8 float32"),
        ("to_zarr", "finished", "stencil", "u: 96 × 96 float64"),
        (None, "failed", "cholesky", "a: 5 × 5 float64"),
    ]
    assert "LinAlgError: " in found[-1]["error"] and "not positive definite" in found[-1]["error"]
    starts = [start, *(run["start"] for run in found), clock()]
    assert starts == sorted(starts) and {run["client"] for run in found} == {client.id}

    opened = json.loads(fetch(client, f"json/daskblas.json?run={first + 1}"))["run"]
    assert opened["flops"] == opened["planned"]["flops"] == 2 * 30 * 96 * 20
    assert sum(worker["flops"] for worker in opened["workers"].values()) == opened["flops"]
    for path in ("json/daskblas.json?run=0", "daskblas?run=%3Cb%3E"):
        with pytest.raises(urllib.error.HTTPError, match="404") as caught:
            fetch(client, path)
        assert b"no such run" in caught.value.read()


SPARSE = da.from_array(scipy.sparse.csr_matrix(A * (A > 1)), (48, 96), asarray=False)
OTHERS = {
    "pca": lambda: daskblas.linalg.pca(A, 2).components.compute(),
    "ridge": lambda: daskblas.linalg.ridge(A, A[0], [1.0])[0].compute(),
    "einsum": lambda: daskblas.einsum("ij,jk,kl", A, A, A).compute(),
    "sparse product": lambda: daskblas.matmul(SPARSE, A).compute(),
    "sparse jacobi_solve": lambda: daskblas.linalg.jacobi_solve(
        scipy.sparse.csr_matrix(DOMINANT), A[0], rtol=0.1
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_a_routine_shows_with_no_code_of_its_own(client, name):
    first = latest_number(client)
    OTHERS[name]()
    [run] = runs_after(client, first)
    assert run["status"] == "finished" and "96 × 96 float64" in run["shapes"][0]["operands"]
    assert run["flops"] > 0 < run["planned"]["flops"]


@pytest.mark.parametrize("route", ["compute", "to_zarr"])
def test_progress_never_goes_back(client, tmp_path, route):
    """With no token, `to_zarr` first evaluates the formula in a graph of its own."""

    def ones(rows, columns):
        return np.ones((rows.stop - rows.start, columns.stop - columns.start))

    with budget("60kB"), each_change(client) as seen:
        a = store(tmp_path / "a", A, (16, 16))
        product = daskblas.matmul(a, a + daskblas.from_function(ones, (1, 96), float))
        product.compute() if route == "compute" else daskblas.to_zarr(product, tmp_path / "c")
    assert_steady(seen)
    assert ("digest" in seen[-1]["routines"]) == (route == "to_zarr")


def test_jacobi_solve_is_one_steady_run_with_its_residuals(client, monkeypatch):
    monkeypatch.setattr("daskblas.cluster.calls._SECONDS_BETWEEN_UPDATES", 0)
    iterates = [np.zeros(len(A))]
    with each_change(client) as seen:
        daskblas.linalg.jacobi_solve(DOMINANT, A[0], rtol=1e-4, callback=iterates.append)
    assert_steady(seen)
    run = seen[-1]
    assert run["call"] == "jacobi_solve" and run["shapes"][0]["operands"] == "a: 96 × 96 float64"
    assert run["flops"] == run["planned"]["flops"] == 2 * A.size * (len(iterates) - 1)
    assert run["residuals"]["values"] == pytest.approx(
        [np.linalg.norm(A[0] - DOMINANT @ x) for x in iterates]
    )
    assert run["residuals"]["target"] == pytest.approx(1e-4 * np.linalg.norm(A[0]))

    with pytest.warns(RuntimeWarning, match="did not converge"):
        daskblas.linalg.jacobi_solve(DOMINANT, A[0], maxiter=1)
    assert "not reached" in fetch(client, "daskblas")


def test_solve_poisson_is_one_steady_run_with_its_residuals(client, monkeypatch):
    monkeypatch.setattr("daskblas.cluster.calls._SECONDS_BETWEEN_UPDATES", 0)
    with each_change(client) as seen:
        result = daskblas.solve_poisson(values((12, 12)), rtol=1e-4, check_every=10)
    assert_steady(seen)
    assert seen[-1]["residuals"]["values"] == list(result.residuals)
    for name in ("flops", "bytes_written"):
        assert seen[-1][name] == seen[-1]["planned"][name] > 0


@pytest.mark.long
def test_lanczos_shows_its_residuals(monkeypatch):
    monkeypatch.setattr("daskblas.algorithms.spectral.lanczos.passes_worth_trying", lambda *_: 30)
    x = values((200, 200))
    symmetric = x + x.T + np.diag([1e6, *[0] * 199])
    with own_client(n_workers=1) as client, budget("1500kB"):
        daskblas.linalg.eigh(symmetric, subset_by_index=(199, 199))[0].compute()
        residuals = figures(client)["run"]["residuals"]
    assert residuals["values"][0] > residuals["target"] >= residuals["values"][-1]


def test_a_failure_before_or_after_the_metered_tasks_is_the_runs(client):
    def fail(block):
        raise ValueError("no good")

    x = da.from_array(A)
    for result in (daskblas.gram(x.map_blocks(fail, meta=A)), daskblas.gram(x).map_blocks(fail, meta=A)):
        first = latest_number(client)
        with pytest.raises(ValueError, match="no good"):
            result.compute()
        run = ended(client)
        assert (run["number"], run["status"], run["error"]) == (first + 1, "failed", "ValueError: no good")


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, "cancelled"), (ValueError, "failed")])
def test_a_call_that_ends_in_the_client_between_its_graphs(client, error, status):
    def stop(x):
        raise error("enough")

    with pytest.raises(error):
        daskblas.linalg.jacobi_solve(DOMINANT, A[0], callback=stop)
    run = ended(client)
    assert (run["status"], run["error"]) == (status, "ValueError: enough" if status == "failed" else None)


def test_a_task_that_kills_its_workers_is_named(gate):
    with dask.config.set({"distributed.scheduler.allowed-failures": 0}), own_client(n_workers=1) as client:
        future = submit(client, gate)
        [address] = half_done(client)["workers"]
        client.sync(client.cluster.scheduler.remove_worker, address, stimulus_id="test", close=False)
        gate.touch()
        with pytest.raises(KilledWorker):
            future.result()
        assert ended(client)["error"].startswith("KilledWorker: Attempted to run task 'future-panel")


def test_two_clients_have_their_own_runs_and_one_that_leaves_cancels_only_its_own(client):
    first, has_begun, may_go_on = latest_number(client), threading.Event(), threading.Event()
    other = Client(client.scheduler.address, set_as_default=False, name="other")

    def solve():
        with other.as_current():
            daskblas.linalg.jacobi_solve(
                DOMINANT, A[0], callback=lambda _: has_begun.set() or may_go_on.wait(30)
            )

    with ThreadPoolExecutor(1) as pool, other:
        solving = pool.submit(solve)
        assert has_begun.wait(30)
        product = daskblas.matmul(A, A).persist()
        wait(product)
        found = [(run["client"], run["status"], list(run["routines"])) for run in runs_after(client, first)]
        assert found == [(other.id, "running", ["matvec"]), (client.id, "finished", ["gemm"])]
        assert f"Run {first + 1}: jacobi_solve" in fetch(client, "daskblas")  # the page prefers what runs
        other.close()
        eventually(lambda: [run["status"] for run in runs_after(client, first)] == ["cancelled", "finished"])
        may_go_on.set()
        assert solving.exception() is not None


@pytest.mark.parametrize(
    "text",
    [
        "cannot reach https://me:SECRET-1234@host/x",
        "GET https://host/x?X-Amz-Signature=SECRET-1234 failed",
        "bad options {'key': 'SECRET-1234', 'secret': 'SECRET-1234'}",
        'bad options {"aws_session_token": "SECRET-1234 and more"}',
        "AccountKey=SECRET-1234;Endpoint=x",
        "Authorization: Bearer SECRET-1234",
        "login(password=SECRET-1234)",
        "it's 'token': \"SECRET-1234\"",
        "denied for SECRET-in-environment",
        "x" * 590 + "SECRET-in-environment",
    ],
)
def test_a_cause_has_no_secrets(text, monkeypatch):
    monkeypatch.setenv("SOME_API_TOKEN", "SECRET-in-environment")
    for error in (OSError(text), repr(OSError(text)), repr(OSError(5, text))):
        assert cause_of(error).startswith("OSError") and "SECRET" not in cause_of(error)


def test_a_cause_keeps_what_is_no_secret():
    assert cause_of(OSError("no key: c/0/0 in s3://b/a.zarr")) == "OSError: no key: c/0/0 in s3://b/a.zarr"
    assert cause_of(OSError("for hunter2"), {"secret": "hunter2"}) == "OSError: for ***"
    assert cause_of(repr(OSError("a\udcff\nb"))) == "OSError: a\\udcff\nb"
    assert cause_of(MemoryError()) == "MemoryError" and len(cause_of(OSError("x" * 10**6))) < 1000


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from(["news", "end", "lose"])), max_size=30))
def test_in_any_order_of_events_progress_goes_back_only_with_a_retry(steps):
    activity, tag = Activity(), Tag(0, 1, Cost(flops=100))
    attempts, flops = dict.fromkeys("abc", 0), dict.fromkeys("abc", 0)
    for key in "abcd":
        activity.opened(key, "gemm", tag, "graph")
    before = document(activity, {})["run"]
    for number, (key, what) in enumerate(steps):
        if what == "lose":
            activity.worker_left(f"{key}{attempts[key]}")
            activity.closed(key, str(number))
            activity.opened(key, "gemm", tag, str(number))
            attempts[key], flops[key] = attempts[key] + 1, 0
        elif activity.tasks[key].state == "open":
            flops[key] += 30
            activity.record(event(key, f"{key}{attempts[key]}", 1, what == "end", flops=flops[key]))
            if what == "end":
                activity.closed(key, str(number), finished=True)
        run = document(activity, {})["run"]
        assert run["progress"] >= before["progress"] or run["retries"] > before["retries"]
        assert (run["number"], run["status"]) == (1, "running") and 0 <= run["progress"] <= 0.75
        before = run


@given(st.lists(st.floats(min_value=0) | st.just(math.nan), min_size=1), st.integers(1, 40), st.floats(0, 1))
def test_any_residuals_are_bounded_valid_json_and_drawn(given_values, times, target):
    activity, residuals, progress = Activity(), Residuals(target), 0
    activity.opened("a", "matvec", Tag(0, 1, Cost()), "graph")
    activity.runs[0].residuals, every = residuals, given_values * times * 8
    for value in every:
        residuals.extend([value])
        assert progress <= (progress := residuals.progress) <= 1
    finite = [(step, value) for step, value in enumerate(every) if math.isfinite(value)]
    assert len(residuals.points) <= MOST_RESIDUALS and set(residuals.points) <= set(finite)
    assert residuals.points[:1] + residuals.points[-1:] == finite[:1] + finite[-1:]
    json.dumps(document(activity, {}), allow_nan=False)
    assert (b'id="residuals"' in page.render(document(activity, {}))) == bool(finite)


def test_a_long_run_outlasts_any_number_of_short_ones():
    activity = Activity()
    for i in range(3 * RUNS_KEPT):
        activity.opened(str(i), "gemm", Tag(0, 1, Cost()), f"graph {i}")
        if i:
            activity.closed(str(i), "done", finished=True)
    assert [run.number for run in activity.runs] == [1, *range(2 * RUNS_KEPT, 3 * RUNS_KEPT + 1)]


def test_the_page_is_there_for_a_client_that_is_made_after_the_import():
    with own_client(n_workers=1) as client:
        scheduler = client.cluster.scheduler
        assert "No daskblas task" in fetch(client, "daskblas")
        assert [x for x in (*scheduler.plugins, *scheduler.worker_plugins) if "daskblas" in x] == [
            "daskblas-dashboard"
        ]
        future = client.submit(abs, -1)
        assert future.result() == 1 and not scheduler.resources and figures(client)["run"] is None
        assert not scheduler.tasks[future.key].annotations
        daskblas.detach()
        with Client(client.cluster):
            assert "daskblas-dashboard" not in scheduler.plugins
    with dask.config.set({"daskblas.plugins.dashboard": False}), own_client(n_workers=1) as client:
        daskblas.matmul(A, A).compute()
        with pytest.raises(urllib.error.HTTPError, match="404"):
            fetch(client, "daskblas")


def test_a_scheduler_with_another_daskblas_gets_no_page_and_no_complaint(monkeypatch):
    monkeypatch.setattr("daskblas.cluster.plugins.versions._version", lambda: "9")
    with own_client(n_workers=0) as client:
        assert not [name for name in client.cluster.scheduler.plugins if "daskblas" in name]


IMPORT_LAST = """
import time, urllib.request, dask, distributed
options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
one, two = (distributed.LocalCluster(n_workers=0, processes=False, **options) for _ in range(2))
clients = [distributed.Client(one), distributed.Client(two.scheduler_address, set_as_default=False)]
settings = dask.config.serialize(dask.config.get("distributed"))
import daskblas
get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
for cluster in (one, two):
    while cluster is two and "daskblas-dashboard" not in cluster.scheduler.plugins:
        time.sleep(0.01)
    assert b"No daskblas task" in get(f"http://127.0.0.1:{cluster.scheduler.http_server.port}/daskblas").read()
    assert [x for x in cluster.scheduler.plugins if "daskblas" in x] == ["daskblas-dashboard"]
    assert not any("daskblas" in x for x in cluster.scheduler.worker_plugins)
assert set(distributed.Client._instances) == set(clients) and distributed.default_client() is clients[0]
assert settings == dask.config.serialize(dask.config.get("distributed"))
"""


def test_the_page_is_there_for_clients_that_were_made_before_the_import():
    done = subprocess.run([sys.executable, "-c", IMPORT_LAST], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr

"""The page as a user meets it: in Chromium, over real clusters."""

import itertools
import json
import os
import time
from contextlib import contextmanager
from pathlib import Path

import dask
import pytest
from distributed import Client, wait

import daskblas
from daskblas.core.meter import current_meter
from daskblas.errors import LinAlgError
from tests.dashboard.browser import browser
from tests.dashboard.test_dashboard import A, eventually, fetch, figures, metrics, own_client, submit, url
from tests.dashboard.test_runs import DOMINANT
from tests.helpers import assert_same, load
from tests.proxy import proxy_to, retrying_at_once

MARKUP = "<img src=x onerror=\"document.title='taken'\">"


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    with browser(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


@pytest.fixture
def tab(chromium):
    chromium.resize(1200, 900)
    chromium.events.clear()
    yield chromium
    chromium.open("about:blank")
    assert not chromium.heard("Runtime.exceptionThrown")


@contextmanager
def busy(client, gate):
    """A run whose figures change all the time."""

    def work(gate):
        while not Path(gate).exists():
            current_meter().add(flops=10**8, requests=1)
            time.sleep(0.02)

    future = submit(client, gate, function=work, flops=10**13)
    try:
        yield future
    finally:
        gate.touch()


def refreshed(tab):
    before = tab.text("#progress")
    eventually(lambda: tab.text("#progress") != before)


def test_the_page_follows_runs_and_shows_names_and_causes_as_text(tab, gate, monkeypatch):
    monkeypatch.setenv("SOME_SECRET", "swordfish-1234")

    def fail(rows, columns):
        raise OSError(f"{MARKUP} with {os.environ['SOME_SECRET']}")

    with own_client(n_workers=0) as client:
        client.cluster.worker_spec[MARKUP] = client.cluster.new_spec
        client.cluster.scale(1)
        client.wait_for_workers(1)
        assert 'href="daskblas"' in fetch(client, "status")
        tab.open(address := url(client, "daskblas"))
        assert "No daskblas task" in tab.text("main")
        tab.evaluate("window.sameDocument = true")

        future = submit(client, gate, "x<b>y")
        try:
            eventually(lambda: " s left" in tab.text("#progress"))
            assert tab.text("#state") == "running"
            assert MARKUP in tab.text("#workers") and "x<b>y" in tab.text("#routines")
            future.cancel()
        finally:
            gate.touch()
        daskblas.matmul(A, A).compute()
        with pytest.raises(OSError, match="swordfish"):
            daskblas.gram(daskblas.from_function(fail, (8, 8), float)).compute()
        eventually(lambda: tab.text("#state") == "failed")
        assert tab.text("#error") == f"OSError: {MARKUP} with ***"
        states = [tab.text(f"#run-{number} td:nth-child(2)") for number in (1, 2, 3)]
        assert states == ["cancelled", "finished", "failed"]
        assert "swordfish" not in fetch(client, "daskblas") + fetch(client, "json/daskblas.json")
        facts = "[window.sameDocument, document.title, document.images.length, lost.hidden]"
        assert tab.evaluate(facts) == [True, "daskblas", 0, True]
        assert not tab.heard("Log.entryAdded")
        asked = {event["request"]["url"] for event in tab.heard("Network.requestWillBeSent")}
        assert asked - {"data:,"} == {address}
        assert tab.evaluate(SAME_AS_FRESH)
        client.sync(client.cluster.scheduler.http_server.close_all_connections)
    eventually(lambda: not tab.evaluate("lost.hidden"))
    assert "gemm" in tab.text("#routines")


SAME_AS_FRESH = """fetch(location.href).then(reply => reply.text()).then(text => {
    const fresh = inLocalTime(new DOMParser().parseFromString(text, "text/html").querySelector("main"));
    return fresh.isEqualNode(document.querySelector("main"));
})"""


def test_behind_a_prefix_an_earlier_run_of_another_client_opens_with_its_plan(tab):
    with own_client(n_workers=1, scheduler_kwargs={"http_prefix": "/my/cluster"}) as client:
        with Client(client.cluster, name="ada"):
            daskblas.matmul(A[:50], A).compute()
        daskblas.linalg.jacobi_solve(DOMINANT, A[0], rtol=1e-2)
        tab.call("Emulation.setTimezoneOverride", timezoneId="Asia/Kolkata")
        tab.open(address := url(client, "my/cluster/daskblas"))
        assert "steps; target" in tab.text("#residuals") and "of 0 FLOP" not in tab.text("main")

        tab.click("#run-1 a")
        eventually(lambda: tab.text("#outline h2") == "Run 1: gemm")
        assert tab.evaluate("location.href") == f"{address}?run=1"
        assert "a: 50 × 96 float64, b: 96 × 96 float64" in tab.text("#shapes")
        assert "922 kFLOP / 922 kFLOP" in tab.text("#routines")
        start = json.loads(fetch(client, "my/cluster/json/daskblas.json?run=1"))["run"]["start"]
        there = time.strftime(":%M:%S", time.gmtime(start + 5.5 * 3600))
        assert there in tab.text("#started") and "by Client-ada-" in tab.text("#started")
        links = "Promise.all([...document.links].map(a => fetch(a.href).then(x => x.status + ' ' + x.url)))"
        assert all(x.startswith(f"200 {url(client, 'my/cluster/')}") for x in tab.evaluate(links))

        with pytest.raises(LinAlgError):
            daskblas.linalg.cholesky(-A @ A.T).compute()
        eventually(lambda: "failed" in tab.text("#run-3"))
        assert (tab.text("#outline h2"), tab.text("#state")) == ("Run 1: gemm", "finished")
        tab.click("#follow")
        eventually(lambda: "not positive definite" in tab.text("#error"))


@pytest.mark.parametrize("width", [360, pytest.param(1200, marks=pytest.mark.long)])
def test_a_refresh_keeps_the_scroll_position_and_the_selection(tab, gate, width):
    tab.resize(width, 400)
    with own_client() as client, busy(client, gate):
        tab.open(url(client, "daskblas"))
        eventually(lambda: "tcp://" in tab.text("#workers"))
        assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
        table = "document.querySelector('#workers .wide')"
        tab.evaluate(f"{table}.scrollIntoView(); {table}.scrollLeft = 150")
        tab.evaluate("getSelection().selectAllChildren(document.querySelector('#workers td small'))")
        view = (
            f"[Math.round({table}.getBoundingClientRect().top), {table}.scrollLeft, String(getSelection())]"
        )
        before = tab.evaluate(view)
        assert before[1] == (150 if width == 360 else 0) and before[2].startswith("tcp://")
        assert tab.evaluate("scrollY") > 0
        refreshed(tab)
        assert tab.evaluate(view) == before

        # A figure that changes stays while it is selected, and so does its run when a newer one begins.
        tab.evaluate("getSelection().selectAllChildren(requests)")
        selected, newer = tab.evaluate("String(getSelection())"), submit(client, gate)
        eventually(lambda: tab.text("#run-2") and not tab.evaluate("held.hidden"))
        assert (tab.evaluate("String(getSelection())"), tab.text("#outline h2")[:6]) == (selected, "Run 1:")
        assert tab.evaluate(view)[:2] == before[:2]
        tab.evaluate("getSelection().removeAllRanges()")
        eventually(lambda: tab.text("#outline h2").startswith("Run 2:") and tab.evaluate("held.hidden"))
        newer.cancel()


def test_with_no_workers_left_the_page_says_so_and_the_rate_falls(tab, gate):
    with own_client(n_workers=1) as client, busy(client, gate) as future:
        tab.open(url(client, "daskblas"))
        eventually(lambda: float(tab.text("#rate") or 0) > 0)
        assert not tab.text("#no-workers")
        [address] = figures(client)["run"]["workers"]
        client.sync(client.cluster.scheduler.remove_worker, address, stimulus_id="test", close=False)
        first = figures(client)["run"]
        eventually(lambda: "no workers" in tab.text("#no-workers"))
        assert (tab.text("#state"), tab.text("#rate")) == ("running", "0.00")
        assert "time left unknown" in tab.text("#progress") and "(has left)" in tab.text("#workers")
        later = figures(client)["run"]
        assert (
            later["flops_per_second"] < first["flops_per_second"] and later["progress"] == first["progress"]
        )
        gate.touch()
        client.cluster.scale(2)
        wait(future)
        eventually(lambda: tab.text("#state") == "finished")
        assert (tab.text("#no-workers"), tab.text("#retries"), tab.text("#run-2")) == ("", "1", "")


def test_the_device_column_on_the_stand_in(tab, fake_gpu):
    with own_client(n_workers=1) as client:
        for device in ("gpu", "cpu"):
            with dask.config.set({"daskblas.device": device}):
                assert_same(daskblas.matmul(A, A).compute(), A @ A)
            tab.open(url(client, "daskblas"))
            assert tab.text("#workers td:nth-child(2)") == device.upper()
            assert (figures(client)["run"]["seconds_by_phase"]["device"] > 0) == (device == "gpu")
            assert metrics(client)["daskblas_flops_total", *sorted([device, "gemm"])] == 2 * 96**3


def test_s3_retries_are_counted_and_a_lasting_fault_is_the_cause(tab, s3, s3_folder, tmp_path):
    daskblas.to_zarr(A, f"{s3_folder}/a", chunks=(48, 48), storage_options=s3.options)
    with proxy_to(s3) as proxy, retrying_at_once(), own_client(n_workers=1) as client:
        a, faults = daskblas.from_zarr(f"{s3_folder}/a", storage_options=proxy.options), iter([503] * 3)
        proxy.fault = lambda method, path: next(faults, None) if "/a/c/" in path else None
        report = daskblas.to_zarr(daskblas.gram(a), tmp_path / "c")
        assert_same(load(tmp_path / "c"), A.T @ A)
        tab.open(url(client, "daskblas"))
        assert (tab.text("#state"), tab.text("#retries"), report.retries) == ("finished", "3", 3)
        assert metrics(client)["daskblas_retries_total", "gemm"] == 3

        faults = itertools.repeat(503)
        with pytest.raises(daskblas.errors.StoreError):
            daskblas.to_zarr(daskblas.gram(a), tmp_path / "d")
        eventually(lambda: tab.text("#state") == "failed")
        assert tab.text("#error").startswith("StoreError: ") and f"{s3_folder}/a" in tab.text("#error")
        shown = fetch(client, "daskblas") + fetch(client, "json/daskblas.json")
        assert s3.options["secret"] not in shown and s3.options["key"] not in shown

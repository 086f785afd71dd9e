"""`daskblas bench`: its checks, its slow proxy, its files, and its care for other people's data."""

import csv
import json
import os
import socket
import sys
import threading
import time
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import dask
import dask.array as da
import fsspec
import numpy as np
import pytest
import zarr

from daskblas.bench import checks, loops, plots, rounds, testbed
from daskblas.bench.cases import all_cases, select
from daskblas.bench.checks import WrongResultError
from daskblas.bench.inputs import gaussian
from daskblas.bench.proxy import slow_proxy
from daskblas.bench.samples import Results, Sample, describe_process
from daskblas.bench.servers import SECRET, free_port
from daskblas.bench.trial import Trial
from daskblas.cli import main
from daskblas.core.rates import Rates
from daskblas.errors import NotFoundError, OutputExistsError
from tests.helpers import values

TINY = 128


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch):
    """Runs the command at a tiny size, and gives its status and what it printed."""
    # It would start again without them. They stay set, so that all processes of the tests round alike.
    monkeypatch.setattr("daskblas.cli.bench.BLAS_OVERRIDES", ())

    def run(*arguments):
        status = main(["bench", f"--shrink={TINY}", f"--output={tmp_path / 'out'}", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def saved(tmp_path, name="samples.json"):
    [path] = tmp_path.glob(f"out/*/{name}")
    return path


def runs(document):
    return [(x["case"], x["contender"]) for x in document["samples"] if x["metric"] == "seconds"]


def test_a_run_leaves_samples_rates_and_plots(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(rounds, "measure_rates", partial(rounds.measure_rates, tiny=True))
    status, out, _ = bench("noclient-matmul", "--repeats=2", "--contenders=daskblas,dask,ram")
    document = json.loads(saved(tmp_path).read_text())
    assert status == 0 and document["format"] == 1 and document["metadata"]["numpy"] == np.__version__
    assert [name for _, name in runs(document)] == ["daskblas", "dask", "ram"] * 2
    ours = {x["metric"]: x for x in document["samples"] if x["contender"] == "daskblas"}
    assert (ours["bytes_written"]["value"], ours["bytes_written"]["unit"]) == (
        pytest.approx(8 * 64**2, 0.2),
        "B",
    )
    assert ours["predicted_seconds"]["value"] > 0 and "predicted" in out and "against daskblas" in out
    rows = list(csv.DictReader(saved(tmp_path, "samples.csv").read_text().splitlines()))
    assert [float(x["value"]) for x in rows] == [x["value"] for x in document["samples"]]
    assert {(x["format"], x["blas"]) for x in rows} == {("1", document["metadata"]["blas"])}
    assert Rates.load(saved(tmp_path, "rates-noclient.json")).store == "local"
    assert saved(tmp_path, "times.png").read_bytes().startswith(b"\x89PNG")


def test_a_given_cluster_and_bucket(bench, shared_cluster, s3, s3_folder, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", s3.options)
    (fs := s3.filesystem()).pipe(f"{s3_folder}/mine", b"precious")
    where = "--scheduler", shared_cluster.scheduler_address, "--data", s3_folder
    status, out, _ = bench("disk-matmul", "W2", "--no-rates", "--repeats=1", "--json", *where)
    document = json.loads(out)
    assert status == 0 and len(runs(document)) == 3 and SECRET not in out
    assert [(x["case"], x["outcome"]) for x in document["notes"]] == [
        ("W2", "skipped"),
        ("disk-matmul", "skipped"),
    ]
    assert "file_bytes_read" not in out
    assert fs.cat(f"{s3_folder}/mine") == b"precious"
    assert all(name.endswith(".zarr") for name in fs.ls(f"{s3_folder}/daskblas-bench-1"))


@pytest.mark.parametrize("name", ["matmul", "qr", "lstsq", "cholesky", "solve", "jacobi"])
def test_a_check_passes_lapack_and_catches_one_wrong_entry(name):
    problem = all_cases(TINY)[f"disk-{name}"].problem
    arrays = [x.values() for x in problem.inputs]
    check, found = problem.checker(*arrays), problem.ways["ram"](*problem.in_ram(*da.compute(*arrays)))
    first, *others = map(np.array, found if isinstance(found, tuple) else [found])
    assert check(*map(da.asarray, [first, *others])) < 1e-13
    for fault in (1e-6, np.nan):
        first.flat[-1 if first.ndim == 1 else first.shape[1] + 1] += fault
        with pytest.raises(WrongResultError):
            check(*map(da.asarray, [first, *others]))


@pytest.mark.parametrize("place", [(40, 30), (17, 50), (-1, 30), (40, -1), (-18, -18)])
@pytest.mark.parametrize("fault", [1e-8, np.nan])
def test_the_check_of_a_grid_sees_every_part(place, fault):
    u = values((90, 70))
    check, x = checks.jacobi(da.from_array(u, 32), 7), loops.block_steps(u, 7)
    check(da.from_array(x, 25))
    x[place] += fault
    with pytest.raises(WrongResultError):
        check(da.from_array(x, 25))


def test_the_checks_of_factors_see_their_form():
    a = values((20, 6))
    q, r = np.linalg.qr(a)
    turn, u = np.linalg.qr(values((6, 6)))[0], np.linalg.cholesky(a.T @ a).T
    qr, cholesky = checks.qr(da.asarray(a)), checks.cholesky(da.asarray(a.T @ a))
    assert cholesky(da.from_array(u, (4, 5))) < 1e-14
    for check, *factors in [
        (qr, q @ turn.T, turn @ r),
        (qr, q, r + np.tri(6, k=-1)),
        (cholesky, -u),
        (cholesky, np.sign(np.diag(turn @ u))[:, None] * (turn @ u)),
    ]:
        with pytest.raises(WrongResultError):
            check(*(da.from_array(x, (4, 5)) for x in factors))


@pytest.mark.parametrize("name", ["P1", "P2", "P3", "P4", "P5", "P6"])
def test_the_check_of_a_job_passes_dask_and_catches_one_wrong_entry(name, tmp_path):
    problem, folder = all_cases(TINY)[name].problem, str(tmp_path)
    for package in problem.job.needs:
        pytest.importorskip(package)
    with dask.config.set(scheduler="sync"):
        opened = [x.open(x.write(folder, None, "raw"), None) for x in problem.inputs]
        check = problem.checker(*opened)
        found = problem.ways["dask"](*problem.job.prepare(*opened)).compute()
        check(da.asarray(found))
        found.flat[1] += 1e-3 * np.abs(found).max()
        with pytest.raises(WrongResultError):
            check(da.asarray(found))


def test_a_peer_that_passes_the_limit_costs_no_other_figures(bench, shared_cluster, tmp_path):
    where = "--scheduler", shared_cluster.scheduler_address, "--contenders=dask,daskblas,plain"
    status, out, _ = bench("P6", "--no-rates", "--repeats=1", "--limit=1e-6", *where)
    assert status == 0 and "daskblas / plain: " in out and "dask in P6: TimeoutError: it was stopped" in out
    assert [name for _, name in runs(json.loads(saved(tmp_path).read_text()))] == ["daskblas", "plain"]


def test_a_job_names_the_package_that_it_lacks(monkeypatch):
    monkeypatch.setitem(sys.modules, "xarray", None)
    assert testbed.Testbed().obstacle(all_cases(TINY)["P2"]) == "it needs xarray: pip install xarray"


def test_kept_files_are_made_again_if_changed_and_foreign_ones_left_alone(tmp_path):
    pytest.importorskip("netCDF4")
    write = partial(all_cases(TINY)["P3"].problem.inputs[0].write, str(tmp_path), None, "raw")
    file = Path(write(), "000000.nc")
    before = file.stat()
    write()
    assert file.stat().st_mtime_ns == before.st_mtime_ns
    os.truncate(file, 10)
    write()
    file.with_name("daskblas-bench").unlink()
    with pytest.raises(OutputExistsError, match="not made by daskblas bench"):
        write()
    assert file.stat().st_size == before.st_size


def test_an_interrupt_is_not_taken_for_a_failure(bench, monkeypatch):
    def interrupt(a, b):
        try:
            raise KeyboardInterrupt
        finally:
            raise ConnectionError("the server has ended too")

    monkeypatch.setattr(Trial, "run", interrupt)
    with pytest.raises(SystemExit, match="130"):
        bench("noclient-matmul", "--no-rates")


def test_no_rates_ignores_the_scenario(bench, tmp_path):
    with dask.config.set({"daskblas.rates": str(tmp_path / "gone.json")}):
        status, out, _ = bench("noclient-matmul", "--no-rates", "--repeats=1", "--contenders=daskblas")
    assert status == 0 and "predicted" not in out


@pytest.mark.parametrize(
    "damage",
    [
        lambda url: os.remove(f"{url}/c/1/2"),
        lambda url: os.truncate(f"{url}/c/1/2", 10),
        lambda url: zarr.open_array(url).resize((3, 8)),
        lambda url: zarr.open_array(url).resize((9, 8)),
        lambda url: zarr.open_array(url).set_basic_selection((0, 0), np.nan),
    ],
    ids=["lost", "truncated", "shorter", "longer", "edited"],
)
def test_a_kept_input_that_changed_is_made_again(tmp_path, damage):
    source = gaussian((8, 8), (3, 3))
    damage(source.write(str(tmp_path), None, "raw"))
    np.testing.assert_array_equal(zarr.open_array(source.write(str(tmp_path), None, "raw")), source.values())


def test_an_input_on_s3_is_kept_until_it_changes(s3, s3_folder, monkeypatch):
    source = gaussian((8, 8), (3, 3))
    write = partial(source.write, s3_folder, s3.options, "raw")
    array = zarr.open_array(write(), storage_options=s3.options)
    with monkeypatch.context() as patch:
        patch.delattr(zarr, "create_array")
        write()
    array[0, 0] = np.nan
    np.testing.assert_array_equal(zarr.open_array(write(), storage_options=s3.options), source.values())


@pytest.mark.parametrize("text", ["{", "{}", "[]", '{"zarr_format": 3, "node_type": "array"}'])
def test_a_kept_input_with_broken_metadata_is_named(tmp_path, text):
    source = gaussian((8, 8), (3, 3))
    (metadata := Path(source.write(str(tmp_path), None, "raw"), "zarr.json")).write_text(text)
    with pytest.raises(OutputExistsError, match=r"raw\.zarr is damaged"):
        source.write(str(tmp_path), None, "raw")
    assert metadata.read_text() == text


def test_a_missing_bucket_is_named(s3):
    with pytest.raises(NotFoundError, match="the bucket 'absent' does not exist"):
        gaussian((8, 8), (3, 3)).write("s3://absent/inputs", s3.options, "raw")


def test_a_wrong_result_gives_no_time_and_fails_the_command(bench, monkeypatch):
    monkeypatch.setattr("daskblas.matmul", lambda a, b: a @ b.T)
    status, out, err = bench("noclient-matmul", "--no-rates", "--repeats=1", "--json")
    assert status == 1 and "daskblas failed in noclient-matmul" in err and "wrong by" in err
    assert runs(json.loads(out)) == [("noclient-matmul", "dask")]


def test_an_interrupted_run_keeps_its_samples_and_a_slow_peer_runs_once(bench, tmp_path, monkeypatch):
    def interrupt(a):
        raise KeyboardInterrupt

    monkeypatch.setattr("daskblas.linalg.qr", interrupt)
    with pytest.raises(SystemExit, match="130"):
        bench("noclient-matmul", "noclient-qr", "--no-rates", "--repeats=2", "--patience=0")
    assert [name for _, name in runs(json.loads(saved(tmp_path).read_text()))] == [
        "daskblas",
        "dask",
        "daskblas",
    ]


def test_what_needs_minio_or_matplotlib_says_so(bench, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    status, out, err = bench("W2", "slow-qr")
    assert status == 0 and "skipped: W2, slow-qr: it needs minio" in out and "install matplotlib" in err


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("W9", "no case is named 'W9'"),
        ("--repeats=0", "--repeats must be"),
        ("--limit=0", "--limit must be"),
        ("--shrink=nan", "--shrink must be"),
        ("--contenders=dask,julia", "not 'julia'"),
        (f"--output={__file__}", "--output must be a folder"),
        (f"--data={__file__}/inputs", "--data must be a folder"),
        ("--memory=much", "--memory must be"),
        (f"--data=s3://key:{SECRET}@bucket", "credentials"),
    ],
)
def test_bad_input_is_refused_before_any_work(bench, tmp_path, argument, words):
    status, _, err = bench(argument)
    assert status == 1 and words in err and SECRET not in err and not (tmp_path / "out").exists()


def test_names_select_cases():
    assert [x.name for x in select(["W?"])] == [f"W{i}" for i in range(1, 9)]
    assert [x.name for x in select(["P?"])] == ["P1", "P2", "P3", "P4", "P5", "P6"]
    assert all(list(x.problem.ways) == ["daskblas"] for x in select(["P?-long"]))
    assert [x.name for x in select(["W1"])] == ["W1"]
    assert len(select(["zstd"])) == 6 and all(x.name.endswith("-qr") for x in select(["qr"]))
    for scenario, nbytes in (("100kB", 1e5), ("200MB", 2e8)):
        for case in select([scenario]):
            assert 8 * np.prod(case.problem.inputs[0].values().chunksize) == pytest.approx(nbytes, 0.01)


def test_explain_writes_nothing(bench, tmp_path):
    status, out, _ = bench(
        "noclient-matmul", "--explain", "--json", "--shrink=1", "--data", tmp_path / "data"
    )
    assert status == 0 and json.loads(out)["noclient-matmul"]["flops"] == 2 * 4096**3
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_inputs_are_kept_and_foreign_arrays_left_alone(tmp_path):
    source = gaussian((8, 8), (2, 2))
    url = source.write(str(tmp_path), None, "sharded")
    array, written = zarr.open_array(url), os.stat(f"{url}/c/0/0").st_mtime_ns
    assert (array.chunks, array.shards) == ((2, 2), (8, 8))
    assert source.write(str(tmp_path), None, "sharded") == url
    zarr.open_array(url).attrs.put({})
    with pytest.raises(OutputExistsError, match="not made by daskblas bench"):
        source.write(str(tmp_path), None, "sharded")
    assert os.stat(f"{url}/c/0/0").st_mtime_ns == written


def test_a_plot_states_the_ratio_and_its_spread():
    times = {"daskblas": [1, 2, 4], "dask": [5, 6, 8], "ram": [1]}
    samples = [Sample("W", who, 0, "seconds", x, "s", {"title": ""}) for who in times for x in times[who]]
    [axes] = plots.figure(Results(describe_process(), samples), ["W"]).axes
    labels = [text.get_text().strip() for text in axes.texts]
    assert labels == ["2.00 s", "6.00 s  3.00x (1.25-8.00) slower", "1.00 s  2.00x (1.00-4.00) faster"]


def test_the_proxy_counts_what_the_plan_says_behind_it(tmp_path, s3, monkeypatch):
    monkeypatch.setattr(testbed.Testbed, "_server", s3)
    case = all_cases(8)["slow-matmul"]
    case = replace(
        case, scenario=replace(case.scenario, workers=None), problem=all_cases(32)["200MB-matmul"].problem
    )
    with testbed.Testbed(str(tmp_path)) as bed, Trial(case, bed) as trial:
        figures = trial.run("daskblas")
    assert figures["store_bytes_read"] == pytest.approx(figures["planned_bytes_read"], 0.05)
    assert figures["transfer_seconds"] == pytest.approx(
        (figures["store_bytes_read"] + figures["store_bytes_written"]) / 100e6
    )


class _Echo(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def test_the_proxy_delays_each_request_and_shares_a_bandwidth_between_connections():
    """Only lower bounds, which no busy machine can break."""
    body, echoes = os.urandom(10**6), []

    def put(content, times=1):
        connection = HTTPConnection("127.0.0.1", proxy.port)
        for _ in range(times):
            connection.request("PUT", "/", content, {"Expect": "100-continue"})
            echoes.append(connection.getresponse().read())
        connection.close()

    with ThreadingHTTPServer(("127.0.0.1", 0), _Echo) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        with slow_proxy(server.server_port, 0.05, 10e6) as proxy:
            start = time.monotonic()
            put(b"x", times=3)
            middle = time.monotonic()
            threads = [threading.Thread(target=put, args=(body,)) for _ in range(4)]
            for step in (threading.Thread.start, threading.Thread.join):
                list(map(step, threads))
            end, counts = time.monotonic(), proxy.counters()
        server.shutdown()
    assert echoes == [b"x"] * 3 + [body] * 4
    assert middle - start >= 0.15 and end - middle >= 0.4
    assert counts == {"requests": 7, "down": pytest.approx(4e6, 0.001), "up": pytest.approx(4e6, 0.001)}


def test_the_proxy_hangs_up_quietly_when_the_server_is_gone(capfd):
    with slow_proxy(free_port(), 0, 10e6) as proxy:
        for _ in range(3):
            with socket.create_connection(("127.0.0.1", proxy.port), timeout=30) as connection:
                assert connection.recv(1) == b""
    assert capfd.readouterr().err == ""

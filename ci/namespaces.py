"""The client of `ci/namespaces`. Its argument is the scheduler; fsspec's settings name the S3 server."""

import os
import sys
import tempfile
import time

import dask
import fsspec
import numpy as np
from distributed import Client, get_task_stream

import daskblas
from daskblas.errors import StoreError

BUCKET = "s3://matrices"


def make_bucket():
    for attempts_left in reversed(range(60)):
        try:
            return fsspec.filesystem("s3").mkdir(BUCKET)
        except Exception:  # the server is still starting
            if not attempts_left:
                raise
            time.sleep(0.5)


def stored(name, array, chunks):
    daskblas.to_zarr(array, f"{BUCKET}/{name}", chunks=chunks)
    return daskblas.from_zarr(f"{BUCKET}/{name}")


def run(client, name, *results):
    """The values of `results`, by way of S3. Every worker must have had a part in them."""
    urls = [f"{BUCKET}/{name}-{i}" for i in range(len(results))]
    with get_task_stream(client) as stream:
        report = daskblas.to_zarr_many(dict(zip(urls, results, strict=True)))
    assert {task["worker"] for task in stream.data} == set(client.nthreads()), name
    print(f"{name}: {report.algorithm}; {report.tasks} tasks, {report.seconds:.1f} s", flush=True)
    return [daskblas.from_zarr(url).compute() for url in urls]


def relaxed(u, steps):
    u = u.copy()
    for _ in range(steps):
        u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4
    return u


def main(client):
    client.wait_for_workers(2, timeout=120)
    places = [*client.run(os.readlink, "/proc/self/ns/net").values(), os.readlink("/proc/self/ns/net")]
    assert len({*places, client.run_on_scheduler(os.readlink, "/proc/self/ns/net")}) == 4
    make_bucket()
    random = np.random.default_rng(0)
    a, tall = random.standard_normal((600, 600)), random.standard_normal((40_000, 24))
    x, y = stored("a", a, (100, 100)), stored("tall", tall, (2500, 24))

    with dask.config.set({"daskblas.memory": "3MB", "daskblas.scratch": f"{BUCKET}/scratch"}):
        [c] = run(client, "gemm", daskblas.matmul(x, x))
        np.testing.assert_allclose(c, a @ a, atol=1e-11)
        q, r = run(client, "tsqr", *daskblas.linalg.qr(y))
        np.testing.assert_allclose(q @ r, tall, atol=1e-12)
        np.testing.assert_allclose(q.T @ q, np.eye(24), atol=1e-13)
        [u] = run(client, "jacobi", daskblas.jacobi(x, 600))
        np.testing.assert_allclose(u, relaxed(a, 600), atol=1e-13)

    try:
        daskblas.to_zarr(daskblas.gram(y), f"{tempfile.gettempdir()}/unshared")
    except StoreError as error:
        assert "storage that every worker sees" in str(error), error
    else:
        raise AssertionError("an output on the client's own disk was not refused")
    print("ci/namespaces: passed")


if __name__ == "__main__":
    with Client(sys.argv[1], timeout=120) as client:
        main(client)

"""`daskblas demo`."""

from __future__ import annotations

import argparse
import json
import logging
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import dask
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import daskblas
from daskblas.cli.command import COMMON, Option, command, show
from daskblas.cluster.machine import scratch_root
from daskblas.core.summary import format_bytes, side_by_side
from daskblas.errors import DaskblasError, UsageError

_CHUNKS_PER_SIDE = 8


@command(*COMMON, Option("--size", "N", "the side of the matrices (4096)", type=int, default=4096))
def demo(args: argparse.Namespace) -> None:
    """Make two matrices on disk, multiply them out of core on an embedded cluster, and check the result."""
    n = args.size
    if n < 1:
        raise UsageError(f"--size must be at least 1, not {n}")
    memory = args.memory or max(n * n * 8 // 2, 100_000)  # half of one matrix

    def say(text: str) -> None:
        print(text, file=sys.stderr if args.json else sys.stdout, flush=True)

    Path(scratch_root()).mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="daskblas-demo-", dir=scratch_root()) as folder,
        nullcontext(args.scheduler) if args.scheduler else _local_cluster() as cluster,
        Client(cluster),
    ):
        say(f"Writing two {n} x {n} matrices of {format_bytes(n * n * 8)} each ...")
        random = da.random.default_rng(0)
        paths = [Path(folder, f"{name}.zarr") for name in "abc"]
        daskblas.to_zarr_many(
            {p: random.standard_normal((n, n), chunks=-(-n // _CHUNKS_PER_SIDE)) for p in paths[:2]}
        )
        a, b = map(daskblas.from_zarr, paths[:2])
        with dask.config.set({"daskblas.memory": memory}):
            c = daskblas.matmul(a, b)
            plan = daskblas.explain(c)
            if args.explain:
                return show(plan, args.json)
            say(f"Multiplying them with {format_bytes(plan.task_memory_bytes)} for each task ...")
            report = daskblas.to_zarr(c, paths[2])
        error = _error(a, b, daskblas.from_zarr(paths[2]))
    if not error <= 10 * n * np.finfo(float).eps:
        raise DaskblasError(f"the check failed: C x differs from A (B x) by {error:.1e}")
    figures = {"plan": plan.to_dict(), "report": report.to_dict(), "error": error}
    print(json.dumps(figures) if args.json else f"\n{side_by_side(plan, report)}\n")
    speed = report.flops / report.seconds / 1e9
    say(f"{speed:.0f} GFLOP/s. Check passed: C x equals A (B x) to {error:.1e}.")


def _local_cluster() -> LocalCluster:
    return LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        memory_limit="1GB",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=logging.CRITICAL,
    )


def _error(a: da.Array, b: da.Array, c: da.Array) -> float:
    """The relative difference of C·x and A·(B·x) for a random x, as `dask.array` computes them."""
    x = np.random.default_rng(1).standard_normal(b.shape[1])
    got, wanted = dask.compute(c @ x, a @ (b @ x))
    return float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))

"""What a third worker, ten times slower than the other two, does to a run.

Target: it lengthens the run by at most 10%, or by the time of one tile.
"""

from __future__ import annotations

import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import dask
import dask.array as da
from distributed import Client

import daskblas
from daskblas.bench import checks
from daskblas.bench.clusters import warm_up

from ._harness import REPEATS, SHRINK, Sample, Workload, check_product, cluster, interleaved, write_gaussian

SLOWER = 10
_SECONDS_AWAKE = 0.01


@contextmanager
def throttled(pid: int) -> Iterator[None]:
    """Let one of the benchmark's own workers run for a tenth of the time."""
    over = threading.Event()

    def throttle() -> None:
        while not over.wait(_SECONDS_AWAKE):
            os.kill(pid, signal.SIGSTOP)
            over.wait((SLOWER - 1) * _SECONDS_AWAKE)
            os.kill(pid, signal.SIGCONT)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def run(client: Client, write: Callable[[], daskblas.Report], with_slow_worker: bool) -> Sample:
    os.sync()
    if not with_slow_worker:
        report = write()
    else:
        usual = set(client.nthreads())
        client.cluster.scale(3)
        client.wait_for_workers(3)
        warm_up(client)
        [third] = client.run(os.getpid, workers=list(client.nthreads().keys() - usual)).values()
        with throttled(third):
            report = write()
        client.cluster.scale(2)  # it closes the newest
        while len(client.nthreads()) > 2:
            time.sleep(0.05)
    tile_seconds = sum(report.seconds_by_phase.values()) / report.tasks
    return {"seconds": report.seconds, "tile_seconds": tile_seconds, "retries": report.retries}


class SlowWorker(Workload):
    """W1, in the tiles that the workers' memory gives."""

    timeout = 1800
    memory: str | None = None
    params = (
        [
            "two.seconds",
            "two.tile_seconds",
            "three.seconds",
            "three.retries",
            "seconds: three / two",
            "three.share_of_allowance",
        ],
    )

    def setup_cache(self) -> dict[str, Sample]:
        return self.measure()

    def prepare(self, folder: str) -> None:
        for seed, name in enumerate("ab"):
            write_gaussian(f"{folder}/{name}", (8192 // SHRINK,) * 2, max(32, 1024 // SHRINK), seed)

    def results(self, folder: str) -> list[da.Array]:
        return [daskblas.matmul(*(daskblas.from_zarr(f"{folder}/{name}") for name in "ab"))]

    def check(self, folder: str) -> None:
        check_product(*(da.from_zarr(f"{folder}/{name}") for name in ("a", "b", "out-0")))

    def measure(self, repeats: int = REPEATS) -> dict[str, Sample]:
        with tempfile.TemporaryDirectory() as folder, cluster() as client:
            self.prepare(folder)

            def write() -> daskblas.Report:
                with dask.config.set({"daskblas.memory": self.memory}):
                    outputs = {f"{folder}/out-{i}": x for i, x in enumerate(self.results(folder))}
                    return daskblas.to_zarr_many(outputs, overwrite=True)

            found = interleaved(
                {"two": partial(run, client, write, False), "three": partial(run, client, write, True)},
                repeats,
            )
            self.check(folder)
        two, three = found["two"], found["three"]
        allowance = max(0.1 * two["seconds"], two["tile_seconds"])
        three["share_of_allowance"] = (three["seconds"] - two["seconds"]) / allowance
        return found


class SlowWorkerSmallTiles(SlowWorker):
    """W1 in many tiles, which makes the allowance small."""

    memory = "80MB"

    def setup_cache(self) -> dict[str, Sample]:
        return self.measure()


class SlowWorkerQR(SlowWorker):
    """W4: two passes, with a tree between them."""

    def setup_cache(self) -> dict[str, Sample]:
        return self.measure()

    def prepare(self, folder: str) -> None:
        write_gaussian(f"{folder}/a", (2**21 // SHRINK, 128), (32768 // SHRINK, 128), 0)

    def results(self, folder: str) -> list[da.Array]:
        return list(daskblas.linalg.qr(daskblas.from_zarr(f"{folder}/a")))

    def check(self, folder: str) -> None:
        a, q, r = (da.from_zarr(f"{folder}/{name}") for name in ("a", "out-0", "out-1"))
        checks.qr(a)(q, r)

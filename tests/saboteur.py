"""Clusters whose workers die, hang or find the disk full at a chosen point of a run."""

import errno
import fcntl
import json
import os
import signal
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import dask
from dask.utils import key_split
from distributed import Client, WorkerPlugin
from distributed.nanny import WorkerProcess

import daskblas
from daskblas.core.meter import Meter
from tests.conftest import local_cluster
from tests.helpers import budget, load, store, values
from tests.stencil_reference import forced

_PHASES = {"bytes_read": "read", "flops": "kernel", "seconds_kernel": "kernel", "bytes_written": "write"}


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


class Saboteur(WorkerPlugin):
    """Notes each step of each task in a folder, and carries out the order that lies there.

    A step is named by its kind of task and its phase, such as "gemm read".
    """

    def __init__(self, folder):
        self.folder = folder

    def setup(self, worker):
        self.worker, add, write = worker, Meter.add, Path.write_bytes

        def adding(meter, **amounts):
            add(meter, **amounts)
            for phase in {_PHASES[name] for name in amounts if name in _PHASES}:
                for task in list(worker.state.executing):
                    self.step(task.key, phase)

        def writing(path, data):
            if (self.folder / "full").exists():
                write(path, data[: len(data) // 2])
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return write(path, data)

        Meter.add, Path.write_bytes = adding, writing

    def transition(self, key, start, finish, **_):
        if finish == "executing":
            self.step(key, "start")

    def step(self, key, phase):
        name = f"{key_split(key)} {phase}"
        with open(self.folder / "steps" / name, "ab", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(f"{self.worker.address:40}".encode())
            number = file.tell() // 40
        with suppress(FileNotFoundError):
            order = json.loads((self.folder / "order").read_text())
            if not name.endswith(order["step"]):
                return
            if number in order.get("die", ()):
                os.kill(os.getpid(), signal.SIGKILL)
            if order.get("hang") == self.worker.address:
                until(lambda: not (self.folder / "order").exists())
            if order.get("fill") == number:
                (self.folder / "full").touch()

    def order(self, **order):
        """Forgets the steps so far."""
        for file in (self.folder / "steps").iterdir():
            file.unlink()
        (self.folder / "next").write_text(json.dumps(order))
        (self.folder / "next").replace(self.folder / "order")

    def relent(self):
        for name in ("order", "full"):
            (self.folder / name).unlink(missing_ok=True)

    def steps(self, worker=""):
        """How often each step was taken."""
        files = (self.folder / "steps").iterdir()
        return +Counter({f.name: sum(worker in ("", word) for word in f.read_text().split()) for f in files})


@contextmanager
def sabotaged_cluster(folder, **options):
    (folder / "steps").mkdir()
    with (
        # Else, 15 seconds after a death, the cluster closes that nanny if its worker is just dead again.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        # In distributed 2026.7, a nanny can never be closed if its worker died and was restarted between
        # two of its looks for the news that it had started.
        patch.object(WorkerProcess, "_init_msg_interval", 0.001),
        local_cluster(**options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        client.register_plugin(saboteur := Saboteur(folder))
        try:
            yield cluster, saboteur
        finally:
            saboteur.relent()


def _product(path):
    x = store(path, values((96, 96)), (16, 16))
    return budget("40kB"), lambda: [daskblas.matmul(x, x)]


def _split_product(path):
    x = store(path, values((4096, 16)), (256, 16))
    return budget("200kB", workers=4), lambda: [daskblas.matmul(x.T, x + 1)]


def _qr(path):
    x = store(path, values((4096, 8)), (256, 8))
    return budget("200kB"), lambda: daskblas.linalg.qr(x)


def _jacobi(resident):
    def make(path):
        u = store(path, values((60, 60)), (30, 30))
        return forced((2, resident, 2)), lambda: [daskblas.jacobi(u, 6)]

    return make


ROUTINES = {
    "gemm": _product,
    "split gemm": _split_product,
    "tsqr": _qr,
    "jacobi": _jacobi(True),
    "jacobi through scratch": _jacobi(False),
}


@contextmanager
def routine(name, folder):
    """Gives a function that runs it anew, and one that says if the outputs equal those of a run alone."""
    settings, build = ROUTINES[name](folder / "input")

    def run(place="out"):
        results = {folder / place / str(i): x for i, x in enumerate(build())}
        return daskblas.to_zarr_many(results, overwrite=True)

    def is_same():
        names = os.listdir(folder / "alone")
        return all(
            abs(
                daskblas.from_zarr(folder / "out" / i).compute(scheduler="sync") - load(folder / "alone" / i)
            ).max()
            < 1e-11
            for i in names
        )

    with settings, dask.config.set({"daskblas.scratch": str(folder / "scratch")}):
        with dask.config.set(scheduler="sync"):
            run("alone")
        yield run, is_same

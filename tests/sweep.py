"""A seeded fault at a random point of each routine, and then a rerun. `ci/faults` runs 500 seeds."""

import faulthandler
import itertools
import logging
import random
import shutil
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import dask
import fsspec
import numpy as np
import scipy.linalg
from distributed import Client

import daskblas
from daskblas import linalg
from daskblas.bench.servers import BUCKET, s3_server
from daskblas.errors import DaskblasError
from daskblas.storage.locate import locate
from tests.conftest import forking
from tests.engine.test_scratch import DAMAGES
from tests.helpers import budget, store, values
from tests.proxy import proxy_to, retrying_at_once
from tests.saboteur import sabotaged_cluster, until
from tests.stencil_reference import forced

SECONDS_HUNG = 60
A, TALL, SMALL = values((48, 48)), values((2048, 8)), values((16, 16))
DEFINITE, SYMMETRIC = A @ A.T + 48 * np.eye(48), SMALL + SMALL.T


def _signed_qr(a):
    q, r = np.linalg.qr(a)
    return q * np.sign(r.diagonal()), r * np.sign(r.diagonal())[:, None]


def _relaxed(u, steps):
    u = u.copy()
    for _ in range(steps):
        u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4
    return u


def _same(*results):
    return results


# The input, the budget, the results, a function of those, and what that must give.
ROUTINES = {
    "matmul": (A, "20kB", lambda x: [daskblas.matmul(x, x)], _same, [A @ A]),
    "staged": (A, "20kB", lambda x: [daskblas.matmul(x.map_blocks(np.copy), x)], _same, [A @ A]),
    "gram": (TALL, "60kB", lambda x: [daskblas.gram(x - x.mean(0))], _same, [2047 * np.cov(TALL.T)]),
    "tsqr": (TALL, "200kB", linalg.qr, _same, _signed_qr(TALL)),
    "svd": (TALL, "200kB", linalg.svd, lambda u, s, vh: [u * s @ vh], [TALL]),
    "svd_compressed": (
        TALL,
        "400kB",
        partial(linalg.svd_compressed, k=8, n_power_iter=1, seed=0),
        lambda u, s, vh: [u * s @ vh],
        [TALL],
    ),
    "lstsq": (
        TALL,
        "200kB",
        lambda x: linalg.lstsq(x[:, 1:], x[:, 0])[:1],
        _same,
        np.linalg.lstsq(TALL[:, 1:], TALL[:, 0])[:1],
    ),
    "cholesky": (DEFINITE, "26kB", lambda x: [linalg.cholesky(x)], _same, [scipy.linalg.cholesky(DEFINITE)]),
    "solve pos": (
        DEFINITE,
        "26kB",
        lambda x: [linalg.solve(x, A[0], assume_a="pos")],
        _same,
        [np.linalg.solve(DEFINITE, A[0])],
    ),
    "lu by columns": (A, "50kB", linalg.lu, lambda p, lower, upper: [p @ lower @ upper], [A]),
    "lu in bands": (A, "28kB", linalg.lu, lambda p, lower, upper: [p @ lower @ upper], [A]),
    "inv": (A, "50kB", lambda x: [linalg.inv(x)], _same, [np.linalg.inv(A)]),
    "tiled qr": (A, "40kB", linalg.qr, _same, _signed_qr(A)),
    "tiled svd": (A, "48kB", linalg.svd, lambda u, s, vh: [u * s @ vh, u.T @ u], [A, np.eye(48)]),
    "block jacobi": (
        SMALL,
        "29kB",
        lambda x: [linalg.svdvals(x, method="jacobi")],
        _same,
        [np.linalg.svdvals(SMALL)],
    ),
    "tiled eigh": (
        DEFINITE,
        "48kB",
        lambda x: linalg.eigh(x[:48, :48]),
        lambda w, v: [w, v * w @ v.T],
        [np.linalg.eigvalsh(DEFINITE), DEFINITE],
    ),
    "jacobi": (A, None, lambda x: [daskblas.jacobi(x, 6)], _same, [_relaxed(A, 6)]),
    "poisson": (A[:16, :16], None, None, lambda u: [_relaxed(u, 1) - u], [np.zeros((16, 16))]),
}
FAULTS = (
    "kill a worker",
    "kill both workers",
    "kill the client",
    "damage",
    "kill the client and damage",
    "fail a request",
)


def write(name, source, place, options=None):
    """With its scratch and its outputs in `place`."""
    _, memory, build, _, _ = ROUTINES[name]
    with (
        budget(memory),
        dask.config.set({"daskblas.scratch": f"{place}/scratch"}),
        mock.patch.dict(fsspec.config.conf, s3=options or {}),
        forced((2, False, 2)) if name == "jacobi" else ExitStack(),
    ):
        x = daskblas.from_zarr(source)
        if name == "poisson":
            results = [
                daskblas.solve_poisson(x, rtol=1e-11, check_every=40, checkpoint=f"{place}/checkpoint").x
            ]
        else:
            results = build(x)
        daskblas.to_zarr_many({f"{place}/{i}": result for i, result in enumerate(results)})
    return len(results)


def write_as_a_client(address, *args):
    with Client(address):
        write(*args)


def _until_none(what, find, seconds):
    with suppress(AssertionError):
        return until(lambda: not find(), seconds)
    left = sorted(find(), key=str)
    raise AssertionError(f"{what}: {len(left)} left {seconds} s after the rerun, such as {left[:8]}")


class Sweep:
    def __init__(self, folder, cluster, saboteur, s3, proxy):
        self.folder, self.cluster, self.saboteur, self.s3, self.proxy = folder, cluster, saboteur, s3, proxy
        self.steps, self.requests = {}, {}

    def source(self, name):
        if not (path := self.folder / name).exists():
            a = ROUTINES[name][0]
            store(path, a, (256, 8) if a is TALL else (16, 16))
            self.saboteur.order(step="none")
            write(name, path, self.folder / f"{name} alone")
            self.steps[name] = self.saboteur.steps()
        return path

    def run(self, seed):
        """The routine, the fault, and how the first attempt ended. Raises unless the last one ends right."""
        name, fault = list(ROUTINES)[seed % len(ROUTINES)], FAULTS[seed % len(FAULTS)]
        source, self.random = self.source(name), random.Random(seed)
        on_s3 = fault == "fail a request"
        place = f"s3://{BUCKET}/sweep-{self.folder.name}-{seed}" if on_s3 else str(self.folder / str(seed))
        options = self.proxy.options if on_s3 else None
        job = name, source, place, options
        self.saboteur.order(step="none")
        try:
            outcome = self._attempt(fault, job)
        except DaskblasError as error:
            outcome = f"a {type(error).__name__}"
        finally:
            self.saboteur.relent()
            self.proxy.fault = lambda method, path: None
        if outcome == "right":
            self._check(job, len(list(filter(str.isdigit, locate(place, None, options).names()))))
        self._check(job, write(*job))
        workers, scratch = self.cluster.scheduler.workers, locate(f"{place}/scratch", None, options)
        _until_none("tasks", lambda: [x.key for w in workers.values() for x in w.processing], SECONDS_HUNG)
        _until_none(f"scratch (first attempt: {outcome})", scratch.listing, 5)
        shutil.rmtree(self.folder / str(seed), ignore_errors=True)
        return name, fault, outcome

    def _check(self, job, count):
        name, _, place, options = job
        *_, function, wanted = ROUTINES[name]
        found = [
            daskblas.from_zarr(f"{place}/{i}", None, options).compute(scheduler="sync") for i in range(count)
        ]
        for got, right in zip(function(*found), wanted, strict=True):
            np.testing.assert_allclose(got, right, rtol=0, atol=1e-9 * max(1, np.abs(right).max()))

    def _attempt(self, fault, job):
        steps, rng = self.steps[job[0]], self.random
        point = rng.randrange(steps.total())

        def is_reached():
            return self.saboteur.steps().total() >= point

        if fault in ("kill a worker", "kill both workers"):
            step = rng.choices(sorted(steps), [steps[x] for x in sorted(steps)])[0]
            first = rng.randint(1, steps[step])
            self.saboteur.order(step=step, die=[first, first + 1][: 1 + ("both" in fault)])
        elif fault == "fail a request":
            numbers, first = itertools.count(), rng.randrange(10 + steps.total() // 3)
            how, length = rng.choice([403, 500, 503, "reset", "truncate"]), rng.choice([1, 3, 40])
            self.proxy.fault = lambda *_: how if first <= next(numbers) < first + length else None
        elif "client" in fault:
            with forking() as context:
                process = context.Process(
                    target=write_as_a_client, args=(self.cluster.scheduler_address, *job)
                )
                process.start()
            until(lambda: is_reached() or not process.is_alive(), SECONDS_HUNG)
            process.kill()
            process.join()
            if "damage" in fault:
                self._damage(job[2])
            return "killed"
        with self._damaging(is_reached, job[2]) if fault == "damage" else ExitStack():
            write(*job)
        return "right"

    @contextmanager
    def _damaging(self, is_reached, place):
        ended = threading.Event()

        def damage():
            until(lambda: ended.is_set() or is_reached())
            self._damage(place)

        (thread := threading.Thread(target=damage)).start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _damage(self, place):
        with suppress(FileNotFoundError):
            files = sorted(x for x in Path(place, "scratch").glob("*/*") if x.is_file() and x.stat().st_size)
            for path in self.random.sample(files, min(len(files), self.random.choice([1, 1, 5]))):
                DAMAGES[self.random.choice(sorted(DAMAGES))](path)


@contextmanager
def sweeping(folder, cluster, saboteur, s3):
    with Client(cluster) as client, proxy_to(s3) as proxy, retrying_at_once(client):
        sweep = Sweep(folder, cluster, saboteur, s3, proxy)

        def run(seed):
            client.wait_for_workers(2, timeout=SECONDS_HUNG)
            return sweep.run(seed)

        yield run


def main(first, stop):

    counts, slowest = Counter(), (0, None)
    logging.disable()
    warnings.simplefilter("ignore")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        s3 = stack.enter_context(s3_server(str(folder / "s3")))
        run = stack.enter_context(sweeping(folder, *stack.enter_context(sabotaged_cluster(folder)), s3))
        for seed in range(first, stop):
            start = time.monotonic()
            faulthandler.dump_traceback_later(SECONDS_HUNG)
            try:
                _, fault, outcome = run(seed)
            except Exception as error:
                fault, outcome = (
                    "FAILED",
                    f"seed {seed}, {list(ROUTINES)[seed % len(ROUTINES)]}, {FAULTS[seed % len(FAULTS)]}",
                )
                print(outcome, repr(error), flush=True)
            counts[fault, outcome] += 1
            slowest = max(slowest, (time.monotonic() - start, seed))
        faulthandler.cancel_dump_traceback_later()
    for (fault, outcome), count in sorted(counts.items()):
        print(f"{count:4}  {fault}: {outcome}")
    print(f"the slowest was seed {slowest[1]}, with {slowest[0]:.1f} s")
    return any(fault == "FAILED" for fault, _ in counts) or slowest[0] > SECONDS_HUNG


if __name__ == "__main__":
    from tests import sweep  # under the name by which other processes find its functions

    sys.exit(sweep.main(*map(int, sys.argv[1:])))

"""From `daskblas.bench` to asv. A class measures in `setup_cache`, and its benchmarks report the figures."""

from __future__ import annotations

import math
import os
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distributed import Client

import daskblas
from daskblas.bench import checks, trial
from daskblas.bench.cases import all_cases
from daskblas.bench.clusters import Workers, counting
from daskblas.bench.inputs import gaussian
from daskblas.bench.rounds import Rounds
from daskblas.bench.samples import Results

try:
    from daskblas.bench.testbed import Testbed
except ImportError:  # asv also runs these files against older commits
    from daskblas.bench.venue import Venue as Testbed

SHRINK = int(os.environ.get("DASKBLAS_BENCH_SHRINK", "1"))
"""Every length is divided by this, for a quick check that the benchmarks run."""
REPEATS = int(os.environ.get("DASKBLAS_BENCH_REPEATS", "3"))
CONTENDERS = os.environ.get("DASKBLAS_BENCH_CONTENDERS", "daskblas,plain,dask,ram,cubed").split(",")
CASES = all_cases(SHRINK)

Sample = dict[str, float]
_open: list[Testbed] = []


@contextmanager
def testbed() -> Iterator[Testbed]:
    """The one that is open, so that its cluster serves again, or else a new one."""
    if _open:
        yield _open[0]
        return
    with Testbed(os.environ.get("DASKBLAS_BENCH_DATA")) as new:
        _open.append(new)
        try:
            yield new
        finally:
            _open.clear()


@contextmanager
def cluster() -> Iterator[Client]:
    with testbed() as here:
        yield here.client(Workers())


def measure(names: Sequence[str], contenders: Sequence[str], repeats: int = REPEATS) -> Results:
    results = Results({})
    with testbed() as here:
        for name in filter(CASES.__contains__, names):  # an older commit has fewer
            if wanted := [x for x in contenders if x in CONTENDERS and x in CASES[name].contenders]:
                Rounds(here, results, Path(), repeats, contenders=wanted, with_rates=False).measure(
                    CASES[name]
                )
    return results


def _in(unit: str) -> Callable[[Any], Any]:
    def mark(benchmark: Any) -> Any:
        benchmark.unit = unit
        return benchmark

    return mark


def median(results: Results, case: str, contender: str, *metrics: str) -> float:
    """Of the first metric that was measured. asv shows NaN as not available."""
    for note in results.notes:
        if note[:3] == (case, contender, "failed"):
            raise RuntimeError(note.reason)
    found = (results.values(case, metric).get(contender) for metric in metrics)
    return next((statistics.median(values) for values in found if values), math.nan)


class Tracked(ABC):
    """The figures of some cases. asv tells caches apart by their source line, so each class has its own."""

    param_names = ("case", "contender")

    @abstractmethod
    def setup_cache(self) -> Results: ...

    @_in("seconds")
    def track_time(self, results: Results, *which: str) -> float:
        return median(results, *which, "seconds")

    @_in("daskblas / contender")
    def track_time_ratio(self, results: Results, case: str, contender: str) -> float:
        ours, theirs = (median(results, case, x, "seconds") for x in ("daskblas", contender))
        return math.nan if contender == "daskblas" else ours / theirs

    @_in("seconds")
    def track_build_time(self, results: Results, *which: str) -> float:
        return median(results, *which, "build_seconds")

    @_in("bytes")
    def track_peak_memory(self, results: Results, *which: str) -> float:
        return median(results, *which, "peak_bytes")

    @_in("bytes")
    def track_bytes_read(self, results: Results, *which: str) -> float:
        return median(results, *which, "store_bytes_read", "bytes_read", "file_bytes_read")

    @_in("bytes")
    def track_bytes_between_workers(self, results: Results, *which: str) -> float:
        return median(results, *which, "bytes_between_workers")

    @_in("bytes")
    def track_bytes_spilled(self, results: Results, *which: str) -> float:
        return median(results, *which, "spilled_bytes")

    @_in("requests")
    def track_requests(self, results: Results, *which: str) -> float:
        return median(results, *which, "store_requests", "requests", "planned_requests")

    @_in("tasks")
    def track_tasks(self, results: Results, *which: str) -> float:
        return median(results, *which, "tasks")


class Workload(ABC):
    """For a benchmark with figures of its own, which `params` lists."""

    param_names = ("figure",)

    @abstractmethod
    def setup_cache(self) -> dict[str, Sample]:
        """{contender: {figure: value}}, or nothing if it cannot run here."""

    def setup(self, results: dict[str, Sample], figure: str) -> None:
        if not results:
            raise NotImplementedError  # asv skips the benchmark

    @_in("as named")
    def track_figure(self, results: dict[str, Sample], figure: str) -> float:
        """A figure is "contender.name", or the ratio "name: contender / contender"."""
        if ": " in figure:
            name, pair = figure.split(": ")
            top, bottom = pair.split(" / ")
            return results[top][name] / results[bottom][name]
        contender, name = figure.rsplit(".", 1)
        return results[contender][name]


def write_gaussian(url: str, shape: tuple[int, ...], chunks: Any, seed: int, **options: Any) -> None:
    daskblas.to_zarr(gaussian(shape, chunks, seed).values(), url, **options)


def check_product(a: Any, b: Any, c: Any) -> None:
    checks.product(a, b)(c)


def timed(work: Callable[[], Any]) -> Sample:
    return {"seconds": trial.timed(work)[0]}


def on_cluster(work: Callable[[], Any], prepare: Callable[[], Any] | None = None) -> Sample:
    """Time `work`, and see what the workers went through. Each first calls `prepare`."""
    with cluster() as client:
        if prepare is not None:
            client.run(prepare)
        with counting(client) as counts:
            sample = timed(work)
    return sample | counts


def interleaved(contenders: Mapping[str, Callable[[], Sample]], repeats: int = REPEATS) -> dict[str, Sample]:
    """Run the contenders in turn, several times. The median of the seconds, and the worst of the rest."""
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(repeats)]
    return {
        name: {
            figure: (statistics.median if figure == "seconds" else max)(r[name][figure] for r in rounds)
            for figure in rounds[0][name]
        }
        for name in contenders
    }

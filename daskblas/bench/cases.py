"""The cases by name: the workloads W1 to W8, the whole jobs, and every routine in every scenario."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from daskblas.bench import jobs, problems
from daskblas.bench.clusters import Workers
from daskblas.bench.inputs import Encoding
from daskblas.bench.problems import Axis, Problem
from daskblas.errors import UsageError

CONTENDERS = ("daskblas", "dask", "ram", "cubed", "plain")
OURS = ("daskblas", "plain")
"""The contenders that are no peers."""
DEFAULT = ("rates", "disk", "s3-matmul", "memory-matmul")
SLOW_LATENCY_SECONDS, SLOW_BYTES_PER_SECOND = 0.030, 100e6


@dataclass(frozen=True)
class Scenario:
    """The conditions under which a case runs: its store, the encoding of its inputs, and its workers.

    `store` is where the inputs are and the results go; "place" is the folder or bucket that `--data` names.
    """

    title: str
    store: Literal["place", "s3", "slow", "cluster", "memory"] = "place"
    encoding: Encoding = "raw"
    workers: Workers | None = Workers()  # noqa: RUF009  (it is frozen)


@dataclass(frozen=True)
class Case:
    name: str
    problem: Problem
    scenario: Scenario
    contenders: tuple[str, ...]
    """Those that run unless others are asked for."""

    @property
    def title(self) -> str:
        where = "from zarr" if self.scenario is DISK and not self.problem.is_stored else self.scenario.title
        return f"{self.problem.title}; {where}"


@dataclass(frozen=True)
class _Sizes:
    """Of each routine in a scenario: such that a run takes a few seconds on two cores."""

    matmul: tuple[Axis, Axis, Axis] = ((4096, 1024),) * 3
    tall: Axis = (2**18, 2**15)
    columns: int = 128
    cholesky: Axis = (6144, 1024)
    solve: Axis = (4096, 1024)
    grid: tuple[Axis, Axis] = ((4096, 1024),) * 2


def _square(n: int, chunk: int, cholesky: int, tall: Axis, columns: int = 128) -> _Sizes:
    side = (n, chunk)
    return _Sizes((side, side, side), tall, columns, (cholesky, chunk), side, (side, side))


DISK = Scenario("zarr to zarr")
_JOB = Scenario("result to zarr")
_S3 = Scenario("on MinIO", "s3")
_SLOW = Scenario("on MinIO behind 30 ms and 100 MB/s for each process", "slow")
_ONE, _TWO = (5000, 5000), (10_000, 5000)
_LARGE = _Sizes((_ONE, _TWO, _ONE), (390_624, 195_312), 128, _TWO, _TWO, (_TWO, _ONE))
_ODD = _Sizes(
    matmul=((4099, 1000), (3001, 700), (5003, 1100)),
    tall=(300_007, 30_011),
    columns=101,
    cholesky=(6013, 859),  # dask.array factors only what has equal chunks
    solve=(4095, 819),
    grid=((4099, 1000), (3001, 700)),
)
_IN_MEMORY = _square(2000, 500, 2000, (32_000, 8000))
_SCENARIOS = {
    "disk": (DISK, _Sizes()),
    "s3": (_S3, _Sizes()),
    "slow": (_SLOW, _Sizes(matmul=((8192, 1024),) * 3)),
    "zstd": (Scenario("zstd input", encoding="zstd"), _Sizes()),
    "sharded": (
        Scenario("zstd input in shards", encoding="sharded"),
        _square(4096, 512, 6144, (2**18, 2**13)),
    ),
    "100kB": (Scenario("chunks of 100 kB"), _square(1792, 112, 2240, (98_000, 196), columns=64)),
    "odd": (Scenario("odd sizes"), _ODD),
    "persisted": (Scenario("inputs and results persisted in the cluster", "cluster"), _Sizes()),
    "client": (Scenario("from memory to memory, with a client", "memory"), _IN_MEMORY),
    "200MB": (Scenario("chunks of 200 MB, workers of 4 GB", workers=Workers(memory=4 * 10**9)), _LARGE),
    "threads": (Scenario("one worker with two threads", workers=Workers(1, 2, 2 * 10**9)), _Sizes()),
    "noclient": (Scenario("no client", workers=None), _Sizes()),
    "memory": (Scenario("from memory to memory, no client", "memory", workers=None), _IN_MEMORY),
}


@dataclass(frozen=True)
class _Shrink:
    """Shortens the chunks and keeps their number, until they are tiny. Then it takes fewer, down to two."""

    factor: float

    def __call__(self, axis: Axis, power: int = 1, least: int = 32) -> Axis:
        length, chunk = (x / self.factor**power for x in axis)
        new_chunk = max(least, round(chunk))
        count = max(length / max(least, chunk), min(2.3, length / chunk))
        return round((count if axis[0] % axis[1] else round(count)) * new_chunk), new_chunk

    def tall(self, rows: Axis, columns: int) -> tuple[Axis, int]:
        return self(rows, power=2, least=columns), columns

    def few(self, axis: Axis, least: int = 32, count: int = 2) -> Axis:
        """For expressions with many tasks a chunk: only `count` chunks, once they are tiny."""
        return (count * least, least) if axis[1] / self.factor < least else self(axis, least=least)

    def steps(self, steps: int) -> int:
        return max(2, round(steps / self.factor))


def _routines(sizes: _Sizes, shrink: _Shrink) -> dict[str, Problem]:
    tall = shrink.tall(sizes.tall, sizes.columns)
    return {
        "matmul": problems.matmul(*map(shrink, sizes.matmul)),
        "qr": problems.qr(*tall),
        "lstsq": problems.lstsq(*tall),
        "cholesky": problems.cholesky(shrink(sizes.cholesky)),
        "solve": problems.solve(shrink(sizes.solve)),
        "jacobi": problems.jacobi(shrink(sizes.grid[0]), shrink(sizes.grid[1]), shrink.steps(60)),
    }


def _workloads(shrink: _Shrink) -> list[Case]:
    def side(n: int) -> Axis:
        return shrink((n, 1024))

    def case(name: str, problem: Problem, contenders: Sequence[str] = CONTENDERS) -> Case:
        return Case(name, problem, DISK, tuple(x for x in contenders if x in problem.ways))

    n, steps, alone = side(8192), shrink.steps(200), ["daskblas"]
    tall, taller = (shrink.tall((rows, 32768), 128) for rows in (2**21, 10 * 2**21))
    genotypes = side(4096), shrink((65536, 4096))
    return [
        case("W1", problems.matmul(n, n, n)),
        replace(case("W2", problems.matmul(n, n, n), ["daskblas", "dask"]), scenario=_S3),
        case("W3", problems.kinship(*genotypes)),
        case("W4", problems.qr(*tall)),
        case("W5", problems.lstsq(*tall)),
        case("W6", problems.jacobi(n, n, steps, dask_chunks=2 * n[1])),  # the quickest from 512 to 2048
        case("W7", problems.cholesky(side(12288))),
        case("W8", problems.solve(n)),
        case("W1-deep", problems.matmul(n, side(81920), n), alone),
        case("W3-lazy", problems.kinship(*genotypes, lazy_means=True)),
        case("W4-hard", problems.qr(*tall, hard=True), ["daskblas", "dask"]),
        case("W4-long", problems.qr(*taller), alone),
        case("W5-long", problems.lstsq(*taller), alone),
        case("W6-large", problems.jacobi(side(25_000), side(25_000), steps), alone),
        case("W6-stepwise", problems.jacobi(n, n, shrink.steps(10), stepwise=True)),
        case("W7-mixed", problems.mixed_solve(side(12288), definite=True)),
        case("W8-mixed", problems.mixed_solve(n, definite=False)),
        case("W7-large", problems.cholesky(side(24576)), alone),
    ]


def _jobs(shrink: _Shrink) -> list[Case]:
    def case(name: str, problem: Problem) -> Case:
        return Case(name, problem, _JOB, tuple(problem.ways))

    def alone(name: str, problem: Problem) -> Case:
        return case(name, replace(problem, ways={"daskblas": problem.ways["daskblas"]}))

    def side(n: int) -> Axis:
        return shrink.few((n, 1024))

    def variants(n: int) -> Axis:
        return shrink.few((n, 4096), least=128)

    def field(latitudes: int) -> tuple[Axis, Axis, Axis]:
        """xarray makes a block of each month of each chunk, so a tiny map is a single chunk."""
        rows, columns = shrink.few((latitudes, 90), 8, count=1), shrink.few((1080, 270), 24, count=1)
        return shrink.few((600, 120), least=12), rows, columns

    files, more_files = (shrink.tall((rows, 2**17), 128)[0] for rows in (2**21, 10 * 2**21))
    return [
        case("P1", jobs.kinship(variants(65536), side(4096))),
        case("P2", jobs.eofs(*field(720))),
        case("P3", jobs.regression(files, 127)),
        case("P4", jobs.kriging(side(12288))),
        case("P5", jobs.teleconnections(side(4096), shrink.few((64, 32), 4), shrink.few((96, 48), 6))),
        case("P6", jobs.chain(side(6144))),
        case("P2-lazy", jobs.eofs(*field(720), lazy_means=True)),
        case("P4-formula", jobs.kriging(side(12288), formula=True)),
        alone("P1-long", jobs.kinship(variants(655_360), side(4096))),
        alone("P2-long", jobs.eofs(*field(7200))),
        alone("P3-long", jobs.regression(more_files, 127)),
        alone("P4-long", jobs.kriging(side(38 * 1024))),
        alone("P6-long", jobs.chain(side(19 * 1024))),
    ]


def all_cases(shrink: float = 1) -> dict[str, Case]:
    """With every length divided by `shrink`. Those that share a cluster are neighbours."""
    cases = _workloads(_Shrink(shrink)) + _jobs(_Shrink(shrink))
    for prefix, (scenario, sizes) in _SCENARIOS.items():
        wanted = {"disk": CONTENDERS, "slow": CONTENDERS[:3]}.get(prefix, CONTENDERS[:2])
        for routine, problem in _routines(sizes, _Shrink(shrink)).items():
            contenders = tuple(x for x in wanted if x in problem.ways)
            cases.append(Case(f"{prefix}-{routine}", problem, scenario, contenders))
    return {case.name: case for case in cases}


def describe_names() -> str:
    workloads = ", ".join(case.name for case in _workloads(_Shrink(1)) + _jobs(_Shrink(1)))
    return (
        f"rates, scaling, a workload ({workloads}), a setting ({', '.join(_SCENARIOS)}), a routine "
        f"({', '.join(_routines(_Sizes(), _Shrink(1)))}), SETTING-ROUTINE, or a pattern such as 'W?'"
    )


def select(names: Sequence[str], shrink: float = 1) -> list[Case]:
    cases, chosen = all_cases(shrink), set()
    for name in names:
        matches = (fnmatch.filter(cases, pattern) for pattern in (name, f"{name}-*", f"*-{name}"))
        if not (found := set(next(filter(None, matches), []))):
            raise UsageError(f"no case is named {name!r}: give {describe_names()}")
        chosen |= found
    return [case for name, case in cases.items() if name in chosen]

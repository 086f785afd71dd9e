"""A model of large clusters: real plans of arrays that are only metadata, timed with measured rates."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import dask
import zarr

import daskblas
from daskblas.core.grid import Shape
from daskblas.core.rates import Rates
from daskblas.core.summary import format_bytes, with_prefix

_WORKERS = (10, 100, 1000, 10_000)
_TASK_MEMORY = 8 * 10**9
_S3_READS_PER_SECOND, _S3_WRITES_PER_SECOND = 5500, 3500  # what Amazon states for one prefix


class _Problem(NamedTuple):
    title: str
    shapes: list[Shape]
    chunks: Shape
    build: Callable[..., Sequence[Any]]


class Row(NamedTuple):
    problem: str
    workers: int
    tasks: int
    bytes_read: int
    lower_bound_bytes: int
    requests_per_second: float
    bytes_per_second: float
    """Read and written."""
    seconds: float
    efficiency: float
    """The time of one worker, over that of these times their number."""
    held_by_requests: bool


def _problems(shrink: float) -> list[_Problem]:
    def length(n: int) -> int:
        return max(1, round(n / shrink))

    side, rows, grid = length(2**20), length(2**30), length(2**19)
    return [
        _Problem(
            f"product of two {side:,}² matrices",
            [(side, side)] * 2,
            (4096, 4096),
            lambda a, b: [daskblas.matmul(a, b)],
        ),
        _Problem(f"Q and R of {rows:,} × 256", [(rows, 256)], (65536, 256), daskblas.linalg.qr),
        _Problem(
            f"1000 Jacobi steps on {grid:,}²",
            [(grid, grid)],
            (4096, 4096),
            lambda u: [daskblas.jacobi(u, 1000)],
        ),
    ]


def scaling(rates: Rates, shrink: float = 1) -> list[Row]:
    """A worker is one slot of `rates`. `shrink` divides the long sides."""
    with tempfile.TemporaryDirectory(prefix="daskblas-scaling-") as folder:
        # The metadata lies here, and stands for arrays and scratch on the store that was measured.
        replace(rates, store="local", blas_threads=1).save(path := Path(folder, "rates.json"))
        settings = {"rates": path, "memory": _TASK_MEMORY, "scratch": folder, "device": "cpu", "workers": 1}
        with dask.config.set({f"daskblas.{k}": v for k, v in settings.items()}, scheduler="sync"):
            return [
                row
                for number, problem in enumerate(_problems(shrink))
                for row in _rows(problem, Path(folder, str(number)), rates.store == "s3")
            ]


def _rows(problem: _Problem, folder: Path, on_s3: bool) -> Iterator[Row]:
    paths = [folder / str(i) for i in range(len(problem.shapes))]
    for path, shape in zip(paths, problem.shapes, strict=True):
        zarr.create_array(path, shape=shape, chunks=problem.chunks, dtype="f8", compressors=None)
    results = problem.build(*map(daskblas.from_zarr, paths))
    alone = daskblas.explain(*results).seconds
    for count in _WORKERS:
        with dask.config.set({"daskblas.workers": count}):
            plan = daskblas.explain(*results)
        assert alone is not None and plan.seconds is not None
        moved = plan.bytes_read + plan.bytes_written
        shares = plan.bytes_read / _S3_READS_PER_SECOND, plan.bytes_written / _S3_WRITES_PER_SECOND
        seconds = max(plan.seconds, on_s3 * plan.requests * max(shares) / moved)
        yield Row(
            problem.title,
            count,
            plan.tasks,
            plan.bytes_read,
            plan.lower_bound_bytes,
            plan.requests / seconds,
            moved / seconds,
            seconds,
            alone / count / seconds,
            seconds > plan.seconds,
        )


def scaling_table(rows: Sequence[Row], rates: Rates) -> str:
    """With its assumptions."""
    product = with_prefix(rates.flops_per_second("gemm"), "FLOP/s")
    read, write = (with_prefix(1 / price.seconds, "B/s") for price in (rates.read_byte, rates.write_byte))
    lines = [
        f"A model, not a measurement. A worker has one core, and {format_bytes(_TASK_MEMORY)} for its task.",
        f"However many there are, each does {product}, reads {read} and writes {write} ({rates.store}).",
        f"The scheduler spends {1000 * rates.scheduler_seconds:.2f} ms on a task.",
        "",
        _line("workers", "tasks", "read", "/ bound", "requests/s", "traffic", "seconds", "efficiency"),
    ]
    for problem, group in itertools.groupby(rows, lambda row: row.problem):
        lines += [problem, *map(_line_of, group)]
    if any(row.held_by_requests for row in rows):
        lines += ["", "* Held to S3's request limits for one prefix."]
    return "\n".join(lines)


def _line_of(row: Row) -> str:
    return _line(
        f"{row.workers:,}",
        f"{row.tasks:,}",
        format_bytes(row.bytes_read),
        f"{row.bytes_read / row.lower_bound_bytes:.2f}",
        "*" * row.held_by_requests + f"{row.requests_per_second:,.1f}",
        with_prefix(row.bytes_per_second, "B/s"),
        f"{row.seconds:,.0f}",
        f"{row.efficiency:.0%}",
    )


def _line(*cells: str) -> str:
    return "".join(f" {cell:>11}" for cell in cells)

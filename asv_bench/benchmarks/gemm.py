"""The product workloads, beside NumPy and dask.array. docs/performance.md describes them.

Each class measures all its contenders once, interleaved, in `setup_cache`; its benchmarks report the figures.
"""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable
from typing import Any

import dask
import dask.array as da
import numpy as np
import zarr

import daskblas
from daskblas.bench.servers import BUCKET, s3_server

from ._harness import (
    SHRINK,
    Sample,
    Workload,
    check_product,
    figures,
    interleaved,
    on_cluster,
    timed,
    write_gaussian,
)

N, CHUNK = 8192 // SHRINK, 1024 // SHRINK
Operands = Callable[[Callable[..., da.Array]], tuple[da.Array, da.Array]]


def _with_daskblas(operands: Operands, out: str, **options: Any) -> Sample:
    return on_cluster(
        lambda: daskblas.to_zarr(daskblas.matmul(*operands(daskblas.from_zarr)), out, **options)
    )


def _with_dask(operands: Operands, out: str, **options: Any) -> Sample:
    return on_cluster(lambda: da.matmul(*operands(da.from_zarr)).to_zarr(out, compressors=None, **options))


def _on_disk(contender: Callable[..., Sample], operands: Operands) -> Callable[[], Sample]:
    def measure() -> Sample:
        sample = contender(operands, "c.zarr")
        check_product(*operands(da.from_zarr), da.from_zarr("c.zarr"))
        shutil.rmtree("c.zarr")
        return sample

    return measure


def _pair(a: str, b: str, **options: Any) -> Operands:
    return lambda from_zarr: (from_zarr(a, **options), from_zarr(b, **options))


_BESIDE_RAM = [
    "seconds: daskblas / numpy",
    "seconds: dask / numpy",
    "numpy.seconds",
    "numpy.spread",
    *figures("daskblas"),
    *figures("dask"),
]


class W1(Workload):
    """An 8192³ product, zarr to zarr on local disk."""

    params = (_BESIDE_RAM,)

    def setup_cache(self) -> dict[str, Sample]:
        for seed, path in enumerate(("a.zarr", "b.zarr")):
            write_gaussian(path, (N, N), CHUNK, seed)
        operands, a, b = _pair("a.zarr", "b.zarr"), zarr.load("a.zarr"), zarr.load("b.zarr")
        return interleaved(
            {
                "numpy": lambda: timed(lambda: a @ b),
                "daskblas": _on_disk(_with_daskblas, operands),
                "dask": _on_disk(_with_dask, operands),
            }
        )


class W1Deep(Workload):
    """W1, and W1 with an inner axis 10 times as long."""

    params = (["seconds: deep / W1", "peak_bytes: deep / W1", *figures("W1"), *figures("deep")],)

    def setup_cache(self) -> dict[str, Sample]:
        contenders = {}
        for name, depth in (("W1", N), ("deep", 10 * N)):
            write_gaussian(f"{name}-a.zarr", (N, depth), CHUNK, 0)
            write_gaussian(f"{name}-b.zarr", (depth, N), CHUNK, 1)
            contenders[name] = _on_disk(_with_daskblas, _pair(f"{name}-a.zarr", f"{name}-b.zarr"))
        return interleaved(contenders, repeats=1)


class W2(Workload):
    """W1 on MinIO, which also does the counting."""

    params = (
        [
            "seconds: dask / daskblas",
            "bytes: plan / daskblas",
            "requests: plan / daskblas",
            *figures("daskblas", "bytes", "requests"),
            *figures("dask", "bytes", "requests"),
        ],
    )

    def setup_cache(self) -> dict[str, Sample]:
        if shutil.which("minio") is None:
            raise NotImplementedError("W2 needs minio on PATH")
        with s3_server("minio-data") as server:
            options = {"storage_options": server.options}
            a, b, c = (f"s3://{BUCKET}/{name}.zarr" for name in "abc")
            for seed, url in enumerate((a, b)):
                write_gaussian(url, (N, N), CHUNK, seed, **options)
            operands, plans = _pair(a, b, **options), []

            def counted(contender: Callable[..., Sample]) -> Sample:
                before = server.counters()
                sample = contender(operands, c, **options)
                sample |= {name: count - before[name] for name, count in server.counters().items()}
                check_product(*operands(da.from_zarr), da.from_zarr(c, **options))
                server.filesystem().rm(c, recursive=True)
                return sample

            results = interleaved(
                {"daskblas": lambda: counted(_with_daskblas), "dask": lambda: counted(_with_dask)}
            )
            on_cluster(lambda: plans.append(daskblas.explain(daskblas.matmul(*operands(daskblas.from_zarr)))))
        return results | {"plan": {"bytes": plans[0].bytes_read, "requests": plans[0].requests}}


class W3(Workload):
    """x·xᵀ for x = (int8 genotypes − column means) / scale, in single precision.

    Every contender starts from the genotypes and the two vectors. "syrk" is NumPy's product alone, and
    "lazy_means" is daskblas when it must find the means too.
    """

    params = ([*_BESIDE_RAM, "seconds: daskblas / syrk", "seconds: lazy_means / syrk", "syrk.seconds"],)

    def setup_cache(self) -> dict[str, Sample]:
        genotypes = np.random.default_rng(0).integers(0, 3, (N // 2, 8 * N), dtype=np.int8)
        daskblas.to_zarr(genotypes, "g.zarr", chunks=(CHUNK, 4 * CHUNK))
        means, scale = genotypes.mean(0, dtype="f4"), genotypes.std(0, dtype="f4")
        ready = (genotypes - means) / scale

        def standardised(g: Any, lazy_means: bool = False) -> tuple[Any, Any]:
            x = (g - (g.mean(0, dtype="f4") if lazy_means else means)) / scale
            return x, x.T

        def operands(from_zarr: Callable[..., da.Array]) -> tuple[da.Array, da.Array]:
            return standardised(from_zarr("g.zarr"))

        return interleaved(
            {
                "numpy": lambda: timed(lambda: np.matmul(*standardised(genotypes))),
                "syrk": lambda: timed(lambda: ready @ ready.T),
                "daskblas": _on_disk(_with_daskblas, operands),
                "lazy_means": _on_disk(_with_daskblas, lambda open_: standardised(open_("g.zarr"), True)),
                "dask": _on_disk(_with_dask, operands),
            }
        )


class Planning(Workload):
    """A 1,048,576³ product, of which only the metadata exists, for 1000 workers with 16 GB a task."""

    params = (["build.seconds", "bytes: plan / bound", "plan.tasks", "plan.task_memory_bytes"],)

    def setup_cache(self) -> dict[str, Sample]:
        for path in ("huge-a.zarr", "huge-b.zarr"):
            zarr.create_array(
                path, shape=(2**20 // SHRINK,) * 2, chunks=(4096,) * 2, dtype="f8", compressors=None
            )
        with dask.config.set({"daskblas.memory": "16GB", "daskblas.workers": 1000}):
            start = time.perf_counter()
            plan = daskblas.explain(daskblas.matmul(*_pair("huge-a.zarr", "huge-b.zarr")(daskblas.from_zarr)))
            seconds = time.perf_counter() - start
        return {
            "build": {"seconds": seconds},
            "plan": {
                "bytes": plan.bytes_read,
                "tasks": plan.tasks,
                "task_memory_bytes": plan.task_memory_bytes,
            },
            "bound": {"bytes": plan.lower_bound_bytes},
        }

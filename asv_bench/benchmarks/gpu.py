"""The workloads on one GPU, beside resident cuBLAS and `dask.array` on CuPy. See docs/performance.md.

`python -m asv_bench.benchmarks.gpu` prints the figures, and fails if one misses its target.
"""

from __future__ import annotations

import logging
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from typing import Any

import dask
import dask.array as da
import numpy as np
from distributed import Client, wait

import daskblas
from daskblas.bench.loops import array_step, stepwise
from daskblas.kernels.dispatch import local_gpu

from ._harness import SHRINK, Sample, Workload, check_product, interleaved, timed, write_gaussian

N, CHUNK = 32768 // SHRINK, 4096 // SHRINK
TALL, TALL_CHUNKS = (2**23 // SHRINK, 128), (2**18 // SHRINK, 128)
GRID, STEPS = 16384 // SHRINK, 200


def cuda_cluster(**options: Any) -> Any:
    from dask_cuda import LocalCUDACluster

    return LocalCUDACluster(
        host="127.0.0.1", dashboard_address="127.0.0.1:0", silence_logs=logging.ERROR, **options
    )


@contextmanager
def _one_gpu() -> Iterator[Client]:
    with (
        cuda_cluster(n_workers=1) as workers,
        Client(workers) as client,
        dask.config.set({"daskblas.device": "gpu"}),
    ):
        yield client


def _on_cupy(x: da.Array) -> da.Array:
    cupy = local_gpu().cupy
    return x.map_blocks(cupy.asarray, meta=cupy.empty((0,) * x.ndim, x.dtype))


def _on_host(x: da.Array) -> da.Array:
    return x.map_blocks(lambda block: block.get(), meta=np.empty((0,) * x.ndim, x.dtype))


def _empty_pool() -> None:
    local_gpu().cupy.get_default_memory_pool().free_all_blocks()


def _compared(client: Client, contenders: dict[str, Callable[[], Sample]]) -> dict[str, Sample]:
    """After a round that compiles the kernels."""
    interleaved(contenders, repeats=1)
    client.run(_empty_pool)
    return interleaved(contenders)


def _stored(write: Callable[[], Any], check: Callable[[da.Array], None]) -> Callable[[], Sample]:
    """`write` makes out.zarr."""

    def measure() -> Sample:
        sample = timed(write)
        check(da.from_zarr("out.zarr"))
        shutil.rmtree("out.zarr")
        return sample

    return measure


def _resident_cublas(n: int) -> Sample:
    gpu = local_gpu()
    a = gpu.put(np.random.default_rng(0).standard_normal((n, n)))
    b, c = a.copy(), gpu.cupy.zeros((n, n))

    def product() -> None:
        with gpu.working(0):
            gpu.gemm(c, a, b)

    product()
    return timed(product)


class G1(Workload):
    """A 32768³ product whose operands and result are in the worker's host memory."""

    params = (["seconds: cublas / daskblas", "seconds: dask / daskblas", "daskblas.seconds"],)
    targets = (0.8, 1.0, 0)

    def setup_cache(self) -> dict[str, Sample]:
        if isinstance(local_gpu(), str):
            return {}
        with _one_gpu() as client:
            a, b = (da.random.default_rng(i).standard_normal((N, N), chunks=CHUNK).persist() for i in (0, 1))
            wait([a, b])

            def in_memory(product: Callable[[], da.Array]) -> Sample:
                kept: list[da.Array] = []
                sample = timed(lambda: (kept.append(product().persist()), wait(kept)))
                check_product(a, b, kept[0])
                return sample

            return _compared(
                client,
                {
                    "cublas": lambda: client.submit(_resident_cublas, N, pure=False).result(),
                    "daskblas": lambda: in_memory(lambda: daskblas.matmul(a, b)),
                    "dask": lambda: in_memory(lambda: _on_host(_on_cupy(a) @ _on_cupy(b))),
                },
            )


class G2(Workload):
    """The Q of a 2²³ × 128 matrix, zarr to zarr."""

    params = (["seconds: dask / daskblas", "daskblas.seconds"],)
    targets = (1.0, 0)

    def setup_cache(self) -> dict[str, Sample]:
        if isinstance(local_gpu(), str):
            return {}
        with _one_gpu() as client:
            write_gaussian("tall.zarr", TALL, TALL_CHUNKS, 0)
            a = da.from_zarr("tall.zarr")

            def check(q: da.Array) -> None:
                np.testing.assert_allclose((q.T @ q).compute(), np.eye(TALL[1]), atol=1e-12)
                np.testing.assert_allclose(np.tril((q.T @ a).compute(), -1), 0, atol=1e-9)

            def with_dask() -> None:
                _on_host(da.linalg.qr(_on_cupy(a))[0]).to_zarr("out.zarr", compressors=None)

            ours = _stored(lambda: daskblas.to_zarr(daskblas.linalg.qr(a)[0], "out.zarr"), check)
            return _compared(client, {"daskblas": ours, "dask": _stored(with_dask, check)})


class G3(Workload):
    """200 Jacobi steps on 16384², zarr to zarr."""

    params = (["seconds: dask / daskblas", "daskblas.seconds"],)
    targets = (1.0, 0)

    def setup_cache(self) -> dict[str, Sample]:
        if isinstance(local_gpu(), str):
            return {}
        with _one_gpu() as client:
            write_gaussian("u.zarr", (GRID, GRID), CHUNK, 0)
            u = da.from_zarr("u.zarr")
            corner = u[: 3 * STEPS, : 3 * STEPS].compute()
            for _ in range(STEPS):
                corner = array_step(corner)

            def check(x: da.Array) -> None:
                np.testing.assert_allclose(x[:STEPS, :STEPS].compute(), corner[:STEPS, :STEPS], atol=1e-13)

            def with_dask() -> None:
                _on_host(stepwise(_on_cupy(u), STEPS)).to_zarr("out.zarr", compressors=None)

            ours = _stored(lambda: daskblas.to_zarr(daskblas.jacobi(u, STEPS), "out.zarr"), check)
            return _compared(client, {"daskblas": ours, "dask": _stored(with_dask, check)})


def main() -> int:
    if isinstance(reason := local_gpu(), str):
        sys.exit(f"these benchmarks need a GPU ({reason})")
    missed = 0
    for workload in (G1(), G2(), G3()):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            results = workload.setup_cache()
        for figure, target in zip(workload.params[0], workload.targets, strict=True):
            value = workload.track_figure(results, figure)
            missed += value < target
            verdict = f" (target {target}{', missed' * (value < target)})" if target else ""
            print(f"{type(workload).__name__}  {figure}: {value:.2f}{verdict}", flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())

"""The workloads on one GPU, beside resident cuBLAS and `dask.array` on CuPy. See docs/performance.md.

`python -m asv_bench.benchmarks.gpu [G1 ...]` prints the figures, and fails if one misses its target.
"""

from __future__ import annotations

import logging
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from glob import glob
from typing import Any

import dask
import dask.array as da
import numpy as np
from distributed import Client, wait

import daskblas
from daskblas.bench import checks, problems
from daskblas.bench.loops import stepwise
from daskblas.kernels.dispatch import local_gpu

from ._harness import CONTENDERS, SHRINK, Sample, Workload, interleaved, timed

N, CHUNK = 32768 // SHRINK, 4096 // SHRINK
TALL = 2**23 // SHRINK, 2**18 // SHRINK
GRID, STEPS = 16384 // SHRINK, max(2, 200 // SHRINK)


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


def _by_url(results: Any) -> dict[str, da.Array]:
    return {f"out/{i}.zarr": x for i, x in enumerate([results] if isinstance(results, da.Array) else results)}


def _zarr_to_zarr(problem: problems.Problem, peer: Callable[..., Any] | None = None) -> dict[str, Sample]:
    """`peer` takes arrays on CuPy. The client's threads make and check the data: the worker has only one."""
    if isinstance(local_gpu(), str):
        return {}
    with dask.config.set(scheduler="threads"):
        stored = [(x, da.from_zarr(x.write(".", None, "raw"))) for x in problem.inputs]
        arrays = [array.compute() if x.small else array for x, array in stored]
        check = problem.checker(*arrays)

    def measured(write: Callable[[], Any]) -> Sample:
        sample = timed(write)
        with dask.config.set(scheduler="threads"):
            check(*map(da.from_zarr, sorted(glob("out/*.zarr"))))
        shutil.rmtree("out")
        return sample

    def ours() -> None:
        daskblas.to_zarr_many(_by_url(problem.ways["daskblas"](*arrays)))

    def theirs() -> None:
        results = _by_url(peer(*map(_on_cupy, arrays))).items()
        dask.compute([_on_host(x).to_zarr(url, compressors=None, compute=False) for url, x in results])

    contenders = {"daskblas": lambda: measured(ours)}
    if peer and "dask" in CONTENDERS:
        contenders["dask"] = lambda: measured(theirs)
    with _one_gpu():
        return interleaved(contenders)


def _resident_cublas(n: int, rows: int) -> Sample:
    gpu = local_gpu()
    a, strip = gpu.cupy.empty((n, n)), gpu.put(np.random.default_rng(0).standard_normal((rows, n)))
    for start in range(0, n, rows):
        a[start : start + rows] = strip[: n - start]
    b, c = a.copy(), gpu.cupy.zeros((n, n))

    def product() -> None:
        with gpu.working(0):
            gpu.gemm(c, a, b)

    product()
    return timed(product)


class _OnGpu(Workload):
    targets: tuple[float, ...]
    """The least value of each figure."""

    def setup(self, results: dict[str, Sample], figure: str) -> None:
        if not _is_measured(results, figure):
            raise NotImplementedError  # asv skips the benchmark


def _is_measured(results: dict[str, Sample], figure: str) -> bool:
    return "dask" in results if " dask " in figure else bool(results)


class G1(_OnGpu):
    """A 32768³ product whose operands and result are in the worker's host memory."""

    params = (["seconds: cublas / daskblas", "seconds: dask / daskblas", "daskblas.seconds"],)
    targets = (0.8, 1.0, 0)

    def setup_cache(self) -> dict[str, Sample]:
        if isinstance(local_gpu(), str):
            return {}
        with _one_gpu() as client:
            a, b = (da.random.default_rng(i).standard_normal((N, N), chunks=CHUNK).persist() for i in (0, 1))
            check = checks.product(a, b)

            def in_memory(product: Callable[[], da.Array]) -> Sample:
                kept: list[da.Array] = []
                sample = timed(lambda: (kept.append(product().persist()), wait(kept)))
                check(kept[0])
                return sample

            contenders = {
                "cublas": lambda: client.submit(_resident_cublas, N, CHUNK // 8, pure=False).result(),
                "daskblas": lambda: in_memory(lambda: daskblas.matmul(a, b)),
            }
            if "dask" in CONTENDERS:
                contenders["dask"] = lambda: in_memory(lambda: _on_host(_on_cupy(a) @ _on_cupy(b)))
            return interleaved(contenders)


class G2(_OnGpu):
    """The QR of a 2²³ × 128 matrix, zarr to zarr."""

    params = (["seconds: dask / daskblas", "daskblas.seconds"],)
    targets = (1.0, 0)

    def setup_cache(self) -> dict[str, Sample]:
        return _zarr_to_zarr(problems.qr(TALL, 128), da.linalg.qr)


class G3(_OnGpu):
    """200 Jacobi steps on 16384², zarr to zarr."""

    params = (["seconds: dask / daskblas", "daskblas.seconds"],)
    targets = (1.0, 0)

    def setup_cache(self) -> dict[str, Sample]:
        return _zarr_to_zarr(
            problems.jacobi((GRID, CHUNK), (GRID, CHUNK), STEPS), lambda u: stepwise(u, STEPS)
        )


class G4(_OnGpu):
    """W3, the Gram matrix of 16384 × 131072 standardised int8, zarr to zarr."""

    params = (["daskblas.seconds"],)
    targets = (0,)

    def setup_cache(self) -> dict[str, Sample]:
        return _zarr_to_zarr(problems.kinship((N // 2, CHUNK), (4 * N, CHUNK)))


class G5(_OnGpu):
    """The Cholesky factor of a 32768² matrix, zarr to zarr."""

    params = (["daskblas.seconds"],)
    targets = (0,)

    def setup_cache(self) -> dict[str, Sample]:
        return _zarr_to_zarr(problems.cholesky((N, CHUNK)))


def _passes(workload: _OnGpu) -> bool:
    """Prints its figures. A shrunken one has no targets."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        results = workload.setup_cache()
    missed = False
    for figure, target in zip(workload.params[0], workload.targets, strict=True):
        if _is_measured(results, figure):
            value, target = workload.track_figure(results, figure), target * (SHRINK == 1)
            verdict = f" (target {target}{', missed' * (value < target)})" if target else ""
            print(f"{type(workload).__name__}  {figure}: {value:.2f}{verdict}", flush=True)
            missed |= value < target
    return not missed


def main(names: list[str]) -> int:
    if isinstance(reason := local_gpu(), str):
        sys.exit(f"these benchmarks need a GPU ({reason})")
    workloads, failures = {x.__name__: x() for x in (G1, G2, G3, G4, G5)}, 0
    for workload in [workloads[name] for name in names or workloads]:
        try:
            failures += not _passes(workload)
        except Exception:  # time on a GPU is scarce, so the others still run
            traceback.print_exc()
            failures += 1
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""The SVD of a matrix with a short side in the hundreds or thousands, beside the rate of GEMM."""

from __future__ import annotations

import shutil
from functools import partial
from typing import Any

import numpy as np
import zarr

import daskblas
from daskblas.bench import probes

from ._harness import SHRINK, Sample, Workload, cluster, interleaved, on_cluster

CHUNK = max(8, 5000 // SHRINK)
MATRICES = {
    "gaussian": (1000, 120_000, "f8"),
    "single": (1000, 120_000, "f4"),
    "red": (1000, 120_000, "f8"),
    "red-500": (500, 250_000, "f8"),
    "red-tall": (60_000, 2000, "f8"),
}
CASES = [f"svdvals-{name}" for name in MATRICES] + ["svd-gaussian", "svd-red", "svd-red-500"]
FIGURES = ["seconds", "share_of_gemm", "peak_bytes", "spilled_bytes"]


def _write(name: str) -> None:
    """A red matrix is a random walk along its short axis, less its mean: ill-conditioned and singular."""
    *shape, dtype = MATRICES[name]
    k, m = sorted(max(8, n // SHRINK) for n in shape)
    a, order = np.random.default_rng(0).standard_normal((k, m), dtype), 1 if shape[0] < shape[1] else -1
    if name.startswith("red"):
        np.cumsum(a, 0, out=a)
        a -= a.mean(0)
    options: dict[str, Any] = {"chunks": (min(k, 500), CHUNK)[::order], "compressors": None}
    zarr.create_array(f"{name}.zarr", data=a.transpose((0, 1)[::order]), overwrite=True, **options)


def _gemm_rate(dtype: np.dtype[Any]) -> float:
    side = max(64, 2000 // SHRINK)
    return 1 / probes.seconds_each(probes.gemm(dtype, side, side), 1 / SHRINK)


def _measured(case: str) -> Sample:
    routine, name = case.split("-", 1)
    a = daskblas.from_zarr(f"{name}.zarr")
    with cluster() as client:
        rate = sum(client.run(_gemm_rate, a.dtype).values())

    def work() -> None:
        results = daskblas.linalg.svd(a) if routine == "svd" else [daskblas.linalg.svdvals(a)]
        daskblas.to_zarr_many({f"results/{i}.zarr": x for i, x in enumerate(results)})

    sample, s = on_cluster(work), zarr.load(f"results/{int(routine == 'svd')}.zarr")
    shutil.rmtree("results")
    squares = np.square(zarr.load(f"{name}.zarr")).sum(dtype=float)
    if not (error := abs(np.square(s).sum(dtype=float) / squares - 1)) < 100 * np.finfo(a.dtype).eps:
        raise AssertionError(f"the singular values are wrong by {error:.1e}")
    flops = (4 if routine == "svd" else 2) * a.size * min(a.shape)
    return sample | {"share_of_gemm": flops / sample["seconds"] / rate}


class Eofs(Workload):
    """About 1 GB, zarr to zarr. The share counts 2·m·k² flops for the values, and twice that with vectors."""

    params = ([f"{case}.{figure}" for case in CASES for figure in FIGURES],)

    def setup_cache(self) -> dict[str, Sample]:
        for name in MATRICES:
            _write(name)
        with cluster():
            return interleaved({case: partial(_measured, case) for case in CASES}, repeats=1)

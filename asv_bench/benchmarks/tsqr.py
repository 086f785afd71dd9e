"""The TSQR workloads, beside dask.array and SciPy. docs/performance.md describes them."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.linalg
import zarr

import daskblas

from ._harness import SHRINK, Sample, Workload, figures, interleaved, on_cluster, timed

ROWS, COLUMNS, CHUNK = 2**21 // SHRINK**2, 128, 32768 // SHRINK**2


def _write_problem(name: str, rows: int, condition: float = 1e3, mixed: bool = False) -> None:
    """Gaussian columns scaled down to 1 / `condition`, `mixed` by a rotation; and b = A·1 + noise."""
    random, scale = da.random.default_rng(0), np.diag(np.geomspace(1, 1 / condition, COLUMNS))
    if mixed:
        scale = scale @ np.linalg.qr(np.random.default_rng(0).standard_normal(scale.shape))[0]
    a = random.standard_normal((rows, COLUMNS), chunks=(CHUNK, -1)).map_blocks(np.matmul, scale, dtype=float)
    b = a.sum(1) + 1e-6 * random.standard_normal(rows, chunks=CHUNK)
    daskblas.to_zarr_many({f"{name}.zarr": a, f"{name}-b.zarr": b})


def _qr_with_daskblas(name: str) -> None:
    q, r = daskblas.linalg.qr(daskblas.from_zarr(f"{name}.zarr"))
    daskblas.to_zarr_many({"q.zarr": q, "r.zarr": r})


def _qr_with_dask(name: str) -> None:
    q, r = da.linalg.qr(da.from_zarr(f"{name}.zarr"))
    dask.compute(
        [x.to_zarr(url, compressors=None, compute=False) for x, url in ((q, "q.zarr"), (r, "r.zarr"))]
    )


def _qr(contender: Callable[[str], None], name: str) -> Callable[[], Sample]:
    def measure() -> Sample:
        sample = on_cluster(lambda: contender(name))
        a, q, r = da.from_zarr(f"{name}.zarr"), da.from_zarr("q.zarr"), zarr.load("r.zarr")
        x = np.random.default_rng(0).standard_normal(COLUMNS)
        ax, qrx, qqx = dask.compute(a @ x, q @ (r @ x), q.T @ (q @ x).compute())
        error = max(np.linalg.norm(got - y) / np.linalg.norm(y) for got, y in ((qrx, ax), (qqx, x)))
        if not error < 1e-13:
            raise AssertionError(f"the factors are wrong by {error:.1e}")
        for path in ("q.zarr", "r.zarr"):
            shutil.rmtree(path)
        return sample

    return measure


def _bytes_read(dask_worker: Any = None) -> int:
    """By this process, as the kernel counts."""
    with open("/proc/self/io") as counts:
        return int(counts.readline().split()[1])


def _lstsq(library: Any, name: str) -> Callable[[], Sample]:
    def measure() -> Sample:
        passes = []

        def solve() -> None:
            a, b = library.from_zarr(f"{name}.zarr"), library.from_zarr(f"{name}-b.zarr")
            client = dask.base.get_scheduler().__self__
            before = sum(client.run(_bytes_read).values())
            x, *_ = dask.compute(*library.linalg.lstsq(a, b))
            passes.append((sum(client.run(_bytes_read).values()) - before) / (a.nbytes + b.nbytes))
            np.testing.assert_allclose(x, 1, atol=1e-3)

        return on_cluster(solve) | {"passes": passes[0]}

    return measure


class W4(Workload):
    """QR of 2²¹ × 128, Q and R to zarr; "hard" has condition number 1e12 and random singular vectors."""

    params = (
        [
            "seconds: dask / daskblas",
            "seconds: dask_hard / daskblas_hard",
            "scipy.seconds",
            *figures("daskblas"),
            *figures("daskblas_hard"),
            *figures("dask"),
        ],
    )

    def setup_cache(self) -> dict[str, Sample]:
        _write_problem("a", ROWS)
        _write_problem("hard", ROWS, 1e12, mixed=True)
        results = interleaved(
            {
                "daskblas": _qr(_qr_with_daskblas, "a"),
                "dask": _qr(_qr_with_dask, "a"),
                "daskblas_hard": _qr(_qr_with_daskblas, "hard"),
                "dask_hard": _qr(_qr_with_dask, "hard"),
            }
        )
        a = zarr.load("a.zarr")
        return results | {"scipy": timed(lambda: scipy.linalg.qr(a, mode="economic", check_finite=False))}


class W5(Workload):
    """`lstsq` on the matrix of W4. "passes" is what the workers read, over the size of the input."""

    params = (
        ["seconds: dask / daskblas", "scipy.seconds", *figures("daskblas", "passes"), *figures("dask")],
    )

    def setup_cache(self) -> dict[str, Sample]:
        _write_problem("a", ROWS)
        results = interleaved({"daskblas": _lstsq(daskblas, "a"), "dask": _lstsq(da, "a")})
        a, b = zarr.load("a.zarr"), zarr.load("a-b.zarr")
        return results | {"scipy": timed(lambda: scipy.linalg.lstsq(a, b, check_finite=False))}


class TenTimesTheRows(Workload):
    """W4 and W5, and both with 10 times the rows. It needs 45 GB of disk."""

    params = (
        [
            *(f"{name}: {w}_long / {w}" for name in ("seconds", "peak_bytes") for w in ("W4", "W5")),
            *figures("W4_long"),
            *figures("W5_long"),
        ],
    )

    def setup_cache(self) -> dict[str, Sample]:
        contenders = {}
        for suffix, rows in (("", ROWS), ("_long", 10 * ROWS)):
            _write_problem(name := f"a{suffix}", rows)
            contenders |= {f"W5{suffix}": _lstsq(daskblas, name), f"W4{suffix}": _qr(_qr_with_daskblas, name)}
        return interleaved(contenders, repeats=1)

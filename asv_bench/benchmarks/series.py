"""Many small problems: a trend for each cell of a field, and a stack of matrices."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
import zarr

import daskblas

from ._harness import SHRINK, Sample, Workload, interleaved, on_cluster, testbed, write_gaussian

TIMES, SIDE, CHUNK = max(20, 600 // SHRINK), max(20, 1000 // SHRINK), max(5, 100 // SHRINK)
FIGURES = [
    "seconds: dask / daskblas",
    *(f"{who}.{name}" for who in ("daskblas", "dask") for name in ("seconds", "peak_bytes", "spilled_bytes")),
]


def write_field(path: str) -> None:
    values = da.random.default_rng(0).standard_normal((TIMES, SIDE, SIDE), chunks=(TIMES, CHUNK, CHUNK))
    field = xr.Dataset({"v": (("time", "y", "x"), values)}, {"time": np.arange(TIMES) / 12})
    field.to_zarr(path, mode="w", consolidated=False, encoding={"v": {"compressors": None}})


def trends(path: str, skipna: bool | None, accelerated: bool) -> Sample:
    found: list[Any] = []

    def work() -> None:
        with daskblas.accelerate(strict=True) if accelerated else nullcontext():
            fit = xr.open_zarr(path, consolidated=False).v.polyfit("time", 1, skipna=skipna)
            found.append(fit.polyfit_coefficients.values)

    sample = on_cluster(work, prepare=partial(__import__, "xarray"))
    corner = xr.open_zarr(path, consolidated=False).v[:, -CHUNK - 2 :, -2:].compute()
    wanted = corner.polyfit("time", 1).polyfit_coefficients
    np.testing.assert_allclose(found[0][:, -CHUNK - 2 :, -2:], wanted, atol=1e-10)
    return sample


def _compared(run: Callable[[bool], Sample], **options: Any) -> dict[str, Sample]:
    with testbed():
        return interleaved({"dask": partial(run, False), "daskblas": partial(run, True)}, **options)


class Polyfit(Workload):
    """xarray's `polyfit` of 600 × 1000 × 1000 from zarr, as it is called by default. The aim is 3×."""

    params = (FIGURES,)

    def setup_cache(self) -> dict[str, Sample]:
        write_field("field.zarr")
        return _compared(partial(trends, "field.zarr", None), repeats=1)


class PolyfitWithoutSkipping(Workload):
    """The same with `skipna=False`, which is a call of `lstsq`. The aim is 3×."""

    params = (FIGURES,)

    def setup_cache(self) -> dict[str, Sample]:
        write_field("field.zarr")
        return _compared(partial(trends, "field.zarr", False))


def inverses(path: str, ours: bool) -> Sample:
    path, out = map(os.path.abspath, (path, "x.zarr"))  # workers have a working folder of their own

    def work() -> None:
        if ours:
            daskblas.to_zarr(daskblas.linalg.inv(daskblas.from_zarr(path)), out, overwrite=True)
        else:
            x = da.from_zarr(path).map_blocks(np.linalg.inv, dtype=float)
            da.store(
                x,
                zarr.create_array(
                    out, shape=x.shape, chunks=x.chunksize, dtype=float, compressors=None, overwrite=True
                ),
                lock=False,
            )

    sample = on_cluster(work)
    a, x = (zarr.open_array(place, mode="r")[-3:] for place in (path, out))
    np.testing.assert_allclose(x, np.linalg.inv(a), rtol=1e-8)
    return sample


class StackOfInverses(Workload):
    """A million 8 × 8 matrices, zarr to zarr, beside `map_blocks` with NumPy's `inv`."""

    params = (FIGURES,)

    def setup_cache(self) -> dict[str, Sample]:
        write_gaussian("stack.zarr", (SIDE * SIDE, 8, 8), (2 * CHUNK * CHUNK, 8, 8), 0, overwrite=True)
        return _compared(partial(inverses, "stack.zarr"))

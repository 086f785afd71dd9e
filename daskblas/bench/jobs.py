"""Whole jobs as their users write them: an operand from dask.array or xarray, and a routine on top."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

import daskblas
from daskblas.bench import job_checks, job_inputs
from daskblas.bench.inputs import Input, gaussian
from daskblas.bench.problems import Axis, Job, Problem

_NUGGET = 0.1
_PLAIN_CHUNK_BYTES = 2**25


def _sizes(*axes: Axis) -> str:
    return ", chunks ".join(" x ".join(map(str, lengths)) for lengths in zip(*axes, strict=True))


def _plain(kind: str, axes: Sequence[Axis], values: Callable[[], da.Array]) -> Input:
    """`axes` are those of the input that it is made from."""
    return Input(f"{kind}-of-{_sizes(*axes).replace(', chunks ', '-in-').replace(' ', '')}", values)


def _in_panels(x: da.Array, long_axis: int) -> da.Array:
    """Chunks that span the short side, and are at least two if the shape allows."""
    length, width = x.shape[long_axis], x.shape[1 - long_axis]
    chunk = max(width, min(_PLAIN_CHUNK_BYTES // (width * x.itemsize), -(-length // 2)))
    return x.rechunk({long_axis: chunk, 1 - long_axis: -1})


def kinship(variants: Axis, samples: Axis) -> Problem:
    shape, chunks = zip(variants, samples, strict=True)
    calls = job_inputs.calls(shape, chunks)

    def standardised(g: da.Array, mask: Any) -> da.Array:
        d = g.sum(2)[mask].astype("f4")
        return (d - d.mean(1, keepdims=True)) / d.std(1, keepdims=True)

    def with_dask(g: da.Array, mask: Any) -> da.Array:
        z = standardised(g, mask)
        return z.T @ z

    def with_mask(g: da.Array) -> tuple[da.Array, Any]:
        return g, job_inputs.kept_variants(len(g))

    def plain() -> da.Array:
        return standardised(*with_mask(calls.values())).rechunk(chunks)

    return Problem(
        f"kinship from int8 calls of {_sizes(variants, samples, (2, 2))}",
        [calls],
        {
            "daskblas": lambda g, mask: daskblas.gram(standardised(g, mask)),
            "plain": daskblas.gram,
            "dask": with_dask,
        },
        lambda g: job_checks.kinship(*with_mask(g)),
        job=Job([_plain("standardised", [variants, samples], plain)], prepare=with_mask),
    )


def eofs(months: Axis, latitudes: Axis, longitudes: Axis, lazy_means: bool = False) -> Problem:
    shape, chunks = zip(months, latitudes, longitudes, strict=True)
    temperatures, climatology = job_inputs.temperatures(shape, chunks)

    def anomalies(dataset: Any, means: Any = None) -> list[da.Array]:
        import xarray as xr

        field = dataset.sst
        if lazy_means:
            x = field.groupby("time.month") - field.groupby("time.month").mean()
            x = x - x.mean("time")
        else:
            coordinates = {"month": 1 + np.arange(len(means)), "lat": field.lat, "lon": field.lon}
            x = field.groupby("time.month") - xr.DataArray(means, coordinates, tuple(coordinates))
        x = x * np.sqrt(np.cos(np.deg2rad(field.lat))).astype("f4")
        return [x.stack(cell=("lat", "lon")).isel(cell=job_inputs.sea(shape[1:]).ravel()).data]

    def plain() -> da.Array:
        field = temperatures.values().rechunk({0: -1})
        north = da.from_array(job_inputs.latitudes(shape[1]), chunks[1])
        x = da.blockwise(
            job_checks.weighted_anomalies, "tyx", field, "tyx", north, "y", meta=field, dtype="f8"
        )
        x = x.astype("f4").rechunk({2: -1}).reshape(shape[0], -1)
        return _in_panels(x[:, job_inputs.sea(shape[1:]).ravel()], long_axis=1)

    return Problem(
        f"EOFs by xarray of float32 {_sizes(months, latitudes, longitudes)}{', lazy means' * lazy_means}",
        [temperatures] if lazy_means else [temperatures, climatology],
        {
            "daskblas": daskblas.linalg.svdvals,
            "plain": daskblas.linalg.svdvals,
            "dask": lambda x: da.linalg.svd(_in_panels(x, long_axis=1))[1],
        },
        lambda dataset, *_: job_checks.eofs(dataset.sst.data),
        job=Job(
            [_plain("anomalies", [months, latitudes, longitudes], plain)],
            prepare=anomalies,
            needs=("xarray",),
        ),
    )


def regression(rows: Axis, columns: int) -> Problem:
    """A chunk of rows is a file."""
    files, response = job_inputs.observations(rows[0], columns, rows[1])

    def design(x: da.Array) -> da.Array:
        return da.hstack([x, da.ones((len(x), 1), chunks=(x.chunks[0], 1))])

    def plain() -> da.Array:
        return _in_panels(design(files.values()), long_axis=0)

    def with_dask(x: da.Array, y: da.Array) -> da.Array:
        a = _in_panels(design(x), long_axis=0)
        return da.linalg.lstsq(a, y.rechunk(a.chunks[:1]))[0]

    return Problem(
        f"regression on {rows[0]} x {columns} in {math.ceil(rows[0] / rows[1])} NetCDF files",
        [files],
        {
            "daskblas": lambda x, y: daskblas.linalg.lstsq(design(x), y)[0],
            "plain": lambda a, y: daskblas.linalg.lstsq(a, y)[0],
            "dask": with_dask,
        },
        lambda dataset: job_checks.regression(dataset.x.data, dataset.y.data),
        job=Job(
            [
                _plain("design", [rows], plain),
                _plain(f"response-to-{columns}", [rows], lambda: response().rechunk(plain().chunks[:1])),
            ],
            prepare=lambda dataset: (dataset.x.data, dataset.y.data),
            needs=("xarray", "netCDF4"),
            is_local=True,
        ),
    )


def kriging(n: Axis, formula: bool = False) -> Problem:
    count, chunk = n
    points, values = gaussian((count, 3), (chunk, 3)), gaussian((count,), (chunk,), seed=1)

    def from_arrays(x: da.Array) -> da.Array:
        s = (x**2).sum(1)
        return da.exp(-(s[:, None] + s - 2 * x @ x.T) / 2) + _NUGGET * da.eye(count, chunks=chunk)

    def from_formula(x: Any) -> da.Array:
        s, index = (x**2).sum(1), np.arange(count)

        def block(rows: slice, columns: slice) -> Any:
            k = np.exp(-(s[rows, None] + s[columns] - 2 * x[rows] @ x[columns].T) / 2)
            k[index[rows, None] == index[columns]] += _NUGGET
            return k

        return daskblas.from_function(block, (count, count), x.dtype, token=f"kriging-{points.name()}")

    def solve(k: da.Array, y: da.Array) -> da.Array:
        return daskblas.linalg.solve(k, y, assume_a="pos")

    ways = {"daskblas": lambda x, y: solve((from_formula if formula else from_arrays)(x), y), "plain": solve}
    if not formula:
        ways["dask"] = lambda x, y: da.linalg.solve(from_arrays(x), y, assume_a="pos")
    return Problem(
        f"kriging on {count} points in 3-D, {'by from_function' if formula else f'chunks of {chunk} rows'}",
        [points, values],
        ways,
        lambda x, y: job_checks.kriging(x, y, _NUGGET),
        job=Job(
            [_plain("covariances", [n], lambda: job_checks.covariances(points.values(), _NUGGET)), values],
            prepare=lambda x, y: (x.compute(scheduler="sync") if formula else x, y),
        ),
    )


def teleconnections(times: Axis, latitudes: Axis, longitudes: Axis) -> Problem:
    shape, chunks = zip(times, latitudes, longitudes, strict=True)
    fields = [gaussian(shape, chunks, seed) for seed in (0, 1)]

    def labelled(a: da.Array, b: da.Array) -> list[Any]:
        import xarray as xr

        return [xr.DataArray(x, dims=("time", f"lat{i}", f"lon{i}")) for i, x in enumerate((a, b))]

    def with_dask(a: Any, b: Any) -> da.Array:
        import xarray as xr

        return xr.dot(a, b, dim="time").data

    def accelerated(a: Any, b: Any) -> da.Array:
        with daskblas.accelerate(strict=True):
            return with_dask(a, b)

    def plain(field: Input) -> da.Array:
        return field.values().rechunk({2: -1}).reshape(shape[0], -1).rechunk(chunks[0])

    return Problem(
        f"xr.dot over time of two fields of {_sizes(times, latitudes, longitudes)}",
        fields,
        {"daskblas": accelerated, "plain": lambda a, b: daskblas.matmul(a.T, b), "dask": with_dask},
        job_checks.teleconnections,
        job=Job(
            [_plain(f"cells-{x.kind}", [times, latitudes, longitudes], partial(plain, x)) for x in fields],
            prepare=labelled,
            needs=("xarray",),
        ),
    )


def chain(n: Axis) -> Problem:
    shape, chunks = zip(n, n, strict=True)
    factors = [gaussian(shape, chunks, seed) for seed in (0, 1)]
    return Problem(
        f"(A B + 1) A^T at {_sizes(n, n)}",
        factors,
        {
            "daskblas": lambda a, b: daskblas.matmul(daskblas.matmul(a, b) + 1, a.T),
            "plain": lambda a, b, product: daskblas.matmul(product + 1, a.T),
            "dask": lambda a, b: (a @ b + 1) @ a.T,
        },
        job_checks.chain,
        job=Job(factors, plain_first=daskblas.matmul),
    )

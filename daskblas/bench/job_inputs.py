"""The inputs of the whole jobs, in the forms in which their users have them."""

from __future__ import annotations

import functools
import glob
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dask
import dask.array as da
import numpy as np

from daskblas.bench.inputs import Encoding, Input, regression
from daskblas.core.grid import Shape
from daskblas.errors import OutputExistsError
from daskblas.operands.fingerprint import digest
from daskblas.storage.folder import Folder
from daskblas.storage.locate import locate
from daskblas.storage.remote import redact

Options = dict[str, Any] | None
MONTHS = 12
_MARK = "daskblas-bench"
_KEPT_SHARE, _LAND_SHARE = 0.9, 0.28


@dataclass(frozen=True, kw_only=True)
class Dataset(Input):
    """A folder that xarray opens. `values` are those of its main variable."""

    save: Callable[[str, Options, bool], None]
    load: Callable[[str, Options], Any]

    def write(self, folder: str, options: Options, encoding: Encoding, empty: bool = False) -> str:
        url = f"{folder}/{self.name()}"
        place = locate(url, None, options)
        objects, state = place.listing(), place.get(_MARK)
        if objects and state is None:
            raise OutputExistsError(
                f"{redact(url)} is damaged or was not made by daskblas bench: move it, or change --data"
            )
        if bytes(state or b"") != _seal(place):
            place.put(_MARK, b"unfinished")
            place.delete(objects.keys() - {_MARK})
            self.save(url, options, empty)
            if not empty:
                place.put(_MARK, _seal(place))
        return url

    def open(self, url: str, options: Options) -> Any:
        return self.load(url, options)


def _seal(place: Folder) -> bytes:
    return digest(sorted(item for item in place.listing().items() if item[0] != _MARK)).encode()


def calls(shape: Shape, chunks: Shape) -> Input:
    """Variants by samples by two alleles, each 0 or 1."""

    def values() -> da.Array:
        return da.random.default_rng(0).integers(0, 2, (*shape, 2), dtype=np.int8, chunks=(*chunks, 2))

    return Input("calls", values)


def kept_variants(count: int) -> Any:
    return np.random.default_rng(0).permutation(count) < _KEPT_SHARE * count


def latitudes(count: int) -> Any:
    """The middles of equal bands, in degrees."""
    return (np.arange(count) + 0.5) * 180 / count - 90


@functools.lru_cache(maxsize=1)
def sea(shape: Shape) -> Any:
    """The low parts of a random relief whose long waves are the strongest, so that coasts are ragged."""
    waves = np.hypot(np.fft.fftfreq(shape[0])[:, None] * shape[0], np.arange(shape[1] // 2 + 1))
    noise = np.fft.rfft2(np.random.default_rng(0).standard_normal(shape))
    height = np.fft.irfft2(noise / (3 + waves) ** 2, shape)
    return height < np.quantile(height, 1 - _LAND_SHARE)


def _temperature_block(is_sea: Any, block_info: Any) -> Any:
    """Noise, the seasons, and a wave that travels round the globe in a few years."""
    info = block_info[None]
    month, row, column = np.ix_(*(np.arange(*ends) for ends in info["array-location"]))
    north, east = np.deg2rad(latitudes(info["shape"][1])[row]), 2 * np.pi * column / info["shape"][2]
    x = np.random.default_rng(info["chunk-location"]).random(info["chunk-shape"], np.float32)
    x += (15 * np.cos(north) + 5 * np.sin(north) * np.cos(2 * np.pi * month / MONTHS)).astype("f4")
    x += np.sin(east - month / 7).astype("f4")
    x += np.where(is_sea, 0, np.nan).astype("f4")
    return x


def _monthly_means(x: Any) -> Any:
    return np.stack([x[month::MONTHS].mean(0) for month in range(MONTHS)])


def temperatures(shape: Shape, chunks: Shape) -> tuple[Input, Input]:
    """Months by latitudes by longitudes, with NaN on land; and its mean for each month of the year."""

    def field() -> da.Array:
        is_sea, blocks = da.from_array(sea(shape[1:]), chunks[1:]), da.core.normalize_chunks(chunks, shape)
        meta = np.empty((0, 0, 0), "f4")
        return da.map_blocks(_temperature_block, is_sea, chunks=blocks, new_axis=0, meta=meta)

    def climatology() -> da.Array:
        x = field().rechunk({0: -1})
        return x.map_blocks(_monthly_means, chunks=((MONTHS,), *x.chunks[1:]), meta=x)

    def save(url: str, options: Options, empty: bool) -> None:
        import xarray as xr

        coordinates = {
            "time": (np.datetime64("1970-01") + np.arange(shape[0])).astype("datetime64[s]"),
            "lat": latitudes(shape[1]),
            "lon": np.arange(shape[2]) * 360 / shape[2],
        }
        dataset: Any = xr.Dataset({"sst": (tuple(coordinates), field())}, coordinates)
        dataset.to_zarr(
            f"{url}/sst.zarr",
            encoding={"sst": {"compressors": None}},
            consolidated=False,
            compute=not empty,
            storage_options=options,
        )

    def load(url: str, options: Options) -> Any:
        import xarray as xr

        return xr.open_zarr(f"{url}/sst.zarr", consolidated=False, storage_options=options)

    return (
        Dataset("temperatures", field, save=save, load=load),
        Input(f"climatology-of-{shape[0]}-in-{chunks[0]}", climatology, small=True),
    )


def observations(rows: int, columns: int, rows_per_file: int) -> tuple[Input, Callable[[], da.Array]]:
    """NetCDF files with the predictors x and the response y; and the values of y."""
    predictors, sums = regression(rows, columns, rows_per_file)

    def response() -> da.Array:
        return sums.values() + 2

    def save(url: str, options: Options, empty: bool) -> None:
        import netCDF4

        for number, (x, y) in enumerate(zip(predictors.values().blocks, response().blocks, strict=True)):
            with netCDF4.Dataset(os.path.join(url, f"{number:06}.nc"), "w") as file:
                file.createDimension("row", len(x))
                file.createDimension("predictor", columns)
                file.createVariable("x", x.dtype, ("row", "predictor"))
                file.createVariable("y", y.dtype, ("row",))
                if not empty:
                    file["x"][:], file["y"][:] = dask.compute(x, y)

    def load(url: str, options: Options) -> Any:
        import xarray as xr

        paths = sorted(glob.glob(os.path.join(glob.escape(url), "*.nc")))
        return xr.open_mfdataset(paths, engine="netcdf4", combine="nested", concat_dim="row")

    return Dataset("observations", predictors.values, save=save, load=load), response

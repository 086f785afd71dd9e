"""xeofs and sgkit, unedited, with and without `accelerate()`, on inputs of over 2 GB.

The aim for each is half the time, with nothing spilled. They are skipped where the library is not installed.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

import daskblas

from ._harness import SHRINK, Sample, Workload, interleaved, on_cluster, testbed

_FIGURES = [
    "seconds: dask / accelerated",
    *(f"{who}.{x}" for who in ("dask", "accelerated") for x in ("seconds", "peak_bytes", "spilled_bytes")),
]
_MODES = 10


def _save(dataset: xr.Dataset, path: str) -> None:
    dataset.to_zarr(path, encoding={name: {"compressors": None} for name in dataset}, consolidated=False)


def write_temperatures(path: str, shrink: int = SHRINK, dtype: str = "f8", land: bool = True) -> None:
    """Days on a grid of half a degree, in chunks of 31 MB: some standing waves, noise, and NaN on land."""
    per_chunk = 120 // np.dtype(dtype).itemsize
    days, rows, columns = (max(n // shrink, 24) for n in (68 * per_chunk, 360, 720))
    lat, lon = np.linspace(-89.75, 89.75, rows), np.linspace(0.25, 359.75, columns)
    waves, north, east = np.arange(1, _MODES + 1)[:, None, None], np.radians(lat)[:, None], np.radians(lon)
    patterns = 4 * np.cos(waves * east) * np.cos(waves * north) / waves
    patterns = np.where(land & (np.sin(3 * east) * np.cos(2 * north) > 0.3), np.nan, patterns).astype(dtype)
    rng = da.random.default_rng(0)
    amplitudes = rng.standard_normal((days, _MODES), chunks=(per_chunk, -1), dtype=dtype)
    noise = rng.random((days, rows, columns), chunks=(per_chunk, -1, -1), dtype=dtype)
    field = (288 + da.tensordot(amplitudes, patterns, 1) + noise).astype(dtype)
    coords = {"time": np.arange(days), "lat": lat, "lon": lon}
    _save(xr.Dataset({"sst": (tuple(coords), field)}, coords), path)


def eofs(path: str, **options: Any) -> Any:
    from xeofs.single import EOF

    model = EOF(n_modes=_MODES, use_coslat=True, random_state=0, **options)
    return model.fit(xr.open_zarr(path, consolidated=False).sst, "time").singular_values().values


def write_calls(path: str, shrink: int = SHRINK) -> None:
    """Diploid calls of the 1000 Genomes' number of samples, in the chunks that sgkit gives a VCF file."""
    variants, samples, down, across = (max(n // shrink, 8) for n in (430_000, 2504, 10_000, 1000))
    calls = da.random.default_rng(0).integers(0, 2, (variants, samples, 2), "i1", chunks=(down, across, 2))
    _save(xr.Dataset({"call_genotype": (("variants", "samples", "ploidy"), calls)}), path)


def kinship(path: str) -> Any:
    from sgkit import genomic_relationship

    ds = xr.open_zarr(path, consolidated=False)
    ds["call_dosage"] = ds.call_genotype.sum("ploidy")
    ds["frequency"] = ds.call_dosage.mean("samples") / ds.sizes["ploidy"]
    return genomic_relationship(ds, ancestral_frequency="frequency").stat_genomic_relationship.values


def _compare(library: str, write: Callable[[str], None], job: Callable[[str], Any]) -> dict[str, Sample]:
    if find_spec(library) is None:
        return {}
    importlib.import_module(library)
    results = {}

    def run(who: str) -> None:
        with daskblas.accelerate(strict=True) if who == "accelerated" else nullcontext():
            results[who] = job(f"{library}.zarr")

    with testbed():
        write(f"{library}.zarr")
        figures = interleaved(
            {x: partial(on_cluster, partial(run, x), _import_xarray) for x in ("accelerated", "dask")}
        )
    np.testing.assert_allclose(results["accelerated"], results["dask"], rtol=1e-6, atol=1e-10)
    return figures


def _import_xarray() -> None:
    importlib.import_module("xarray")


class Xeofs(Workload):
    """`xeofs.single.EOF(10, use_coslat=True).fit` of 2.1 GB in float64, with land."""

    params = (_FIGURES,)

    def setup_cache(self) -> dict[str, Sample]:
        return _compare("xeofs", write_temperatures, eofs)


class XeofsUnchecked(Workload):
    """The same in float32 and without land, with `check_nans=False`, which spares xeofs's large mask."""

    params = (_FIGURES,)

    def setup_cache(self) -> dict[str, Sample]:
        write = partial(write_temperatures, dtype="f4", land=False)
        return _compare("xeofs", write, partial(eofs, check_nans=False))


class Sgkit(Workload):
    """`sgkit.genomic_relationship` of 2.2 GB of calls, with their lazy dosages and frequencies."""

    params = (_FIGURES,)

    def setup_cache(self) -> dict[str, Sample]:
        return _compare("sgkit", write_calls, kinship)

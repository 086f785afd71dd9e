"""EOFs of the monthly anomalies of an xarray data set, with land as NaN. Draws the patterns into eofs.png."""

import tempfile

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr

import daskblas


def make_data(path: str) -> np.ndarray:
    """Twenty years of made-up monthly temperatures: seasons, two patterns, noise, and two continents."""
    rng = np.random.default_rng(0)
    lat, lon = np.arange(-79, 80, 2.0), np.arange(1, 360, 2.0)
    y, x = np.meshgrid(lat, lon, indexing="ij")
    patterns = [
        np.sin(np.radians(y)),
        np.exp(-((y / 14) ** 2) - ((x - 220) / 45) ** 2),
        np.exp(-(((abs(y) - 50) / 10) ** 2)) * np.sin(np.radians(3 * x)),
    ]
    series = [4 * np.cos(np.arange(240) * np.pi / 6), 4 * rng.standard_normal(240), rng.standard_normal(240)]
    sst = 28 * np.cos(np.radians(y)) + np.einsum("kt,kyx->tyx", series, patterns)
    sst += rng.normal(0, 0.3, sst.shape)
    sst[:, (np.hypot(x - 70, 1.6 * (y - 30)) < 55) | (np.hypot(3 * (x - 300), y + 5) < 55)] = np.nan
    coordinates = {"time": pd.date_range("2000", periods=240, freq="MS"), "lat": lat, "lon": lon}
    data = xr.Dataset({"sst": (tuple(coordinates), sst.astype("f4"))}, coordinates)
    data.to_zarr(path, encoding={"sst": {"chunks": (120, 40, 90)}}, consolidated=False)
    return np.array(series[1:])


with tempfile.TemporaryDirectory() as folder:
    series = make_data(f"{folder}/sst.zarr")
    sst = xr.open_zarr(f"{folder}/sst.zarr", consolidated=False).sst

    # The climatology takes one pass. The rest is done by the tasks of the SVD, on the chunks that they read.
    anomalies = sst.groupby("time.month") - sst.groupby("time.month").mean()
    cells = (anomalies * np.sqrt(np.cos(np.radians(sst.lat)))).stack(cell=("lat", "lon"))
    sea = cells.isel(cell=sst.isel(time=0).notnull().values.ravel())
    u, s, vh = daskblas.linalg.svd(sea)

    results = {f"{folder}/pcs.zarr": u[:, :2] * s[:2], f"{folder}/s.zarr": s, f"{folder}/eofs.zarr": vh[:2]}
    print(daskblas.to_zarr_many(results))
    pcs, s, leading = (daskblas.from_zarr(path).compute() for path in results)

eofs = xr.DataArray(leading, sea.cell.coords, ("mode", "cell")).unstack().sortby(["lat", "lon"])
shares = s**2 / np.sum(s**2)
figure, axes = plt.subplots(2, figsize=(7, 6), layout="constrained")
for mode, axis in enumerate(axes):
    eofs[mode].plot(ax=axis, cmap="RdBu_r", center=0)
    axis.set(title=f"EOF {mode + 1}: {shares[mode]:.0%} of the variance", facecolor="0.6")
    assert abs(np.corrcoef(pcs[:, mode], series[mode])[0, 1]) > 0.95
figure.savefig("eofs.png", dpi=80)
print("Wrote eofs.png")

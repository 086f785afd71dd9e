"""EOFs of an xarray data set on zarr, with land as NaN. Draws the leading patterns into eofs.png."""

import tempfile

import dask
import matplotlib.pyplot as plt
import numpy as np
import xarray as xr

import daskblas


def make_data(path: str) -> list[np.ndarray]:
    """Twenty years of made-up monthly temperatures: three patterns, noise, and two continents."""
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
    data = xr.Dataset({"sst": (("time", "lat", "lon"), sst.astype("f4"))}, {"lat": lat, "lon": lon})
    data.to_zarr(path, encoding={"sst": {"chunks": (240, 10, 180)}}, consolidated=False)
    return series


with tempfile.TemporaryDirectory() as folder:
    series = make_data(folder)
    sst = xr.open_zarr(folder, consolidated=False).sst

    # Weight by area. Land becomes columns of zeros, which change no pattern; other NaNs stay, and raise.
    land = sst.isel(time=0).isnull().compute()
    anomalies = ((sst - sst.mean("time")) * np.sqrt(np.cos(np.radians(sst.lat)))).where(~land, 0)
    u, s, vh = daskblas.linalg.svd(anomalies.data.reshape(sst.sizes["time"], -1))
    pcs, s, leading = dask.compute(u[:, :3], s, vh[:3])

eofs = xr.DataArray(leading.reshape(3, *land.shape), land.coords, ("mode", *land.dims)).where(~land)
shares = s**2 / np.sum(s**2)
figure, axes = plt.subplots(3, figsize=(7, 9), layout="constrained")
for mode, axis in enumerate(axes):
    eofs[mode].plot(ax=axis, cmap="RdBu_r", center=0)
    axis.set(title=f"EOF {mode + 1}: {shares[mode]:.0%} of the variance", facecolor="0.6")
    assert abs(np.corrcoef(pcs[:, mode], series[mode])[0, 1]) > 0.95
figure.savefig("eofs.png", dpi=80)
print("Wrote eofs.png")

"""Single arrays that come from xarray, or that xarray opens."""

import json
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.codecs import ZstdCodec

import daskblas
from daskblas.errors import NotFoundError, OutputExistsError, PackedDataWarning, UnfinishedError
from tests.engine.test_resume import killed_at
from tests.helpers import assert_same, load, snapshot, values
from tests.xarray.test_datasets import opened, simple, steps_of_a_kill

pytestmark = pytest.mark.filterwarnings("ignore:.*format 3 specification")
A = values((12, 6))
both_formats = pytest.mark.parametrize("zarr_format", [3, pytest.param(2, marks=pytest.mark.long)])


@both_formats
def test_a_data_array_is_a_plain_array_with_its_labels(tmp_path, zarr_format):
    attributes = {"units": "K", "range": np.float32([0, 1]), "n": np.int8(3)}
    x = xr.DataArray(A, {"t": np.arange(12)}, ("t", "x"), attrs=attributes)
    daskblas.to_zarr(x, tmp_path, "a", zarr_format=zarr_format, attributes={"n": 4})
    assert_same(daskblas.from_zarr(tmp_path / "a"), A)
    found = opened(tmp_path, consolidated=False).a
    assert (found.dims, found.attrs) == (("t", "x"), {"units": "K", "range": [0, 1], "n": 4})
    assert daskblas.to_zarr(x, tmp_path / "a").tasks == 0


def test_an_attribute_that_zarr_cannot_hold_is_named(tmp_path):
    with pytest.warns(UserWarning, match="'how' is not stored"):
        daskblas.to_zarr(
            xr.DataArray(A, attrs={"how": len, "units": "K"}), tmp_path, dimension_names=["p", "q"]
        )
    array = zarr.open_array(tmp_path)
    assert (array.metadata.dimension_names, set(array.attrs)) == (("p", "q"), {"units", "daskblas"})


@both_formats
@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_raw_values_keep_what_decodes_them(tmp_path, zarr_format, dtype):
    raw = xr.DataArray(
        np.array([4, -9], dtype), attrs={"_FillValue": np.array(-9, dtype)[()], "scale_factor": 0.5}
    )
    with pytest.warns(PackedDataWarning):
        daskblas.to_zarr(raw, tmp_path, "a", zarr_format=zarr_format)
    np.testing.assert_array_equal(opened(tmp_path, consolidated=False).a, [2, np.nan])


@both_formats
@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
def test_a_result_survives_to_netcdf(tmp_path, zarr_format, engine):
    q, r = daskblas.linalg.qr(da.from_array(A, 6).map_blocks(np.copy))  # a record with every field
    dataset = xr.Dataset({"q": (("t", "k"), q), "r": (("k", "x"), r)})
    daskblas.to_zarr(dataset, tmp_path / "out", zarr_format=zarr_format)
    xr.open_zarr(tmp_path / "out").to_netcdf(tmp_path / "out.nc", engine=engine)
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "out.nc"), xr.open_zarr(tmp_path / "out").load())


@both_formats
@pytest.mark.parametrize("in_place", [False, True])
def test_a_record_that_xarray_has_carried_over_means_nothing(tmp_path, zarr_format, in_place):
    x, derived = xr.DataArray(np.arange(1, 9), dims="t"), tmp_path / ("out" if in_place else "derived")
    daskblas.to_zarr(x, tmp_path / "out", "a", chunks=(4,), zarr_format=zarr_format)
    dataset = xr.open_zarr(tmp_path / "out", consolidated=False).load()
    dataset.a[:4] = 0  # xarray does not store that chunk
    # Elsewhere, even the same chunks and codecs make no difference.
    (dataset.drop_encoding() if in_place else dataset).to_zarr(derived, mode="w", zarr_format=zarr_format)
    assert "daskblas" in zarr.open_array(derived / "a").attrs
    assert_same(daskblas.from_zarr(derived, "a"), dataset.a.values)
    with pytest.raises(OutputExistsError, match="already exists"):
        daskblas.to_zarr(x, derived, "a")
    daskblas.to_zarr(xr.open_zarr(derived).a + 1, tmp_path / "again")
    assert_same(daskblas.from_zarr(tmp_path / "again"), dataset.a.values + 1)


@both_formats
def test_a_record_holds_in_a_moved_folder_and_after_an_edit(tmp_path, zarr_format):
    def write(name):
        return daskblas.to_zarr(A, tmp_path / name, chunks=(6, 6), zarr_format=zarr_format)

    with killed_at(4, tmp_path / "first"):
        write("first")
    shutil.move(tmp_path / "first", tmp_path / "second")
    with pytest.raises(UnfinishedError):
        daskblas.from_zarr(tmp_path / "second")
    write("second")
    shutil.copytree(tmp_path / "second", tmp_path / "third")
    zarr.open_array(tmp_path / "second").attrs["checked"] = True
    for name in ("second", "third"):
        assert write(name).tasks == 0
        (tmp_path / name / ("0.0" if zarr_format == 2 else "c/0/0")).unlink()
        with pytest.raises(NotFoundError):
            daskblas.from_zarr(tmp_path / name).compute()


def test_a_release_that_knows_only_format_1_would_refuse_an_unfinished_result(tmp_path):
    with killed_at(3, tmp_path):
        daskblas.to_zarr(A, tmp_path, chunks=(2, 6))
    assert json.loads((tmp_path / "zarr.json").read_text())["attributes"]["daskblas"]["format"] == 2


@both_formats
@pytest.mark.parametrize("by_path", [False, True])
@pytest.mark.parametrize("group", [None, "runs/1"])
def test_a_template_stays_readable(tmp_path, zarr_format, by_path, group):
    template = simple(0).assign_coords(height=2.0)
    packing = {"a": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}}
    template.to_zarr(tmp_path, group=group, zarr_format=zarr_format, encoding=packing, compute=False)
    name = f"{group}/a" if group else "a"
    place = (tmp_path / name,) if by_path else (tmp_path, name)
    daskblas.to_zarr(A, *place, overwrite=True)
    xr.testing.assert_identical(opened(tmp_path, group=group), simple().assign_coords(height=2.0))
    before = snapshot(tmp_path)
    assert daskblas.to_zarr(A, *place).tasks == 0 and snapshot(tmp_path) == before


def test_a_template_on_s3_stays_readable(s3, s3_folder):
    options = {"storage_options": s3.options}
    simple(0).to_zarr(s3_folder, compute=False, **options)
    daskblas.to_zarr(A, f"{s3_folder}/a", overwrite=True, **options)
    xr.testing.assert_identical(opened(s3_folder, **options), simple())


@pytest.mark.long
def test_a_template_is_readable_whenever_the_run_is_killed(tmp_path):
    for _ in steps_of_a_kill(
        lambda: daskblas.to_zarr(A, tmp_path, "a", overwrite=True),
        lambda: simple(3).to_zarr(tmp_path, mode="w"),
    ):
        found = opened(tmp_path)
        assert "a" not in found or found.identical(simple(3)) or found.identical(simple())
        try:
            daskblas.to_zarr(A, tmp_path, "a")
        except OutputExistsError:
            daskblas.to_zarr(A, tmp_path, "a", overwrite=True)
        xr.testing.assert_identical(opened(tmp_path), simple())


@both_formats
def test_a_group_lists_only_the_new_arrays_that_fit_its_dimensions(tmp_path, zarr_format):
    simple().to_zarr(tmp_path, zarr_format=zarr_format)
    daskblas.to_zarr(simple().a, tmp_path / "fits")
    daskblas.to_zarr(simple().a[1:], tmp_path, "short")
    daskblas.to_zarr(A, tmp_path, "bare")
    daskblas.to_zarr(A, tmp_path, "b", overwrite=True)
    daskblas.to_zarr(A, tmp_path, "deep/down/bare")
    xr.testing.assert_identical(opened(tmp_path), simple().assign(fits=simple().a).drop_vars("b"))
    assert_same(zarr.open_consolidated(tmp_path)["deep/down/bare"][...], A)
    assert_same(load(tmp_path / "b"), A)


def test_runs_that_fill_one_group_together_are_all_listed(tmp_path):
    names = list("pqrs")
    xr.Dataset(dict.fromkeys(names, simple(0).a)).to_zarr(tmp_path, compute=False)
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda x: daskblas.to_zarr(A, tmp_path, x, overwrite=True, compressors=ZstdCodec(level=1)),
                names,
            )
        )
    xr.testing.assert_identical(opened(tmp_path), xr.Dataset(dict.fromkeys(names, simple().a)))


@both_formats
@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_a_fill_value_of_nan_is_no_packing(tmp_path, zarr_format, dtype):
    encoding = {"a": {"_FillValue": np.array(np.nan, dtype)[()]}, "masked": {"_FillValue": -1.0}}
    dataset = xr.Dataset({"a": (("t", "x"), A.astype(dtype)), "masked": (("t", "x"), A)})
    dataset.to_zarr(tmp_path, zarr_format=zarr_format, encoding=encoding)
    raw = xr.open_zarr(tmp_path, mask_and_scale=False)
    with warnings.catch_warnings(action="error", category=PackedDataWarning):
        path = tmp_path / "a"
        for x in (daskblas.from_zarr(path), zarr.open_array(path), da.from_zarr(path), raw.a):
            daskblas.gram(x)
    with pytest.warns(PackedDataWarning, match="_FillValue"):
        daskblas.gram(raw.masked if zarr_format == 2 else daskblas.from_zarr(tmp_path, "masked"))

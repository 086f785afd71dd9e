"""Operands in NetCDF, HDF5 and .npy files, in any zarr store, and as formulas."""

import os
import subprocess
import sys
from unittest import mock

import dask.array as da
import h5py
import netCDF4
import numpy as np
import psutil
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import daskblas
from daskblas import linalg
from daskblas.errors import DtypeError, OutputExistsError, ShapeError, StoreError, UnfinishedError, UsageError
from daskblas.storage.writer import Writer
from tests.helpers import assert_same, budget, folder, load, no_computing, store, values

pytestmark = pytest.mark.filterwarnings("ignore::dask.array.PerformanceWarning")

A = values((600, 40)).round(2)
PACKED = {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -9999, "chunksizes": (100, 16)}


def npy(path, order="C"):
    np.save(path / "a[1].npy", np.asarray(A, order=order))
    return np.load(path / "a[1].npy", mmap_mode="r")


def hdf5(path, **options):
    with h5py.File(path / "a.h5", "w") as file:
        file.create_dataset("group/a", data=A.astype(">f8"), **options)
    return h5py.File(path / "a.h5")["group/a"]


def netcdf(path, engine="netcdf4", **encoding):
    for i in range(2):
        data = xr.Dataset({"a": (("row", "column"), A[300 * i : 300 * (i + 1)])})
        data.to_netcdf(path / f"a{i}.nc", engine=engine, encoding={"a": encoding})
    return xr.open_mfdataset(sorted(path.glob("a?.nc")), engine=engine, combine="nested", concat_dim="row").a


OPENERS = {
    "npy": npy,
    "npy by columns": lambda path: npy(path, "F"),
    "hdf5": hdf5,
    "hdf5 in chunks": lambda path: da.from_array(hdf5(path, chunks=(64, 16), compression="gzip"), 100),
    "netcdf": netcdf,
    "netcdf packed": lambda path: netcdf(path, **PACKED),
    "netcdf 3": lambda path: netcdf(path, "scipy"),
    "h5netcdf": lambda path: netcdf(path, "h5netcdf"),
}


@pytest.mark.parametrize("name", OPENERS)
def test_files_are_read_in_the_task_and_known_again(tmp_path, client, name):
    x = OPENERS[name](tmp_path)
    with no_computing():
        plan = daskblas.explain(linalg.svdvals(x))
    assert (plan.operands[0].tier, plan.resumes) == (1, "by recipe") and str(tmp_path) in plan.operands[0].why
    report = daskblas.to_zarr(linalg.svdvals(x), tmp_path / "s")
    assert report.bytes_read == pytest.approx(plan.bytes_read, rel=0.05)
    assert_same(load(tmp_path / "s"), np.linalg.svdvals(A))
    assert daskblas.to_zarr(linalg.svdvals(x), tmp_path / "s").tasks == 0


@given(
    st.data(),
    hnp.array_shapes(max_dims=3, min_side=2, max_side=40),
    st.sampled_from("CF"),
    st.sampled_from(["<f8", ">i2"]),
)
def test_any_view_of_a_memory_map(data, shape, order, dtype):
    a = np.asarray(values((*shape[:-1], 20 * shape[-1]), dtype[1:]), dtype, order)
    with folder() as path:
        np.save(path / "a.npy", a)
        view = np.load(path / "a.npy", mmap_mode="r")[data.draw(hnp.basic_indices(a.shape, min_dims=1))]
        view = view.transpose(data.draw(st.permutations(range(view.ndim))))
        with budget(data.draw(st.sampled_from([10**7, 10**9]))):
            daskblas.to_zarr(view, path / "out", chunks=tuple(n // 2 + 1 for n in view.shape))
        np.testing.assert_array_equal(load(path / "out"), view)


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_a_small_map_that_can_be_written_is_taken_as_it_is_at_the_call(tmp_path, mode):
    npy(tmp_path)
    x = np.load(tmp_path / "a[1].npy", mmap_mode=mode)
    x[0] = 1
    c, wanted = daskblas.gram(x), x.T @ x
    x[0] = 2
    assert_same(c, wanted)


@pytest.mark.parametrize(("opener", "name"), [(npy, "a[1].npy"), (hdf5, "a.h5")])
def test_a_file_that_has_taken_the_name_of_an_open_one_is_not_read(tmp_path, opener, name):
    x = opener(tmp_path)
    (tmp_path / "other").write_bytes(bytes((tmp_path / name).stat().st_size))
    os.replace(tmp_path / "other", tmp_path / name)
    assert_same(daskblas.gram(x), A.T @ A)


def _touched(path):
    os.utime(path, (1, 1))


@pytest.mark.parametrize("change", [_touched, os.remove])
@pytest.mark.parametrize(
    "then", [lambda x: x, lambda x: x[::-1][[1, 5, 4]].map_blocks(np.copy), lambda x: x.mean(0)]
)
@pytest.mark.parametrize(
    ("opener", "file"),
    [
        (lambda path: netcdf(path).data, "a1.nc"),
        (lambda path: da.from_array(hdf5(path), 100), "a.h5"),
        (lambda path: store(path / "a", A, (100, 40)), "a/c/5/0"),
    ],
)
def test_an_input_that_changes_behind_any_operation_fails_the_run(tmp_path, opener, file, then, change):
    x, write, once = then(opener(tmp_path)), Writer.write, iter([tmp_path / file])
    with (
        mock.patch.object(Writer, "write", lambda *args: (list(map(change, once)), write(*args))),
        pytest.raises(StoreError, match=str(tmp_path / file.split("/")[0])),
    ):
        daskblas.to_zarr(x, tmp_path / "out")
    with pytest.raises(UnfinishedError):
        daskblas.from_zarr(tmp_path / "out")


@pytest.mark.parametrize("change", [_touched, os.remove, lambda path: os.truncate(path, 200)])
def test_a_file_that_changes_before_a_computation_is_named(tmp_path, change):
    c = daskblas.gram(npy(tmp_path))
    change(tmp_path / "a[1].npy")
    with pytest.raises(StoreError, match=r"a\[1\]\.npy"):
        c.compute()


def test_a_mask_is_never_dropped(tmp_path):
    with netCDF4.Dataset(tmp_path / "m.nc", "w") as file:
        file.createDimension("x", 2)
        variable = file.createVariable("v", "f8", "x", fill_value=-999)
        variable[:] = masked = np.ma.array([3, 0], mask=[False, True])
        for value in (variable, [masked, masked], [3.0, np.ma.masked], da.from_array(variable)):
            with pytest.raises(DtypeError, match=r"mask .* fill it"):
                daskblas.dot(value, np.ones(2))
        variable[1] = 4
        assert daskblas.dot(variable, np.ones(2)).compute() == 7


def test_a_store_without_versions_is_known_by_its_content(tmp_path):
    array = zarr.create_array(zarr.storage.MemoryStore(), data=A, chunks=(100, 20))
    c = daskblas.gram(da.from_zarr(array)[np.arange(600) % 300 < 90])
    assert daskblas.explain(c).resumes == "by content"
    daskblas.to_zarr(c, tmp_path)
    array[100:300] = 0
    assert daskblas.to_zarr(c, tmp_path).tasks == 0
    array[301, 3] = 9
    with pytest.raises(OutputExistsError, match="inputs that have changed"):
        daskblas.to_zarr(c, tmp_path)


def test_those_libraries_stay_optional():
    program = "import daskblas, sys; assert not {'h5py', 'netCDF4'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['xarray'] = None; {program}"], check=True)


POINTS = values((150, 2))


def kernel(rows, columns, scale=1.0):
    distances = ((POINTS[rows, None] - POINTS[columns]) ** 2).sum(2)
    return np.exp(-scale * distances) + (distances == 0)


def test_only_the_factor_of_a_formula_is_stored(tmp_path, client):
    k, y = daskblas.from_function(kernel, (150, 150), float, token="k"), values(150)
    wanted = kernel(slice(None), slice(None))
    with budget("200kB"):
        k = daskblas.from_function(kernel, k.shape, k.dtype, token="k")
        x = linalg.solve(k, y, assume_a="pos")
        plan = daskblas.explain(x)
        report = daskblas.to_zarr(x, tmp_path / "x")
    assert (plan.operands[0].tier, plan.operands[0].scratch_bytes, plan.resumes) == (1, 0, "by recipe")
    assert 0 < report.bytes_written < k.nbytes
    assert_same(load(tmp_path / "x"), np.linalg.solve(wanted, y), 10**4)
    assert_same(k[::-7, 3:].compute(), wanted[::-7, 3:])
    assert_same(daskblas.gram(k[[4, 1, 2]] - k.mean(0)), (z := wanted[[4, 1, 2]] - wanted.mean(0)).T @ z)


def test_a_formula_is_known_by_its_token_or_else_by_its_values(tmp_path):
    def write(name, scale, **token):
        k = daskblas.from_function(lambda *box: kernel(*box, scale), (150, 150), float, **token)
        return daskblas.to_zarr(linalg.cholesky(k), tmp_path / name)

    write("named", 1, token="one"), write("plain", 1)
    assert write("named", 1.0, token="one").tasks == write("plain", 1.0).tasks == 0
    for name, token in (("named", {"token": "two"}), ("plain", {})):
        with pytest.raises(OutputExistsError):
            write(name, 2, **token)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda i, j: np.ones((2, 3)), ShapeError, r"block \[0:9, 0:5\] .* shape \(2, 3\)"),
        (lambda i, j: 1.0, ShapeError, r"block \[0:9, 0:5\]"),
        (lambda i, j: 1j * np.ones((9, 5))[i, j], DtypeError, r"block \[0:9, 0:5\] .* complex128"),
        (lambda i, j: None, DtypeError, "NoneType"),
        (lambda i, j: np.random.default_rng().random((9, 5))[i, j], UsageError, "pure"),
    ],
)
def test_a_formula_that_belies_itself(function, error, message):
    with pytest.raises(error, match=message):
        daskblas.gram(daskblas.from_function(function, (9, 5), float)).compute()


def test_a_formula_that_depends_on_its_blocks_still_is_one_matrix():
    def noise(rows, columns):
        return np.random.default_rng([rows.start, columns.start]).random(
            (rows.stop - rows.start, columns.stop - columns.start)
        )

    with budget("100kB"):
        x = daskblas.from_function(noise, (70, 90), float)
        assert_same(daskblas.matmul(x[3:], x.T), x.compute()[3:] @ x.compute().T)


def test_bad_arguments_of_from_function():
    for args, error in [
        ((3, (2, 2), float), "f must"),
        ((kernel, 3, float), "shape"),
        ((kernel, (2, -1), float), "shape"),
    ]:
        with pytest.raises(UsageError, match=error):
            daskblas.from_function(*args)
    with pytest.raises(DtypeError, match="numbers"):
        daskblas.from_function(kernel, (2, 2), str)
    with pytest.raises(UsageError, match="token"):
        daskblas.from_function(kernel, (2, 2), float, token=3)
    assert daskblas.from_function(kernel, (0, 2), float).compute().shape == (0, 2)


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
def test_few_files_stay_open(tmp_path, engine):
    for i in range(20):
        xr.Dataset({"a": (("row", "column"), A[30 * i : 30 * (i + 1)])}).to_netcdf(tmp_path / f"{i:02}.nc")
    a = xr.open_mfdataset(sorted(tmp_path.glob("*.nc")), engine=engine, combine="nested", concat_dim="row").a
    for _ in range(2):
        assert_same(daskblas.gram(a).compute(), A.T @ A)
        assert sum(file.path.startswith(str(tmp_path)) for file in psutil.Process().open_files()) == 8

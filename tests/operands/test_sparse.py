"""`open_matrix`, the checks of indices, and reductions of sparse operands."""

import pickle
import re

import dask.array as da
import fsspec
import h5py
import numpy as np
import pytest
import scipy.sparse
import sparse
import zarr
from hypothesis import given
from hypothesis import strategies as st

import daskblas
from daskblas.errors import DtypeError, NotFoundError, ShapeError, StoreError
from daskblas.operands.sparse.source import Sparse
from tests.algorithms.sparse.test_products import ways, worked_on
from tests.helpers import assert_same, budget, folder, load, values
from tests.sparse_helpers import sprinkled, stored, untidy, write_hdf5, write_zarr

A = sprinkled((60, 25), dtype="f4")
CSR = scipy.sparse.csr_array(A)
V = values((25,), "f4")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["cells.zarr", "cells [1]*.h5ad"])
def test_what_anndata_writes(tmp_path, name):
    anndata = pytest.importorskip("anndata")
    cells = anndata.AnnData(scipy.sparse.csr_matrix(A), layers={"by genes": CSR.tocsc(), "dense": A})
    path = tmp_path / name
    cells.write_zarr(path) if "zarr" in name else cells.write_h5ad(path, compression="gzip")
    for component in (None, "X", "layers/by genes", "/layers/dense"):
        x = daskblas.open_matrix(path, component)
        assert_same(x, A)
        assert_same(daskblas.matmul(x, V), A @ V)
        assert ("kept sparse" in ways(daskblas.explain(daskblas.gram(x)))) != ("dense" in str(component))
    with pytest.raises(StoreError, match=r"no CSR or CSC matrix: name one with component="):
        daskblas.open_matrix(path, "layers")
    with pytest.raises(NotFoundError, match="nothing"):
        daskblas.open_matrix(path, "nothing")
    with zarr.storage.LocalStore(path) if "zarr" in name else h5py.File(path) as opened:
        group = zarr.open_group(opened, mode="r") if "zarr" in name else opened
        x = da.log1p(anndata.experimental.read_elem_lazy(group["X"], chunks=(16, 25)))
        assert_same(
            daskblas.matmul(x[:, [3, 1, 20]] - V[:3], V[:3]), (np.log1p(A)[:, [3, 1, 20]] - V[:3]) @ V[:3]
        )


def test_dasks_own_operations_work_and_the_array_can_be_pickled(tmp_path):
    x = pickle.loads(pickle.dumps(stored(tmp_path, A, kind="csc")))
    assert_same(x[3, ::-2], A[3, ::-2])
    assert_same(x.std(0) + (x * V).mean(), A.std(0) + (A * V).mean())
    assert_same(daskblas.matmul(x, V), A @ V)


@pytest.mark.parametrize("shape", [(4, 5), (0, 5), (4, 0)])
@pytest.mark.parametrize("write", [write_zarr, write_hdf5, None])
def test_a_matrix_without_entries(tmp_path, shape, write):
    x = scipy.sparse.csr_array(shape)
    x = daskblas.open_matrix(write(tmp_path / "a", x)) if write else x
    assert_same(daskblas.gram(x), np.zeros((shape[1],) * 2))


@pytest.mark.parametrize("kind", ["csr", "csc"])
@pytest.mark.parametrize("index", ["i4", "i8", ">u8", "i2"])
def test_unsorted_and_duplicate_indices_and_explicit_zeros_give_scipys_result(tmp_path, kind, index):
    matrix = untidy(CSR.asformat(kind))
    before, arrays = (
        matrix.indices.copy(),
        {x: getattr(matrix, x).astype(index) for x in ("indices", "indptr")},
    )
    for x in (daskblas.open_matrix(write_hdf5(tmp_path / "a", matrix, **arrays)), da.from_array(matrix, 20)):
        assert_same(daskblas.matmul(da.log1p(x), V), np.log1p(A) @ V)
    assert_same(daskblas.gram(matrix), A.T @ A)
    assert (matrix.indices == before).all()


def changed(array, place, value):
    array = array.astype(np.int64)
    array[place] = value
    return array


BAD_LAYOUTS = {
    "short indptr": ({"indptr": CSR.indptr[:-1]}, "must have 61 entries"),
    "beyond the data": ({"indptr": changed(CSR.indptr, -1, CSR.nnz + 5)}, "does not fit"),
    "short of the data": ({"indptr": np.minimum(CSR.indptr, 100)}, "does not fit"),
    "not from zero": ({"indptr": changed(CSR.indptr, 0, 1)}, "goes from 1"),
    "falling": ({"indptr": changed(CSR.indptr, 30, 2)}, "has 2 at position 30"),
    "negative": ({"indptr": changed(CSR.indptr, 30, -(2**40))}, "at position 30"),
    "fewer indices": ({"indices": CSR.indices[:-1]}, "vectors of one length"),
    "fractions": ({"indices": CSR.indices + 0.5}, "must be integers"),
}
BAD_INDICES = {
    str(x): ({"indices": changed(CSR.indices, 77, x)}, f"have {x} at position 77")
    for x in (25, -1, 2**32 + 3)
}


def broken(arrays):
    matrix = CSR.copy()
    vars(matrix).update(arrays)
    return matrix


@pytest.mark.parametrize("case", [*BAD_LAYOUTS, *BAD_INDICES])
def test_bad_indices_are_an_error_that_names_the_array(tmp_path, case):
    arrays, message = (BAD_LAYOUTS | BAD_INDICES)[case]
    for path in (
        write_zarr(tmp_path / "a.zarr", CSR, **arrays),
        write_hdf5(tmp_path / "a.h5", CSR, **arrays),
    ):
        with pytest.raises(StoreError, match=f"{re.escape(str(path))}.*{message}"):
            x = daskblas.open_matrix(path)
            assert case in BAD_INDICES  # the rest is found at once
            daskblas.matmul(x, V).compute()
    with pytest.raises(ShapeError, match=f"of a .*{message}"):
        daskblas.matmul(broken(arrays), V)
    blocks = da.ones(A.shape, dtype="f4").map_blocks(lambda _: broken(arrays), meta=CSR[:0, :0], name="mine")
    with pytest.raises(ShapeError, match=f"of block \\('mine.*{message}"):
        daskblas.matmul(blocks, V).compute()


def test_a_bad_index_is_found_by_every_way_of_reading(tmp_path):
    x = daskblas.open_matrix(write_zarr(tmp_path, CSR, **BAD_INDICES["25"][0]))
    for result in (x, daskblas.gram(x[:, :3]), daskblas.linalg.svdvals(x), daskblas.gram(x - x.mean(0))):
        with pytest.raises(StoreError, match="have 25 at position 77"):
            result.compute()
    entries, other = CSR.tocoo(), sparse.COO(A)
    entries.coords[0][5] = other.coords[0, 5] = 60
    for matrix in (entries, other):
        with pytest.raises(ShapeError, match="indices of a have 60 at position 5"):
            daskblas.gram(matrix)


def test_an_indptr_that_goes_bad_after_opening(tmp_path):
    x = stored(tmp_path, A)
    zarr.open_array(tmp_path / "indptr")[30] = 10**6
    with pytest.raises(StoreError, match=r"indptr of .* has 1000000 at position 30"):
        daskblas.gram(x).compute()


def test_what_is_no_matrix(tmp_path):
    (tmp_path / "text").write_text("not HDF5")
    zarr.create_array(tmp_path / "vector", data=V)
    zarr.create_group(tmp_path / "shapeless", attributes={"encoding-type": "csr_matrix", "shape": [3, -1]})
    zarr.create_group(tmp_path / "hollow", attributes={"encoding-type": "csr_matrix", "shape": [3, 3]})
    with h5py.File(tmp_path / "names", "w") as file:
        file["X"] = np.array([[b"a"]])
    for name, error, message in [
        ("text", StoreError, "as an HDF5 file"),
        ("absent", NotFoundError, "no zarr array or group"),
        ("vector", ShapeError, "two axes"),
        ("shapeless", StoreError, "must be two lengths"),
        ("hollow", NotFoundError, "hollow/data"),
        ("names", DtypeError, "needs numbers"),
    ]:
        with pytest.raises(error, match=message):
            daskblas.open_matrix(tmp_path / name)


def test_an_hdf5_file_that_changes(tmp_path):
    x = daskblas.open_matrix(path := write_hdf5(tmp_path / "a", CSR))
    write_hdf5(path, CSR[:50])
    with pytest.raises(StoreError, match="changed since it was opened"):
        daskblas.gram(x).compute()


def test_an_output_may_not_replace_the_matrix(tmp_path):
    with pytest.raises(daskblas.errors.OverlapError):
        daskblas.to_zarr(daskblas.gram(stored(tmp_path / "a", A)), tmp_path / "a/data", overwrite=True)
    assert_same(daskblas.open_matrix(tmp_path / "a"), A)


@pytest.mark.parametrize(
    "kind", ["zarr", "gzip", *(pytest.param(x, marks=pytest.mark.long) for x in ("contiguous", "dense"))]
)
def test_only_the_region_is_read_from_s3(s3, s3_folder, tmp_path, kind):
    a = sprinkled((4000, 100), 0.5)
    url, options, matrix = f"{s3_folder}/a b.h5ad", s3.options, scipy.sparse.csr_array(a)

    def upload(scale):
        if kind == "zarr":
            return write_zarr(url, scale * matrix, 20_000, options)
        write_hdf5(tmp_path / "a", scale * matrix, *[(None,), (1000, "gzip")][kind == "gzip"])
        if kind == "dense":
            with h5py.File(tmp_path / "a", "w") as file:
                file.create_dataset("X", data=scale * a, chunks=(50, 30))
        return fsspec.filesystem("s3", **options).pipe(url, (tmp_path / "a").read_bytes())

    def run():
        x = daskblas.open_matrix(url, storage_options=options)
        return daskblas.to_zarr(daskblas.gram(x[1000:1200]), tmp_path / "c")

    upload(1)
    assert 0 < run().bytes_read < matrix.data.nbytes / 3
    assert_same(load(tmp_path / "c"), a[1000:1200].T @ a[1000:1200])
    assert run().tasks == 0
    upload(2)
    with pytest.raises(daskblas.errors.OutputExistsError):
        run()


REDUCTIONS = [
    "sum",
    "mean",
    "var",
    "std",
    "min",
    "max",
    "any",
    "all",
    "nansum",
    "nanmean",
    "nanvar",
    "nanmax",
]


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@given(
    st.data(),
    st.sampled_from(["f8", "c16", "i8"]),
    st.sampled_from(REDUCTIONS),
    st.sampled_from([0, 1, None]),
)
def test_any_reduction_of_any_sparse_operand(data, dtype, name, axis):
    with folder() as path, budget("120kB"):
        x, a = data.draw(worked_on(path / "a", dtype))
        daskblas.to_zarr(getattr(da, name)(x, axis), path / "c")
        assert_same(load(path / "c"), getattr(np, name)(a, axis), 1000)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["sum", "std", "min", "nanmean", "nanvar", "nanmin", "all"])
def test_reductions_make_nothing_dense(tmp_path, monkeypatch, name):
    a = A.astype(float)
    a[:, 3], a[5, 7], a[:, 9] = 1e9 + values((60,)), np.nan, np.nan
    x = stored(tmp_path / "a", a)
    monkeypatch.delattr(Sparse, "read")
    for axis in (0, 1):
        daskblas.to_zarr(getattr(da, name)(x, axis), tmp_path / str(axis))
        np.testing.assert_allclose(load(tmp_path / str(axis)), getattr(np, name)(a, axis), rtol=1e-7)


@pytest.mark.parametrize("kind", ["csr", "csc"])
@pytest.mark.parametrize("shape", [(40, 30), (3000, 3)])
def test_a_zero_stays_zero_in_dense_tiles_too(tmp_path, kind, shape):
    a = scipy.sparse.csr_array(np.random.default_rng(0).poisson(0.5, shape).astype(float))
    a.data[: a.indptr[4]] = 0  # stored zeros
    a.data[a.indptr[5] : a.indptr[6]] = 0
    x, dense = stored(tmp_path / "a", a, 1000, kind), a.toarray()
    z, wanted = da.exp(x / x.sum(1, keepdims=True)), np.exp(dense / np.maximum(dense.sum(1)[:, None], 1))
    with budget("1MB"):
        daskblas.to_zarr_many({tmp_path / "z": z, tmp_path / "sum": z + dense, tmp_path / "row": z[5]})
        assert_same(daskblas.gram(z), wanted.T @ wanted, terms=len(wanted))
    for name, expected in {"z": wanted, "sum": wanted + dense, "row": wanted[5]}.items():
        assert_same(load(tmp_path / name), expected)


@pytest.mark.parametrize("by_products", [True, pytest.param(False, marks=pytest.mark.long)])
def test_the_manuals_ways_to_sum_scipy_blocks(by_products):
    a = np.random.default_rng(0).poisson(0.1, (40, 10)).astype(float)
    x = da.from_array(a, (20, 10)).map_blocks(scipy.sparse.csr_matrix)
    if by_products:
        z = x / daskblas.matmul(x, np.ones((10, 1)))
        z = z - daskblas.matmul(np.ones(40), z) / 40
    else:
        x = x.map_blocks(sparse.COO)
        z = x / x.sum(1, keepdims=True)
        z = z - z.mean(0)
    assert "kept sparse" in ways(daskblas.explain(daskblas.gram(z)))
    assert_same(daskblas.gram(z), 39 * np.cov((a / np.maximum(a.sum(1, keepdims=True), 1)).T))

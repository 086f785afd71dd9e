"""Sparse matrices, in every form that an operand can take."""

import dask.array as da
import numpy as np
import scipy.sparse
import zarr
from hypothesis import strategies as st

import daskblas
from tests.helpers import ragged_chunks

ARRAYS = "data", "indices", "indptr"


def sprinkled(shape, density=0.15, dtype="f8", seed=0):
    """A dense array that is mostly zero, with an empty row and a nearly full one if it has three."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    a = rng.integers(1, 9, shape) if dtype.kind in "biu" else rng.random(shape) + 0.5
    a = a + 1j * rng.random(shape) if dtype.kind == "c" else a
    chances = np.full((shape[0], 1), density)
    if shape[0] > 2:
        chances[rng.choice(shape[0], 2, replace=False), 0] = 0, 0.97
    return (a * (rng.random(shape) < chances)).astype(dtype)


def untidy(matrix, seed=0):
    """The same CSR or CSC matrix with unsorted indices, duplicates and explicit zeros."""
    rng, repeats = np.random.default_rng(seed), 3
    lines = np.repeat(np.arange(len(matrix.indptr) - 1), np.diff(matrix.indptr) * repeats)
    data, indices = np.repeat(matrix.data, repeats), np.repeat(matrix.indices, repeats)
    data[0::3], data[1::3], data[2::3] = matrix.data - 1, 1, 0
    indices[2::3] = rng.integers(0, matrix.shape[matrix.format == "csr"], matrix.nnz)
    order = np.lexsort([rng.random(len(data)), lines])
    return type(matrix)((data[order], indices[order], matrix.indptr * repeats), matrix.shape)


def attributes_of(matrix):
    return {"encoding-type": f"{matrix.format}_matrix", "shape": list(map(int, matrix.shape))}


def write_zarr(path, matrix, chunk=64, storage_options=None, zarr_format=3, compressors="auto", **arrays):
    """As AnnData lays it out. `arrays` replace those of the matrix."""
    options = {"storage_options": storage_options, "zarr_format": zarr_format}
    group = zarr.create_group(str(path), attributes=attributes_of(matrix), overwrite=True, **options)
    for name in ARRAYS:
        group.create_array(
            name,
            data=np.asarray(arrays.get(name, getattr(matrix, name))),
            chunks=(chunk,),
            compressors=compressors,
        )
    return path


def write_hdf5(path, matrix, chunk=64, compression=None, **arrays):
    import h5py  # a host for the GPU tests lacks it

    with h5py.File(path, "w") as file:
        (group := file.create_group("X")).attrs.update(attributes_of(matrix))
        for name in ARRAYS:
            options = {"chunks": (chunk,), "maxshape": (None,), "compression": compression} if chunk else {}
            group.create_dataset(name, data=arrays.get(name, getattr(matrix, name)), **options)
    return path


def stored(path, a, chunk=64, kind="csr"):
    return daskblas.open_matrix(write_zarr(path, scipy.sparse.csr_array(a).asformat(kind), chunk))


def lazy(a, chunks, convert=scipy.sparse.csr_array):
    """Blocks that only Dask can compute."""
    return da.from_array(a, chunks).map_blocks(lambda block: convert(block), meta=convert(a[:0, :0]))


@st.composite
def presented_sparse(draw, a, path):
    """The dense array `a` as a sparse dask array."""
    matrix = scipy.sparse.csr_array(a).asformat(draw(st.sampled_from(["csr", "csc"])))
    if a.dtype.kind != "b" and draw(st.booleans()):
        matrix = untidy(matrix)
    kind, chunk = draw(st.sampled_from(["zarr", "hdf5", "wrapped", "lazy"])), draw(st.sampled_from([23, 500]))
    if kind == "zarr":
        index = draw(st.sampled_from(["i4", "i8", "u2"]))
        return daskblas.open_matrix(write_zarr(path, matrix, chunk, indices=matrix.indices.astype(index)))
    if kind == "hdf5":
        return daskblas.open_matrix(write_hdf5(path, matrix, draw(st.sampled_from([None, chunk]))))
    chunks = draw(ragged_chunks(a.shape))
    return da.from_array(matrix, chunks) if kind == "wrapped" else lazy(a, chunks, type(matrix))

"""CSR matrices from arrays that may hold anything. Loops use indices as addresses, so all are checked."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from daskblas.errors import DtypeError, ShapeError, StoreError

Csr = Any
"""A `scipy.sparse.csr_array`, whose indices are in range, sorted and distinct."""
Numbers = NDArray[Any]


class BadIndexError(StoreError, ShapeError):
    """The index arrays of a sparse matrix, stored or in memory, do not describe one."""


def is_sparse(value: Any) -> bool:
    """Whether it is a sparse array of SciPy or of the `sparse` package."""
    return scipy.sparse.issparse(value) or isinstance(
        value, getattr(sys.modules.get("sparse"), "SparseArray", ())
    )


def index_dtype(*lengths: int) -> np.dtype[Any]:
    return np.dtype(np.int32 if max(lengths) < 2**31 else np.int64)


def held_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """SciPy has no half precision."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype.newbyteorder("=")


def check_arrays(name: str, rows: int, data: Any, indices: Any, indptr: Any) -> None:
    """What can be told from the shapes and dtypes of the three arrays."""
    if data.dtype.kind not in "biufc":
        raise DtypeError(f"the data of {name} has dtype {data.dtype}, but daskblas needs numbers or booleans")
    for part, array in (("indices", indices), ("indptr", indptr)):
        if array.dtype.kind not in "iu":
            raise BadIndexError(f"the {part} of {name} must be integers, not {array.dtype}")
    if len(data.shape) != 1 or data.shape != indices.shape:
        raise BadIndexError(
            f"the data of {name} has shape {data.shape} and its indices {indices.shape}: "
            "they must be vectors of one length"
        )
    if indptr.shape != (rows + 1,):
        raise BadIndexError(
            f"the indptr of {name} has shape {indptr.shape}, but must have {rows + 1} entries"
        )


def checked_indptr(name: str, indptr: Numbers, nnz: int, first: int | None = None) -> Numbers:
    """All of an `indptr`, or its entries from `first` on, as 64-bit integers."""
    if first is None and (indptr[0], indptr[-1]) != (0, nnz):
        raise BadIndexError(
            f"the indptr of {name} goes from {indptr[0]} to {indptr[-1]}, which does not fit its {nnz} "
            "entries of data and indices"
        )
    wrong = (indptr < 0) | (indptr > nnz)
    wrong[1:] |= indptr[1:] < indptr[:-1]
    if wrong.any():
        place = int(wrong.argmax())
        raise BadIndexError(
            f"the indptr of {name} has {indptr[place]} at position {place + (first or 0)}, but must rise "
            f"from 0 to {nnz}, the length of its data and indices"
        )
    return indptr.astype(np.int64, copy=False)


def check_indices(name: str, indices: Numbers, length: int, first: int = 0) -> None:
    """`indices` begins at position `first` of its array."""
    # As unsigned numbers, negative ones are too large: that takes one pass rather than two.
    limit = min(length, np.iinfo(indices.dtype).max + 1)
    unsigned = indices.view(indices.dtype.str.replace("i", "u"))
    if indices.size and int(unsigned.max()) >= limit:
        place = int((unsigned >= limit).argmax())
        raise BadIndexError(
            f"the indices of {name} have {indices[place]} at position {first + place}, which is out of range "
            f"for an axis of length {length}"
        )


def csr_of(data: Numbers, indices: Numbers, indptr: Numbers, columns: int) -> Csr:
    """From checked arrays, which it never changes. Duplicates are summed, as functions of entries need."""
    kind = index_dtype(columns, len(indptr), len(data))
    arrays = (
        data.astype(held_dtype(data.dtype), copy=False),
        indices.astype(kind, copy=False),
        indptr.astype(kind),
    )
    matrix = scipy.sparse.csr_array(arrays, (len(indptr) - 1, columns))
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def with_data(matrix: Csr, data: Numbers) -> Csr:
    """The same entries with other values."""
    found = scipy.sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)
    found.has_canonical_format = True
    return found


def in_scipy(value: Any, name: str) -> Any:
    """A sparse matrix of either library as SciPy's CSR or CSC. Only a conversion has checked its indices."""
    if not scipy.sparse.issparse(value):
        if value.fill_value != 0:
            raise DtypeError(f"{name} has the fill value {value.fill_value}, but a sparse matrix needs 0")
        entries = value.asformat("coo")
        return _from_entries(entries.data, entries.coords, value.shape, name)
    if value.format in ("csr", "csc"):
        return value
    if value.format == "bsr":
        rows, cols = (n // side for n, side in zip(value.shape, value.blocksize, strict=True))
        check_arrays(name, rows, value.data[:, 0, 0], value.indices, value.indptr)
        checked_indptr(name, value.indptr, len(value.indices))
        check_indices(name, value.indices, cols)
    entries = value if value.format == "coo" else value.tocoo()
    return _from_entries(entries.data, entries.coords, value.shape, name)


def _from_entries(data: Numbers, coords: Any, shape: tuple[int, ...], name: str) -> Csr:
    for indices, length in zip(coords, shape, strict=True):
        check_indices(name, indices, length)
    return scipy.sparse.csr_array((data.astype(held_dtype(data.dtype), copy=False), tuple(coords)), shape)


def checked(value: Any, name: str, transposed: bool = False) -> Csr:
    """Any sparse matrix, or its transpose, by rows."""
    value = in_scipy(value, name)
    by_columns = value.format == "csc"
    rows, columns = value.shape[:: -1 if by_columns else 1]
    check_arrays(name, rows, value.data, value.indices, value.indptr)
    check_indices(name, value.indices, columns)
    matrix = csr_of(value.data, value.indices, checked_indptr(name, value.indptr, len(value.data)), columns)
    return matrix if by_columns == transposed else matrix.T.tocsr()


def densified(block: Any, name: str = "a sparse block") -> NDArray[Any]:
    """A block of any kind and shape as a NumPy array."""
    if not is_sparse(block):
        return np.asarray(block)
    if not scipy.sparse.issparse(block):
        return block.todense()
    return (checked(block, name) if block.ndim == 2 else block).toarray()


def nbytes_of(matrix: Csr) -> int:
    return matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes

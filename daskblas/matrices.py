"""Opening a dense or sparse matrix in zarr or HDF5."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from daskblas.core.grid import largest
from daskblas.errors import AccessError, DtypeError, NotFoundError, ShapeError, StoreError, UsageError
from daskblas.operands.arguments import refuse_query_planning, stored_as_dask
from daskblas.operands.opened import warn_if_packed
from daskblas.operands.sliceable import as_dask
from daskblas.operands.source import Source
from daskblas.operands.sources.hdf5 import Hdf5
from daskblas.operands.sources.remote_hdf5 import RemoteFile, RemoteHdf5, pieces_of
from daskblas.operands.sources.stored import Stored
from daskblas.operands.sparse.arrays import sparse_as_dask
from daskblas.operands.sparse.compressed import Compressed
from daskblas.operands.sparse.csr import BadIndexError, check_arrays, checked_indptr
from daskblas.storage.encoding import Document
from daskblas.storage.folder import Folder
from daskblas.storage.local import LocalFolder
from daskblas.storage.locate import component_parts, locate
from daskblas.storage.metadata import describe_group, group_attributes, is_group, read_node
from daskblas.storage.reader import PACKING_ATTRIBUTES, StoredArray

_ARRAYS = "data", "indices", "indptr"
_PIECE_BYTES = 2**21  # a file is opened for each piece, and h5py's own chunks are small


def open_matrix(
    url: Any, component: str | None = None, storage_options: Mapping[str, Any] | None = None
) -> da.Array:
    """Open a dense or sparse matrix in zarr or HDF5, in AnnData's layout too, as a dask array.

    Only the metadata is read now, and the ``indptr`` of a sparse matrix.

    Parameters
    ----------
    url : str, path or zarr store
        A zarr array or group, or an HDF5 file such as an ``.h5ad``, on disk or S3. A path is literal text.
    component : str, optional
        The matrix inside the group or file, such as ``"layers/counts"``: an array, or a CSR or CSC group with
        ``data``, ``indices`` and ``indptr``. If that is itself no matrix but has an ``X``, it is this.
    storage_options : mapping, optional
        Options for fsspec, such as the endpoint and credentials for S3. They travel to the workers.

    Returns
    -------
    dask.array.Array, shape (m, n)
        Every operation of `dask.array` works on it. daskblas reads a sparse matrix as such, also behind
        selections, scalings and centring. Blocks that Dask itself computes are dense.

    Raises
    ------
    NotFoundError
        If there is no such file, group or array.
    AccessError
        If the store refuses the credentials.
    ShapeError
        If the array does not have two axes.
    DtypeError
        If it does not hold numbers or booleans.
    StoreError
        If the location holds no matrix, or its ``indptr`` does not fit its data. An index that is out of
        range raises this when it is read. Errors of these two kinds are also a `ShapeError`.
    UsageError
        If `url` or `component` is not valid, or an HDF5 file is opened without h5py.

    Examples
    --------
    >>> import numpy as np
    >>> import zarr
    >>> import daskblas
    >>> group = zarr.create_group("counts.zarr", attributes={"encoding-type": "csr_matrix", "shape": [2, 3]})
    >>> for name, values in {"data": [5.0, 2.0], "indices": [2, 0], "indptr": [0, 1, 2]}.items():
    ...     _ = group.create_array(name, data=np.array(values))
    >>> x = daskblas.open_matrix("counts.zarr")
    >>> daskblas.matmul(x, np.ones(3)).compute()
    array([5., 2.])
    """
    refuse_query_planning()
    root, name = locate(url, None, storage_options), "/".join(component_parts(component))
    if isinstance(root, LocalFolder):
        if os.path.isfile(root.path):
            return _in_hdf5(root.path, name, partial(_on_disk, root.path), _dataset_on_disk)
    elif not zarr_node(root) and (file := _remote_file(url, storage_options)) is not None:
        return _in_hdf5(str(file), name, file.opened, partial(RemoteHdf5.of, file))
    return _in_zarr(root.child(name) if name else root)


def zarr_node(folder: Folder) -> Document | None:
    """The metadata there. Without any, it may be an HDF5 file."""
    if isinstance(folder, LocalFolder) and os.path.isfile(folder.path):
        return None
    with suppress(AccessError):
        return read_node(folder)
    return None


def _remote_file(url: Any, storage_options: Mapping[str, Any] | None) -> RemoteFile | None:
    """The object at `url`, if there is one: a zarr array or group is only a prefix of others."""
    parent, _, key = url.rpartition("/") if isinstance(url, str) else ("", "", "")
    if not key or "://" not in parent:
        return None
    with suppress(AccessError):  # where listing is denied, that is also the answer for what is absent
        found = RemoteFile.at(locate(parent, None, storage_options), key)
        return found if found and found.stamp.size else None
    return None


def _in_zarr(folder: Folder) -> da.Array:
    if (document := read_node(folder)) is None:
        raise NotFoundError(f"there is no zarr array or group, and no HDF5 file, at {folder}")
    if not is_group(document):
        array = StoredArray.open(folder)
        _check_dense(str(folder), array)
        warn_if_packed(folder, array.packing)
        return stored_as_dask(array)
    if (layout := sparse_layout(str(folder), group_attributes(folder, document))) is not None:
        arrays = [Stored(StoredArray.open(folder.child(name))) for name in _ARRAYS]
        return _sparse(str(folder), *layout, arrays, lambda: arrays[2].array[:], lambda x: x)
    if read_node(folder.child("X")) is None:
        raise StoreError(
            f"{describe_group(folder)}, and it is no CSR or CSC matrix: name one with component="
        )
    return _in_zarr(folder.child("X"))


@contextmanager
def _on_disk(path: str) -> Iterator[Any]:
    import h5py

    with h5py.File(path, "r") as file:
        yield file


def _dataset_on_disk(dataset: Any) -> Source:
    if (source := Hdf5.of(dataset)) is None:
        raise StoreError(
            f"{dataset.name} of {dataset.file.filename} cannot be read by tasks: close the file where it is "
            "open for writing"
        )
    chunk = source.chunk and pieces_of(dataset, _PIECE_BYTES)
    return replace(source, chunk=chunk, dataset=None)


def _in_hdf5(
    path: str, name: str, opened: Callable[[], AbstractContextManager[Any]], wrapped: Callable[[Any], Source]
) -> da.Array:
    if importlib.util.find_spec("h5py") is None:
        raise UsageError(f"{path} is a file, and to read it as HDF5 needs h5py: install that")

    def source_of(dataset: Any) -> Source:
        if dataset.is_virtual or dataset.external:
            raise StoreError(
                f"{dataset.name} of {path} lies in other files: open it with dask.array.from_array"
            )
        return wrapped(dataset)

    try:
        with opened() as file:
            return _in_node(path, _member(path, file, name) if name else file, source_of)
    except StoreError:
        raise
    except PermissionError:
        raise AccessError(f"cannot read {path}: permission denied") from None
    except OSError as error:
        raise StoreError(f"cannot open {path} as an HDF5 file: {error}") from None


def _member(path: str, group: Any, name: str) -> Any:
    if (found := group.get(name)) is None:
        raise NotFoundError(
            f"{path} has no {name!r} in {group.name} (it has: {', '.join(group) or 'nothing'})"
        )
    return found


def _in_node(path: str, node: Any, source_of: Callable[[Any], Source]) -> da.Array:
    label = f"{node.name} of {path}"
    if hasattr(node, "dtype"):
        _check_dense(label, node)
        warn_if_packed(label, [name for name in PACKING_ATTRIBUTES if name in node.attrs])
        if not node.size:
            return da.zeros(node.shape, dtype=node.dtype, chunks=-1)
        source = source_of(node)
        return as_dask(source, "file", largest(source.grid))
    if (layout := sparse_layout(label, node.attrs)) is not None:
        arrays = [_member(path, node, name) for name in _ARRAYS]
        if not all(hasattr(x, "dtype") for x in arrays):
            raise StoreError(f"the data, indices and indptr of {label} must be datasets, not groups")
        return _sparse(label, *layout, arrays, lambda: arrays[2][:], source_of)
    if "X" not in node:
        raise StoreError(
            f"{label} is a group (of {', '.join(node) or 'nothing'}), and it is no CSR or CSC matrix: "
            "name one with component="
        )
    return _in_node(path, node["X"], source_of)


def _check_dense(label: str, array: Any) -> None:
    if len(array.shape or ()) != 2:
        raise ShapeError(f"{label} has shape {array.shape}, but a matrix has two axes")
    if array.dtype.kind not in "biufc":
        raise DtypeError(f"{label} has dtype {array.dtype}, but daskblas needs numbers or booleans")


def sparse_layout(label: str, attributes: Mapping[str, Any]) -> tuple[tuple[int, ...], bool] | None:
    """The shape of a sparse group, and whether it goes by columns. AnnData before 0.7 had other names."""
    kind = attributes.get("encoding-type", attributes.get("h5sparse_format", ""))
    kind = (kind.decode() if isinstance(kind, bytes) else str(kind)).removesuffix("_matrix")
    if kind not in ("csr", "csc"):
        return None
    given = attributes.get("shape", attributes.get("h5sparse_shape"))
    with suppress(ValueError):
        shape = np.asarray(given)
        if shape.shape == (2,) and shape.dtype.kind in "iu" and (shape >= 0).all():
            return tuple(shape.tolist()), kind == "csc"
    raise StoreError(f"the attribute 'shape' of the sparse matrix {label} must be two lengths, not {given!r}")


def _sparse(
    label: str,
    shape: tuple[int, ...],
    by_columns: bool,
    arrays: list[Any],
    read_indptr: Callable[[], Any],
    source_of: Callable[[Any], Source],
) -> da.Array:
    stored = shape[::-1] if by_columns else shape
    check_arrays(label, stored[0], *arrays)
    if (nnz := arrays[0].shape[0]) and 0 not in shape:
        return sparse_as_dask(Compressed.of(label, stored, *map(source_of, arrays)), by_columns)
    checked_indptr(label, read_indptr(), nnz)
    if nnz:
        raise BadIndexError(f"{label} has shape {shape}, so all its {nnz} indices are out of range")
    return da.zeros(shape, dtype=arrays[0].dtype, chunks="auto" if 0 not in shape else -1)

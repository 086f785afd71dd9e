"""The errors and warnings that daskblas raises. Each is also the built-in kind one would expect."""

import numpy as np

__all__ = [
    "AccessError",
    "BudgetError",
    "CorruptChunkError",
    "DaskblasError",
    "DtypeError",
    "LinAlgError",
    "NotFoundError",
    "OutputExistsError",
    "OverflowWarning",
    "OverlapError",
    "PackedDataWarning",
    "ShapeError",
    "StoreError",
    "UnfinishedError",
    "UsageError",
]


class DaskblasError(Exception):
    """The base of all errors of daskblas.

    Examples
    --------
    >>> import numpy as np
    >>> import daskblas
    >>> try:
    ...     daskblas.matmul(np.ones((2, 3)), np.ones((2, 3)))
    ... except daskblas.errors.DaskblasError as error:
    ...     print(error)
    b has 2 rows but a has 3 columns (shapes (2, 3) and (2, 3))
    """


class UsageError(DaskblasError, ValueError):
    """An argument or a setting has a value that cannot be used.

    It is also raised for too many chunks or tasks, and when the cluster lacks this version of daskblas.

    Examples
    --------
    >>> import numpy as np
    >>> import daskblas
    >>> daskblas.jacobi(np.ones(4), 1, boundary="open")
    Traceback (most recent call last):
    daskblas.errors.UsageError: boundary ...
    """


class ShapeError(UsageError):
    """Shapes do not fit together, or a size that is needed is unknown.

    Examples
    --------
    >>> import numpy as np
    >>> import daskblas
    >>> daskblas.matmul(np.ones((2, 3)), np.ones((2, 3)))
    Traceback (most recent call last):
    daskblas.errors.ShapeError: b has 2 rows but a has 3 columns (shapes (2, 3) and (2, 3))
    """


class BudgetError(UsageError):
    """The work does not fit the memory that a task may use.

    Parameters
    ----------
    message : str
        What does not fit, and what to do.
    needed : int
        A value for `daskblas.memory`, in bytes, with which the call works. It is kept as the attribute
        `needed`.

    Examples
    --------
    >>> import dask
    >>> import dask.array as da
    >>> import daskblas
    >>> a = da.random.default_rng(0).random((100, 100)).persist()
    >>> try:
    ...     with dask.config.set({"daskblas.memory": "100B"}):
    ...         daskblas.matmul(a, a)
    ... except daskblas.errors.BudgetError as error:
    ...     needed = error.needed
    >>> with dask.config.set({"daskblas.memory": needed}):
    ...     daskblas.matmul(a, a).shape
    (100, 100)
    """

    def __init__(self, message: str, needed: int = 0) -> None:
        super().__init__(message)
        self.needed = needed


class DtypeError(DaskblasError, TypeError):
    """A dtype or a kind of chunk (masked, sparse) is not supported.

    Examples
    --------
    >>> import numpy as np
    >>> import daskblas
    >>> daskblas.gram(np.array([["a", "b"]]))
    Traceback (most recent call last):
    daskblas.errors.DtypeError: ...
    """


class LinAlgError(DaskblasError, np.linalg.LinAlgError):
    """The values of a matrix admit no answer.

    A factorisation or a solver meets NaN or infinity, a matrix is singular or not positive definite, or a
    method does not converge. A lazy result raises it when it is computed.

    Examples
    --------
    >>> import numpy as np
    >>> import daskblas
    >>> daskblas.linalg.cholesky(-np.eye(2)).compute()
    Traceback (most recent call last):
    daskblas.errors.LinAlgError: ...not positive definite...
    """


class StoreError(DaskblasError, OSError):
    """A store cannot be read or written as asked.

    It is also raised when an input changes during a run, and for a group where an array was meant.

    Examples
    --------
    >>> import zarr
    >>> import daskblas
    >>> group = zarr.create_group("group.zarr")
    >>> daskblas.from_zarr("group.zarr")
    Traceback (most recent call last):
    daskblas.errors.StoreError: ...group...
    """


class NotFoundError(StoreError, FileNotFoundError):
    """A bucket, an array or a required chunk does not exist.

    Examples
    --------
    >>> import daskblas
    >>> daskblas.from_zarr("nowhere.zarr")
    Traceback (most recent call last):
    daskblas.errors.NotFoundError: ...no zarr array at ...
    """


class AccessError(StoreError, PermissionError):
    """The store refused the credentials, or there were none.

    Without the permission `s3:ListBucket`, S3 also answers like this for a chunk that is absent.

    Examples
    --------
    >>> import daskblas
    >>> issubclass(daskblas.errors.AccessError, PermissionError)
    True
    """


class CorruptChunkError(StoreError):
    """A stored chunk cannot be decoded.

    A flipped bit goes unnoticed unless the array has a checksum codec.

    Examples
    --------
    >>> from pathlib import Path
    >>> import numpy as np
    >>> import daskblas
    >>> report = daskblas.to_zarr(np.ones((4, 4)), "damaged.zarr")
    >>> size = Path("damaged.zarr/c/0/0").write_bytes(b"junk")
    >>> daskblas.gram(daskblas.from_zarr("damaged.zarr")).compute()
    Traceback (most recent call last):
    daskblas.errors.CorruptChunkError: ...chunk c/0/0...
    """


class UnfinishedError(StoreError):
    """An input is a result of daskblas whose run has not finished.

    Repeat the `to_zarr` that began it.

    Examples
    --------
    >>> import daskblas
    >>> failing = daskblas.from_function(lambda i, j: 1 / 0, (4, 4), float, token="failing")
    >>> try:
    ...     daskblas.to_zarr(failing, "partial.zarr")
    ... except ZeroDivisionError:
    ...     pass
    >>> daskblas.from_zarr("partial.zarr")
    Traceback (most recent call last):
    daskblas.errors.UnfinishedError: ...
    """


class OutputExistsError(StoreError, FileExistsError):
    """The output holds something other than this result, or another run is writing there.

    Examples
    --------
    >>> import numpy as np
    >>> import daskblas
    >>> report = daskblas.to_zarr(np.ones(4), "taken.zarr")
    >>> daskblas.to_zarr(np.zeros(4), "taken.zarr")
    Traceback (most recent call last):
    daskblas.errors.OutputExistsError: ...overwrite=True...
    """


class OverlapError(StoreError, ValueError):
    """An output is, holds or lies inside an input or another output.

    Examples
    --------
    >>> import numpy as np
    >>> import daskblas
    >>> report = daskblas.to_zarr(np.ones(4), "input.zarr")
    >>> daskblas.to_zarr(daskblas.from_zarr("input.zarr") + 1, "input.zarr", overwrite=True)
    Traceback (most recent call last):
    daskblas.errors.OverlapError: ...overlaps the input...
    """


class OverflowWarning(RuntimeWarning):
    """A product is summed in 8- or 16-bit integers, which wrap around.

    Pass a wider `dtype` to the product.

    Examples
    --------
    >>> import warnings
    >>> import numpy as np
    >>> import daskblas
    >>> a = np.full(100, 2, "int8")
    >>> with warnings.catch_warnings(record=True) as caught:
    ...     wrapped = daskblas.dot(a, a)
    >>> caught[0].category.__name__
    'OverflowWarning'
    >>> int(daskblas.dot(a, a, dtype="int64"))
    400
    """


class PackedDataWarning(UserWarning):
    """An array is read raw although its attributes say that it needs decoding.

    Those are `scale_factor`, `add_offset`, `_FillValue` and `missing_value`, unless NaN. Open the array with
    `xarray.open_zarr`, which decodes it.

    Examples
    --------
    >>> import warnings
    >>> import zarr
    >>> import daskblas
    >>> z = zarr.create_array("packed.zarr", shape=(4,), dtype="i2", attributes={"scale_factor": 0.1})
    >>> with warnings.catch_warnings(record=True) as caught:
    ...     raw = daskblas.from_zarr("packed.zarr")
    >>> caught[0].category.__name__
    'PackedDataWarning'
    """

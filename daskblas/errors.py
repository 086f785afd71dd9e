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
    """The base of every error below."""


class UsageError(DaskblasError, ValueError):
    """An argument or a setting has a value that cannot be used."""


class ShapeError(UsageError):
    """Shapes do not fit together, or a size that is needed is unknown."""


class BudgetError(UsageError):
    """The work does not fit the memory that a task may use. `needed` is a budget that works."""

    def __init__(self, message: str, needed: int = 0) -> None:
        super().__init__(message)
        self.needed = needed


class DtypeError(DaskblasError, TypeError):
    """A dtype or a kind of chunk (masked, sparse) is not supported."""


class LinAlgError(DaskblasError, np.linalg.LinAlgError):
    """The numbers admit no answer: NaN or infinity in a factorisation, say."""


class StoreError(DaskblasError, OSError):
    """A store cannot be read or written as asked."""


class NotFoundError(StoreError, FileNotFoundError):
    """A bucket, an array or a required chunk does not exist."""


class AccessError(StoreError, PermissionError):
    """The store refused the credentials, or there were none."""


class CorruptChunkError(StoreError):
    """A stored chunk cannot be decoded."""


class UnfinishedError(StoreError):
    """The array is a daskblas result whose run has not finished."""


class OutputExistsError(StoreError, FileExistsError):
    """Something other than this very result is already at the output."""


class OverlapError(StoreError, ValueError):
    """An output is, holds or lies inside an input or another output."""


class OverflowWarning(RuntimeWarning):
    """A product is summed in 8- or 16-bit integers, which wrap around."""


class PackedDataWarning(UserWarning):
    """An array is read raw although its attributes say that it needs decoding."""

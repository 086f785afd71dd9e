"""From named dimensions to the axes of a matrix, and back."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from daskblas.cluster.machine import current_machine
from daskblas.errors import ShapeError, UsageError
from daskblas.operands.arguments import argument
from daskblas.operands.reshaping import Fold, folded, unfolded

Dims = Hashable | Iterable[Hashable]
"""The name of a dimension, or several."""


@dataclass(frozen=True)
class Axis:
    """The dimensions that make up one axis of a matrix, and their coordinates."""

    sizes: Mapping[Hashable, int]
    coords: xr.Coordinates
    fold: Fold

    @classmethod
    def of(cls, array: xr.DataArray, dims: Sequence[Hashable]) -> Axis:
        """It keeps the coordinates that lie along `dims` alone, and the scalar ones."""
        across = [name for name, x in array.coords.items() if not set(x.dims) <= set(dims)]
        coords = array.coords.to_dataset().drop_vars(across).coords
        return cls(sizes := {dim: array.sizes[dim] for dim in dims}, coords, Fold(tuple(sizes.values())))

    @classmethod
    def new(cls, dim: Hashable, length: int, *beside: xr.DataArray) -> Axis:
        """A dimension numbered from 0, whose name the arrays `beside` it must not have."""
        if any(dim in x.dims or dim in x.coords for x in beside):
            raise UsageError(f"{dim!r} is a dimension or coordinate already: pass another name as new_dim")
        return cls({dim: length}, xr.Coordinates({dim: np.arange(length)}), Fold((length,)))


def dims_in(dim: Dims, available: Sequence[Hashable], what: str = "the array") -> list[Hashable]:
    """`dim` as a list, checked against the dimensions that `what` has."""
    is_one = isinstance(dim, str) or not isinstance(dim, Iterable) or dim in list(available)
    dims: list[Any] = [dim] if is_one else list(dim)  # type: ignore[arg-type]
    if isinstance(dim, set | frozenset):  # its order differs from one process to the next
        dims.sort(key=str)
    for name in dims:
        if name not in available:
            raise ShapeError(f"{what} has no dimension {name!r}, only {tuple(available)}")
    if len(set(dims)) < len(dims):
        raise UsageError(f"a dimension is named twice in {dims}")
    return dims


def by_axis(option: Any, dims: Sequence[Hashable], name: str) -> Any:
    """An option that is one value for all dimensions as it is; a mapping from their names as a list."""
    if not isinstance(option, Mapping):
        if np.ndim(option):
            raise UsageError(f"{name} must be one value, or map the names of dimensions to values")
        return option
    dims_in(list(option), dims)
    if absent := [dim for dim in dims if dim not in option]:
        raise UsageError(f"{name} has no value for the dimension {absent[0]!r}")
    return [option[dim] for dim in dims]


def values_of(array: xr.DataArray, dims: Sequence[Hashable], name: str = "the array") -> da.Array:
    """Its values, lazily, with the axes in the order of `dims`. Those that it lacks have length 1."""
    if len(set(array.dims)) < array.ndim:
        raise ShapeError(f"{name} has the same dimension twice, in {array.dims}: rename one")
    values = argument(array, name, current_machine()).array
    values = values.transpose([array.dims.index(dim) for dim in dims if dim in array.dims])
    return values[tuple(slice(None) if dim in array.dims else None for dim in dims)]


def matrix_of(
    array: xr.DataArray, dim: Dims, name: str = "the array", any_order: tuple[bool, bool] = (False, False)
) -> tuple[da.Array, Axis, Axis]:
    """The matrix whose rows run over `dim` and whose columns over all other dimensions, and those axes.

    The last dimension of each varies fastest, unless the rows or the columns may have `any_order`.
    """
    dims = dims_in(dim, array.dims, name)
    rows, columns = Axis.of(array, dims), Axis.of(array, [x for x in array.dims if x not in dims])
    values = values_of(array, [*rows.sizes, *columns.sizes], name)
    # Any chunks that daskblas has chosen follow the budget, on which a rerun must not depend.
    any_order = any_order if array.chunks is not None else (False, False)
    matrix, down, across = folded(values, len(dims), any_order)
    return matrix, replace(rows, fold=down), replace(columns, fold=across)


def labelled(values: da.Array, *axes: Axis) -> xr.DataArray:
    """`values`, with each of its axes unfolded into the dimensions of one of `axes`."""
    dims = [dim for axis in axes for dim in axis.sizes]
    variable = xr.Variable(dims, unfolded(values, [axis.fold for axis in axes]))
    return xr.DataArray(variable, joined(axis.coords for axis in axes))


def dataset_of(**results: xr.DataArray) -> xr.Dataset:
    coords = joined(x.coords for x in results.values())
    for name in results:
        if name in coords or any(name in x.dims for x in results.values()):
            raise UsageError(f"a result is called {name!r}, so rename the dimension or coordinate {name!r}")
    return xr.Dataset({name: x.variable for name, x in results.items()}, coords)


def joined(parts: Iterable[xr.Coordinates]) -> xr.Coordinates:
    """As in xarray's arithmetic, coordinates that disagree are dropped."""
    found = xr.Coordinates()
    for part in parts:
        found = xr.merge([found.to_dataset(), part.to_dataset()], compat="minimal", join="exact").coords
    return found

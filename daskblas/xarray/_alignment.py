"""Matching the labels of operands, so that no value is paired with another's by position alone."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import xarray as xr

from daskblas.errors import DtypeError, ShapeError


def aligned(arrays: dict[str, Any]) -> list[xr.DataArray]:
    """The arrays, by the names that errors call them, with each shared dimension in one order.

    That is the order of the first which has an index for it. No label is dropped or filled in.
    """
    done: dict[str, xr.DataArray] = {}
    for name, array in arrays.items():
        if not isinstance(array, xr.DataArray):
            raise DtypeError(f"{name} must be a DataArray, not a {type(array).__name__}")
        for earlier, model in done.items():
            for dim in (dim for dim in model.dims if dim in array.dims):
                array = _in_order_of(model, array, dim, f"{earlier} and {name}")
        done[name] = array
    # Only now is every dimension in its final order.
    for number, (name, array) in enumerate(done.items()):
        for earlier, model in list(done.items())[:number]:
            _check_other_coordinates(model, array, f"{earlier} and {name}")
    return list(done.values())


def _has_index(array: xr.DataArray, dim: Hashable) -> bool:
    return dim in array.xindexes


def _in_order_of(model: xr.DataArray, array: xr.DataArray, dim: Hashable, both: str) -> xr.DataArray:
    advice = 'select the same ones, as with xarray.align(..., join="inner")'
    if model.sizes[dim] != array.sizes[dim]:
        raise ShapeError(f"{both} have {model.sizes[dim]} and {array.sizes[dim]} labels of {dim!r}: {advice}")
    if not (_has_index(model, dim) and _has_index(array, dim)):
        return array
    wanted, own = model.get_index(dim), array.get_index(dim)
    if wanted.nlevels > 1 and wanted.names != own.names:
        if set(wanted.names) != set(own.names):
            raise ShapeError(f"{both} stack {list(wanted.names)} and {list(own.names)} as {dim!r}")
        array = array.reorder_levels({dim: list(wanted.names)})
        own = array.get_index(dim)
    if wanted.equals(own):
        return array
    if not (wanted.is_unique and own.is_unique):
        raise ShapeError(f"{both} differ in their labels of {dim!r}, and some are repeated: {advice}")
    if (absent := ~wanted.isin(own)).any():
        raise ShapeError(f"{both} have different labels of {dim!r}, such as {wanted[absent][0]}: {advice}")
    return array.isel({dim: own.get_indexer(wanted)})


def _check_other_coordinates(first: xr.DataArray, second: xr.DataArray, both: str) -> None:
    """Where no index decides the order, the coordinates that both have are all there is to go by."""
    shared = [dim for dim in first.dims if dim in second.dims]
    by_position = {dim for dim in shared if not (_has_index(first, dim) and _has_index(second, dim))}
    for name in (name for name in first.coords if name in second.coords):
        one, other = first.coords[name].variable, second.coords[name].variable
        is_comparable = by_position & set(one.dims) and set(one.dims) == set(other.dims)
        if is_comparable and not one.equals(other.transpose(*one.dims)):
            raise ShapeError(
                f"{both} differ in the coordinate {name!r}, and no index says how to align them: make it "
                "one with swap_dims or set_index, or drop it to pair them by position"
            )

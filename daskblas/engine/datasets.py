"""xarray's objects as what `to_zarr` stores: the labels of a DataArray, and the arrays of a Dataset.

xarray is optional, and is not imported here: whoever has such an object has imported it.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import dask.array as da
import numpy as np
import zarr
from zarr.storage import MemoryStore

from daskblas.core.grid import halve
from daskblas.core.machine import Machine
from daskblas.errors import DtypeError, UsageError
from daskblas.operands.arguments import argument
from daskblas.operands.opened import warn
from daskblas.storage.consolidated import GROUP_FILES
from daskblas.storage.encoding import document_files, document_of
from daskblas.storage.group import SmallArray
from daskblas.storage.labels import Labels
from daskblas.storage.record import ATTRIBUTE

_SMALL_CHUNK = 2**22  # elements; part of the stored format
_SHAPES = "chunks", "shards"
_CODECS = "compressors", "filters", "serializer"
_BY_VARIABLE = {"dimension_names": "its dimensions", "fill_value": 'its encoding["_FillValue"]'}


def is_xarray(value: Any, kind: str) -> bool:
    return "xarray" in sys.modules and isinstance(value, getattr(sys.modules["xarray"], kind))


@dataclass(frozen=True)
class Labelled:
    """What `to_zarr` keeps of a DataArray, for callers that do without xarray."""

    values: Any
    labels: Labels


def with_labels(value: Any) -> tuple[Any, Labels | None]:
    """An array and its labels. An attribute that JSON cannot hold is left out, with a warning."""
    if isinstance(value, Labelled):
        return value.values, value.labels
    if not is_xarray(value, "DataArray"):
        return value, None
    attributes: dict[str, Any] = {}
    for key, x in _without_record(value.attrs).items():
        try:
            attributes |= json.loads(json.dumps({key: x}, default=_as_json))
        except (TypeError, ValueError):
            warn(f"the attribute {key!r} is not stored: zarr cannot hold a {type(x).__name__}", UserWarning)
    return value, Labels(tuple(map(str, value.dims)), attributes, is_whole=True)


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU" and value.dtype.char != "g":
        return value.tolist()
    raise TypeError


def _without_record(attributes: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: x for key, x in attributes.items() if key != ATTRIBUTE}


@dataclass(frozen=True)
class Variable:
    """One that tasks compute and write, with its options for `zarr.create_array`."""

    values: da.Array
    labels: Labels
    options: Mapping[str, Any]


@dataclass(frozen=True)
class EncodedDataset:
    attributes: dict[str, Any]
    computed: dict[str, Variable] = field(default_factory=dict)
    small: dict[str, SmallArray] = field(default_factory=dict)


class _Collector(dict[str, tuple[Any, zarr.Array]]):
    """In the place of xarray's writer, it keeps each variable's encoded values and its empty zarr array."""

    def add(self, source: Any, target: zarr.Array[Any], region: Any = None) -> None:
        self[target.basename] = source, target


def encoded(dataset: Any, options: Mapping[str, Any], zarr_format: int, machine: Machine) -> EncodedDataset:
    """Have xarray encode a Dataset into a store in memory, as its `to_zarr` would. Lazy values stay lazy."""
    _check(dataset, options)
    dataset, layouts = dataset.copy(), {}
    dataset.attrs = _without_record(dataset.attrs) | dict(options.get("attributes") or {})
    for name, variable in dataset.variables.items():
        variable.attrs = _without_record(variable.attrs)
        if (
            name in dataset.data_vars
            and variable.dtype.kind in "biufc"
            and isinstance(variable.dtype, np.dtype)
        ):
            bare = sys.modules["xarray"].DataArray(variable.copy(deep=False))
            bare.attrs, bare.encoding = {}, variable.encoding
            variable.data = argument(bare, name, machine).array
        layouts[name] = _layout(variable, zarr_format)
        coding = {key: x for key, x in variable.encoding.items() if key not in (*_SHAPES, *_CODECS)}
        # zarr's defaults change between releases, and a rerun compares. Lazy arrays are laid out later.
        plain = {"chunks": halve(tuple(max(n, 1) for n in variable.shape), _SMALL_CHUNK), "compressors": None}
        variable.encoding = coding | plain | (layouts[name] if variable.chunks is None else {})
    objects, arrays = dict[str, Any](), _Collector()
    try:
        store = sys.modules["xarray"].backends.ZarrStore.open_group(
            MemoryStore(objects), mode="w", zarr_format=zarr_format, safe_chunks=False
        )
        dataset.dump_to_store(store, writer=arrays)
        result = EncodedDataset(json.loads(json.dumps(store.zarr_group.attrs.asdict())))
        for name in sorted(arrays):
            values, array = arrays[name]
            if isinstance(values, da.Array) and not values.dtype.hasobject:
                own = _options(dataset, name, layouts[name], options)
                own |= {"fill_value": array.fill_value, "zarr_format": zarr_format}
                labels = replace(Labels.of(document_of(array)), is_whole=True)
                result.computed[name] = Variable(values, labels, own)
            else:
                result.small[name] = _small(array, np.asarray(values), objects)
    except UsageError:
        raise
    except (ValueError, TypeError, NotImplementedError, OverflowError) as error:
        reason = "; ".join(
            [str(error), *(note.partition(" with value")[0] for note in getattr(error, "__notes__", ()))]
        )
        raise UsageError(f"xarray cannot encode the Dataset for zarr: {reason}") from None
    return result


def _check(dataset: Any, options: Mapping[str, Any]) -> None:
    for option in _BY_VARIABLE.keys() & options.keys():
        raise UsageError(
            f"{option} cannot be given for a Dataset: each variable goes by {_BY_VARIABLE[option]}"
        )
    for option in (x for x in _SHAPES if isinstance(options.get(x), Mapping)):
        if unknown := [dim for dim in options[option] if dim not in dataset.dims]:
            raise UsageError(f"{option} names {unknown[0]!r}, but the dimensions are {tuple(dataset.dims)}")
    for name in dataset.variables:
        is_plain = isinstance(name, str) and name.strip(".") and not set(name) & set("/\\\0")
        if not is_plain or name in (*GROUP_FILES, ".zarray") or name.startswith(".daskblas-"):
            raise UsageError(f"an array of a zarr group cannot be called {name!r}: rename that variable")
    for dim in (dim for dim in dataset.dims if not isinstance(dim, str)):
        raise UsageError(f"zarr names dimensions by text: rename the dimension {dim!r}")
    for dim in (dim for dim in dataset.dims if dim in dataset.xindexes and dataset.xindexes.is_multi(dim)):
        raise DtypeError(
            f"zarr cannot hold the multi-index {dim!r}: call unstack({dim!r}), or reset_index({dim!r}) to "
            "store its levels as coordinates"
        )


def _layout(variable: Any, zarr_format: int) -> dict[str, Any]:
    """The chunks and codecs in a variable's encoding, unless they are left from another shape or format."""
    encoding, layout = variable.encoding, {}
    for key in (key for key in _SHAPES if encoding.get(key) is not None):
        sides = (encoding[key],) * variable.ndim if isinstance(encoding[key], int) else tuple(encoding[key])
        if len(sides) == variable.ndim and all(isinstance(n, int) for n in sides):
            layout[key] = sides
    if zarr_format == 2:
        layout.pop("shards", None)
    for key in (key for key in _CODECS if key in encoding and not (key == "serializer" and zarr_format == 2)):
        codecs = encoding[key] if isinstance(encoding[key], list | tuple) else [encoding[key]]
        if all(x is None or hasattr(x, "codec_id") == (zarr_format == 2) for x in codecs):
            layout[key] = encoding[key]
    return layout


def _options(dataset: Any, name: str, layout: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """For one variable: the caller's options, or else those of its encoding."""
    variable, options = dataset.variables[name], {key: x for key, x in given.items() if key != "attributes"}
    for key in (key for key in _SHAPES if isinstance(given.get(key), Mapping | tuple | list)):
        sides = given[key] if isinstance(given[key], Mapping) else _by_dimension(dataset, key, given[key])
        # A dimension that is not named is one chunk, in as many shards as it has chunks.
        whole = [max(n, 1) for n in variable.shape]
        usual = options["chunks"] if key == "shards" and isinstance(options.get("chunks"), tuple) else whole
        asked = [sides.get(dim, n) for dim, n in zip(variable.dims, usual, strict=True)]
        options[key] = tuple(n if side == -1 else side for side, n in zip(asked, whole, strict=True))
    is_reshaped = any(key in given for key in _SHAPES)
    options = {key: x for key, x in layout.items() if not (is_reshaped and key in _SHAPES)} | options
    return {key: x for key, x in options.items() if variable.ndim or key not in _SHAPES}


def _by_dimension(dataset: Any, option: str, sides: Any) -> dict[str, Any]:
    """A tuple goes by the data variables with that many dimensions, if those have the same ones."""
    fitting = {x.dims for x in dataset.data_vars.values() if x.ndim == len(sides)}
    if len(fitting) != 1:
        raise UsageError(f"{option} must map the names of dimensions to lengths, for this Dataset")
    return dict(zip(fitting.pop(), sides, strict=True))


def _small(array: zarr.Array[Any], values: Any, objects: Mapping[str, Any]) -> SmallArray:
    array.with_config({"write_empty_chunks": True})[...] = values
    document, prefix = document_of(array), f"{array.path}/"
    own = {key.removeprefix(prefix): x.to_bytes() for key, x in objects.items() if key.startswith(prefix)}
    return SmallArray(document, {key: own[key] for key in own.keys() - document_files(document).keys()})

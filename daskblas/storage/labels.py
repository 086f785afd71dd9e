"""The dimension names and attributes of an array, stored in the way that xarray reads them."""

from __future__ import annotations

import base64
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from daskblas.storage.encoding import Document
from daskblas.storage.record import ATTRIBUTE

PACKING_ATTRIBUTES = ("scale_factor", "add_offset", "_FillValue", "missing_value")
_DIMENSIONS = "_ARRAY_DIMENSIONS"  # zarr version 2 has no field for them
_DOUBLE = struct.Struct("<d")  # in version 3, a `_FillValue` of floats is that in base64


@dataclass(frozen=True)
class Labels:
    dims: tuple[Any, ...] | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    is_whole: bool = False
    """Whether a rerun removes all other attributes. Those of xarray's objects decide how values decode."""

    @classmethod
    def of(cls, document: Document) -> Labels:
        attributes = {key: x for key, x in document.get("attributes", {}).items() if key != ATTRIBUTE}
        is_v2 = document.get("zarr_format") == 2
        dims = attributes.pop(_DIMENSIONS, None) if is_v2 else document.get("dimension_names")
        return cls(tuple(dims) if isinstance(dims, list) else None, attributes)

    def for_other_values(self) -> Labels:
        """Without the attributes that say how to decode the stored values."""
        coding = {*PACKING_ATTRIBUTES, "dtype", "_Unsigned", "_Encoding", "calendar"}
        if " since " in str(self.attributes.get("units")) or "dtype" in self.attributes:
            coding.add("units")
        return Labels(self.dims, {key: x for key, x in self.attributes.items() if key not in coding})

    def added_to(self, options: Mapping[str, Any], dtype: np.dtype[Any], zarr_format: int) -> dict[str, Any]:
        """These labels as options of `zarr.create_array`, but for what `options` say themselves."""
        attributes, own = dict(self.attributes), dict[str, Any]()
        if self.dims is not None and zarr_format == 2:
            attributes[_DIMENSIONS] = list(self.dims)
        elif self.dims:
            own["dimension_names"] = self.dims
        if isinstance(fill := attributes.get("_FillValue"), int | float):
            if zarr_format == 2:
                own["fill_value"] = attributes.pop("_FillValue")
            elif dtype.kind in "fc":
                parts = [base64.b64encode(_DOUBLE.pack(x)).decode() for x in (fill, 0)]
                attributes["_FillValue"] = parts if dtype.kind == "c" else parts[0]
        given = options.get("attributes") or {}
        return (
            own
            | dict(options)
            | {"attributes": {**attributes, **given} if isinstance(given, Mapping) else given}
        )


def packing_in(attributes: Mapping[Any, Any]) -> tuple[str, ...]:
    """The attributes by which the values need decoding. Where NaN marks the gaps, there is nothing to do."""
    return tuple(name for name in PACKING_ATTRIBUTES if name in attributes and not _is_nan(attributes[name]))


def gaps_in(document: Document) -> list[Any]:
    """The stored values, other than NaN, that stand for a gap in a variable of a Dataset."""
    labels = Labels.of(document)
    missing = labels.attributes.get("missing_value")
    marks = [labels.attributes.get("_FillValue"), *(missing if isinstance(missing, list) else [missing])]
    if document["zarr_format"] == 2 and labels.dims is not None:
        marks.append(document["fill_value"])
    return [x for x in map(_decoded, marks) if isinstance(x, int | float | complex) and not _is_nan(x)]


def _decoded(value: Any) -> Any:
    """The number that a text stands for, or that a pair of texts does."""
    if isinstance(value, list) and len(value) == 2 and all(isinstance(x, str) for x in value):
        with suppress(TypeError):
            return complex(*map(_decoded, value))
    if isinstance(value, str):
        with suppress(ValueError):
            return float(value)
        with suppress(ValueError, struct.error):
            return _DOUBLE.unpack(base64.b64decode(value))[0]
    return value


def _is_nan(value: Any) -> bool:
    value = _decoded(value)
    return isinstance(value, float | complex | np.inexact) and bool(np.isnan(value))

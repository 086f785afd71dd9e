"""The command's arrays: opening a variable of a group, and taking an array of any shape as a matrix."""

from __future__ import annotations

import warnings
from argparse import Namespace
from collections.abc import Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

import daskblas
from daskblas.cli.command import Option
from daskblas.engine.datasets import Labelled
from daskblas.errors import PackedDataWarning, ShapeError, UsageError
from daskblas.matrices import sparse_layout, zarr_node
from daskblas.operands.arguments import stored_as_dask
from daskblas.operands.reshaping import Fold, folded, unfolded
from daskblas.storage.encoding import Document
from daskblas.storage.labels import Labels, gaps_in, packing_in
from daskblas.storage.locate import locate
from daskblas.storage.metadata import group_attributes, is_group, read_array, read_node
from daskblas.storage.reader import StoredArray

VARIABLE = Option(
    "--variable",
    "NAME",
    "the array to take, decoded, from a group or an HDF5 file; once for all of those, or once for each",
    action="append",
    default=[],
)
ROWS = Option(
    "--rows",
    "DIMS",
    "take an input as one matrix, whose rows run over these dimensions or axes: time, or 0,1",
    type=lambda text: text.split(","),
)


class Axes(NamedTuple):
    """The axes that make up one axis of a matrix."""

    names: Sequence[str | None]
    fold: Fold


def open_inputs(urls: dict[str, str], variables: list[str]) -> dict[str, Labelled]:
    """The arrays at `urls`, by the same keys. `variables` are those to take from groups and HDF5 files."""
    nodes = {key: zarr_node(locate(url)) for key, url in urls.items()}
    groups = [
        key for key, node in nodes.items() if not node or (is_group(node) and not _is_sparse(urls[key]))
    ]
    if variables and len(variables) != len(groups) and not (len(variables) == 1 and groups):
        for key in groups:
            if not nodes[key]:
                daskblas.open_matrix(urls[key])  # a path that is missing is the likelier cause
        raise UsageError(
            f"{len(groups)} of the inputs are groups, but --variable names {', '.join(variables)}"
        )
    chosen = dict(zip(groups, variables * len(groups), strict=False))
    return {key: _opened(url, nodes[key], chosen.get(key)) for key, url in urls.items()}


def _is_sparse(url: str, name: str | None = None) -> bool:
    node = read_node(folder := locate(url, name))
    return bool(node and is_group(node) and sparse_layout(str(folder), group_attributes(folder, node)))


def _opened(url: str, node: Document | None, name: str | None) -> Labelled:
    if node and not is_group(node):
        return Labelled(daskblas.from_zarr(url), Labels.of(node))
    if node and name and not _is_sparse(url, name):
        return _variable(url, name)
    try:
        with warnings.catch_warnings(action="error", category=PackedDataWarning):
            return Labelled(daskblas.open_matrix(url, name), Labels())
    except PackedDataWarning:
        raise UsageError(
            f"{url} holds packed values, which only --variable of a zarr group decodes"
        ) from None


def _variable(url: str, name: str) -> Labelled:
    """With its gaps as NaN and its values unpacked, by the CF conventions."""
    document = read_array(folder := locate(url, name))
    labels, gaps = Labels.of(document), gaps_in(document)
    x, attributes = stored_as_dask(StoredArray(folder, document)), labels.attributes
    if gaps or {"scale_factor", "add_offset"} & set(packing_in(attributes)):
        is_unsigned = attributes.get("_Unsigned") == "true" and x.dtype.kind == "i"
        values = x.astype(f"u{x.itemsize}") if is_unsigned else x
        values = values.astype(np.result_type(x.dtype, "f4" if x.dtype.kind in "fc" else "f8"))
        values = values * attributes.get("scale_factor", 1) + attributes.get("add_offset", 0)
        for gap in gaps:
            values = da.where(x == gap, values.dtype.type(np.nan), values)
        x = values
    return Labelled(x, labels)


class Matrix(NamedTuple):
    """An input as a routine takes it. Without `--rows` it is as stored, and so are the results."""

    values: da.Array
    rows: Axes | None = None
    columns: Axes | None = None


def matrix(args: Namespace, name: str, any_order: tuple[bool, bool] = (False, False)) -> Matrix:
    """The input `name` of a command that has `ROWS`. `any_order` is as for `folded`."""
    x, dims = getattr(args, name), args.labels[name].dims
    if args.rows is None:
        return Matrix(x)
    names = list(dims or [None] * x.ndim)
    rows = [_axis(text, names, name.upper()) for text in args.rows]
    if len(set(rows)) < len(rows):
        raise UsageError("--rows names an axis twice")
    columns = [i for i in range(x.ndim) if i not in rows]
    values, down, across = folded(x.transpose([*rows, *columns]), len(rows), any_order)
    return Matrix(values, Axes([names[i] for i in rows], down), Axes([names[i] for i in columns], across))


def _axis(text: str, names: list[Any], what: str) -> int:
    if text in names:
        return names.index(text)
    if text.isdecimal() and int(text) < len(names):
        return int(text)
    known = ", ".join(str(i if name is None else name) for i, name in enumerate(names))
    raise ShapeError(f"--rows names {text!r}, but the axes of {what} are {known or 'none'}")


def check_same_rows(a: Matrix, b: Matrix) -> None:
    if a.rows is None or b.rows is None:
        return
    for one, m, other, n in zip(
        a.rows.names, a.rows.fold.shape, b.rows.names, b.rows.fold.shape, strict=True
    ):
        if m != n or (one and other and one != other):
            raise ShapeError(
                f"--rows pairs {one or 'an axis'} ({m} long) of A with {other or 'one'} ({n}) of B"
            )


def with_axes(x: da.Array, *axes: Axes | str | None) -> da.Array | Labelled:
    """A result with the axes that its inputs had. A new axis is given by its name."""
    parts = [
        Axes([part], Fold((length,))) if isinstance(part, str) else part
        for part, length in zip(axes, x.shape, strict=False)
        if part is not None
    ]
    if len(parts) < len(axes):
        return x
    x, dims = unfolded(x, [part.fold for part in parts]), tuple(name for part in parts for name in part.names)
    return x if None in dims or len(set(dims)) < len(dims) else Labelled(x, Labels(dims))

"""Finding out what lies in a folder: an array, a group or nothing."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from daskblas.errors import AccessError, NotFoundError, StoreError
from daskblas.storage.encoding import Document, encoding_of, is_regular, parse_document, structure_of
from daskblas.storage.folder import Bytes, Folder

_MOST_NAMED = 20


def read_node(folder: Folder) -> Document | None:
    """The metadata of the array or group in `folder`, or None."""
    denials: list[AccessError] = []

    def get(key: str) -> Bytes | None:
        """Where objects may be read but not listed, S3 denies access to one that is absent."""
        try:
            return folder.get(key)
        except AccessError as error:
            denials.append(error)
            return None

    try:
        if (text := get("zarr.json")) is not None:
            return parse_document({"zarr.json": text})
        if folder.takes_any_key and (text := get(".zarray")) is not None:
            return parse_document(
                {".zarray": text, ".zattrs": (get if denials else folder.get)(".zattrs") or b""}
            )
        if folder.takes_any_key and (text := get(".zgroup")) is not None:
            return json.loads(bytes(text)) | {"node_type": "group"}
    except (ValueError, TypeError) as error:
        raise StoreError(f"the zarr metadata in {folder} is corrupt: {error}") from None
    if denials:
        raise denials[0]
    return None


def group_attributes(folder: Folder, document: Document) -> dict[str, Any]:
    """Version 2 keeps those of a group in an object of their own."""
    try:
        text = folder.get(".zattrs") if document.get("zarr_format") == 2 else None
        return dict(json.loads(bytes(text)) if text else document.get("attributes", {}))
    except (ValueError, TypeError) as error:
        raise StoreError(f"the zarr metadata in {folder} is corrupt: {error}") from None


def is_group(document: Document) -> bool:
    return document.get("node_type") == "group"


def read_array(folder: Folder) -> Document:
    document = read_node(folder)
    if document is None:
        raise NotFoundError(f"there is no zarr array at {folder}")
    if is_group(document):
        raise StoreError(f"{describe_group(folder)}: name one in the path or with component=")
    try:
        if not is_regular(document):
            raise ValueError("its chunks are not all of one shape, so open it with dask.array.from_zarr")
        encoding_of(structure_of(document))
    except Exception as error:  # zarr raises many kinds for metadata and codecs that it does not know
        raise StoreError(f"cannot use the zarr array at {folder}: {error}") from None
    return document


def describe_group(folder: Folder) -> str:
    names = list(islice(_arrays_below(folder), _MOST_NAMED + 1))
    listed = ", ".join(names[:_MOST_NAMED]) + (", ..." if len(names) > _MOST_NAMED else "")
    return f"{folder} is a group, not an array (its arrays: {listed or 'none'})"


def _arrays_below(folder: Folder) -> Iterator[str]:
    for name in folder.names():
        try:
            document = read_node(folder.child(name))
        except StoreError:  # a plain file
            continue
        if document is not None and is_group(document):
            yield from (f"{name}/{below}" for below in _arrays_below(folder.child(name)))
        elif document is not None:
            yield name

"""A group's own metadata, and its consolidated copy of the metadata of all that lies below it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from daskblas.errors import StoreError
from daskblas.storage.encoding import Document, document_files
from daskblas.storage.folder import Folder
from daskblas.storage.metadata import is_group, read_node

Nodes = dict[str, Document]
"""The metadata of arrays and groups, by their paths below a group."""

GROUP_FILES = ".zmetadata", ".zgroup", "zarr.json", ".zattrs"
"""In the order to delete them."""
_FIELD = "consolidated_metadata"


def new_group(zarr_format: int, attributes: Mapping[str, Any] | None = None) -> Document:
    return {"zarr_format": zarr_format, "node_type": "group", "attributes": dict(attributes or {})}


def with_attributes(folder: Folder, group: Document) -> Document:
    """`group` with its attributes, which version 2 keeps in an object of their own."""
    return {"attributes": _json_in(folder, ".zattrs") or {} if group["zarr_format"] == 2 else {}} | group


def consolidated_in(folder: Folder, group: Document) -> Nodes | None:
    """What the group in `folder` has consolidated; None if it is not a consolidated group."""
    if group["zarr_format"] != 2:
        return (group.get(_FIELD) or {}).get("metadata")
    if (stored := _json_in(folder, ".zmetadata")) is None:
        return None
    files, nodes = stored.get("metadata", {}), {}
    for key, fields in files.items():
        path, _, name = key.rpartition("/")
        if path and name in (".zarray", ".zgroup"):
            kind = {"node_type": "group"} if name == ".zgroup" else {}
            nodes[path] = fields | kind | {"attributes": files.get(f"{path}/.zattrs", {})}
    return nodes


def save_group(folder: Folder, group: Document, nodes: Nodes | None = None) -> None:
    """Store a group; with `nodes`, as a consolidated one."""
    files = _files_of(group)
    # zarr nests the paths rightly only if the members of a group follow each other.
    paths = sorted(nodes or (), key=lambda path: (path.count("/"), path.split("/")))
    if nodes is not None and group["zarr_format"] == 2:
        below = {f"{path}/{key}": x for path in paths for key, x in _files_of(nodes[path]).items()}
        files[".zmetadata"] = {"metadata": files | below, "zarr_consolidated_format": 1}
    elif nodes is not None:
        flat = {path: _inlined(nodes[path], {}) if is_group(nodes[path]) else nodes[path] for path in paths}
        files["zarr.json"] = _inlined(group, flat)
    for key, content in files.items():
        if content or nodes is not None:
            folder.put(key, json.dumps(content).encode())
    folder.sync(files)


def nodes_in(folder: Folder, names: list[str]) -> Nodes:
    """The arrays and groups that have these names in a folder, and all that those groups hold."""
    nodes = {}
    for name in (name for name in names if name not in GROUP_FILES and not name.startswith(".daskblas-")):
        try:
            node = read_node(child := folder.child(name))
        except StoreError:  # a plain file
            continue
        if node is not None:
            nodes[name] = with_attributes(child, node) if is_group(node) else node
        if node is not None and is_group(node) and not child.holds(folder):
            nodes |= {f"{name}/{path}": x for path, x in nodes_in(child, child.names()).items()}
    return nodes


def _files_of(node: Document) -> dict[str, Any]:
    if not is_group(node):
        return {key: json.loads(text) for key, text in document_files(node).items()}
    if node["zarr_format"] == 2:
        return {".zattrs": node.get("attributes", {}), ".zgroup": {"zarr_format": 2}}
    return {"zarr.json": {key: x for key, x in node.items() if key != _FIELD}}


def _inlined(group: Document, nodes: Nodes) -> Document:
    return group | {_FIELD: {"kind": "inline", "must_understand": False, "metadata": nodes}}


def _json_in(folder: Folder, key: str) -> Any:
    try:
        return None if (text := folder.get(key)) is None else json.loads(bytes(text))
    except ValueError as error:
        raise StoreError(f"the zarr metadata {key} in {folder} is corrupt: {error}") from None

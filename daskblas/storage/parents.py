"""The groups above an output: making those that are missing, and keeping consolidated ones true."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from daskblas.errors import AccessError, OutputExistsError, StoreError
from daskblas.storage import claim
from daskblas.storage.consolidated import Nodes, consolidated_in, new_group, save_group, with_attributes
from daskblas.storage.encoding import Document
from daskblas.storage.folder import PROBE, Folder
from daskblas.storage.labels import Labels
from daskblas.storage.locate import component_parts
from daskblas.storage.metadata import is_group, read_node

_ATTEMPTS = 30  # at a group's claim, each of about two seconds


@dataclass
class _Parent:
    folder: Folder
    path: str
    """Of the output, below this group."""
    node: Document | None

    @cached_property
    def listed(self) -> Nodes | None:
        return self.node and consolidated_in(self.folder, self.node)

    def apply(self, change: Callable[[Nodes], Nodes]) -> None:
        """Change the consolidated metadata as it is stored now."""
        group = read_node(self.folder)
        if group and (nodes := consolidated_in(self.folder, group)) is not None:
            self.listed = change(nodes)
            save_group(self.folder, with_attributes(self.folder, group), self.listed)


class Parents:
    """The groups from `root` down to the output's `folder`, which is `component` below it."""

    def __init__(self, root: Folder, component: str | None) -> None:
        parts = component_parts(component)
        self._root, self.folder = root, root.child("/".join(parts)) if parts else root
        self._groups: list[_Parent] = []
        for i in range(len(parts)):
            folder = root.child("/".join(parts[:i])) if i else root
            if (node := read_node(folder)) is not None and not is_group(node):
                raise StoreError(f"{folder} is an array, so it cannot hold the component {component!r}")
            self._groups.append(_Parent(folder, "/".join(parts[i:]), node))

    def look_higher(self) -> None:
        """Add the groups that hold `root`, since a path may lead into a group as a component does."""
        folder, path = self._root, [self._groups[0].path] if self._groups else []
        with suppress(StoreError):  # the user has not named these, and may have no right to read them
            while (above := folder.parent()) and (node := read_node(above[0])) and is_group(node):
                folder, path = above[0], [above[1], *path]
                self._groups.insert(0, _Parent(folder, "/".join(path), node))

    @property
    def zarr_format(self) -> int | None:
        """That of the nearest group that exists."""
        return next((x.node["zarr_format"] for x in reversed(self._groups) if x.node), None)

    @property
    def are_consolidated(self) -> bool:
        return any(x.listed is not None for x in self._groups)

    @property
    def stay_as_they_are(self) -> bool:
        return all(x.node is not None and x.listed is None for x in self._groups)

    def create(self, zarr_format: int, consolidated: bool = False) -> None:
        for x in (x for x in self._groups if x.node is None):
            x.node, x.listed = new_group(zarr_format), {} if consolidated else None
            save_group(x.folder, x.node, x.listed)

    def unlist(self) -> None:
        """Take the output out of consolidated metadata, which would describe it wrongly while it changes."""
        for x in (x for x in self._groups if x.path in (x.listed or ())):
            self._change(x, partial(_without, x.path))

    def enlist(self, node: Document, below: Nodes | None = None, *, is_new: bool = True) -> None:
        """Put the finished output into consolidated metadata. Unless it `is_new`, only where it is absent."""
        for i, x in enumerate(self._groups):
            if x.listed is None or not x.node or x.node["zarr_format"] != node["zarr_format"]:
                continue
            if (is_new or x.path not in x.listed) and not _would_spoil(x.listed, x.path, node):
                with suppress(AccessError):  # then it was never listed there, so nothing is out of date
                    self._change(x, partial(_with, x.path, node, below or {}, self._groups[i + 1 :]))

    def _change(self, parent: _Parent, change: Callable[[Nodes], Nodes]) -> None:
        """Runs that write other arrays of the group change the same object, so they take turns."""
        try:
            parent.folder.delete([PROBE])
        except AccessError:  # a claim would stay for good, and keep the next run out
            return parent.apply(change)
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                with claim.claimed(parent.folder, uuid.uuid4().hex, lambda _: None):
                    return parent.apply(change)
            except OutputExistsError:
                if not attempts_left:
                    raise


def _without(path: str, nodes: Nodes) -> Nodes:
    return {key: x for key, x in nodes.items() if not f"{key}/".startswith(f"{path}/")}


def _with(path: str, node: Document, below: Nodes, between: list[_Parent], nodes: Nodes) -> Nodes:
    groups = {path.removesuffix(f"/{x.path}"): with_attributes(x.folder, x.node) for x in between if x.node}
    return groups | _without(path, nodes) | {path: node} | {f"{path}/{key}": x for key, x in below.items()}


def _would_spoil(nodes: Nodes, path: str, node: Document) -> bool:
    """Whether xarray can open the other arrays of the group as a Dataset, but could not with this one."""
    group = path.rpartition("/")[0]
    others = [x for key, x in nodes.items() if key != path and key.rpartition("/")[0] == group]
    others = [x for x in others if not is_group(x) and x["shape"]]
    return not is_group(node) and bool(others) and _agree(others) and not _agree([*others, node])


def _agree(arrays: Iterable[Document]) -> bool:
    """Whether every dimension has a name, and every name one length."""
    sizes: dict[Any, int] = {}
    for array in arrays:
        dims = Labels.of(array).dims or ()
        if len(dims) != len(array["shape"]) or None in dims:
            return False
        if any(sizes.setdefault(dim, n) != n for dim, n in zip(dims, array["shape"], strict=True)):
            return False
    return True

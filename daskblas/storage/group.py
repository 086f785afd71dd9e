"""The life of an output that is a group of arrays. docs/formats.md specifies its marker.

The group's own metadata is stored last, so no reader opens an unfinished one. Until then a marker says whose
the folder is.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr
from zarr.buffer import default_buffer_prototype
from zarr.storage import MemoryStore, StorePath

from daskblas.errors import AccessError, OutputExistsError, StoreError
from daskblas.storage import claim
from daskblas.storage.consolidated import (
    GROUP_FILES,
    Nodes,
    consolidated_in,
    new_group,
    nodes_in,
    save_group,
    with_attributes,
)
from daskblas.storage.encoding import Document, document_files, document_of
from daskblas.storage.folder import Bytes, Folder
from daskblas.storage.local import PARTIAL_SUFFIX
from daskblas.storage.metadata import is_group, read_node
from daskblas.storage.output import Output, OutputChangedError, format_for, is_foreign
from daskblas.storage.parents import Parents
from daskblas.storage.record import record_in

MARKER = ".daskblas-unfinished.json"
FORMAT = 1


@dataclass(frozen=True)
class SmallArray:
    """An array that the client holds and stores itself, such as a coordinate. It gets no record."""

    document: Document
    objects: Mapping[str, Bytes]

    def is_in(self, folder: Folder, stored: Document) -> bool:
        """Whether `folder`, whose metadata is `stored`, has the same array."""
        found = {key: data for key in self.objects if (data := folder.get(key)) is not None}
        try:
            mine, other = _in_memory(self.document, self.objects), _in_memory(stored, found)
            if _text(document_of(mine)) != _text(document_of(other)):
                return False
            # A compressor need not give the same bytes twice.
            return found == self.objects or np.array_equal(
                mine[...], other[...], equal_nan=mine.dtype.kind in "fc"
            )
        except Exception:  # zarr and its codecs raise many kinds for what they cannot read
            return False

    def save(self, folder: Folder) -> None:
        """Once its metadata is there, it is whole. A store of zarr's keys alone must have that first."""
        parts = [self.objects, document_files(self.document)]
        for files in parts if folder.takes_any_key else reversed(parts):
            for key, data in files.items():
                folder.put(key, data)
            folder.sync(files)


class GroupOutput:
    """One group to write, at `component` below `root`. Its `members` are the arrays that tasks compute.

    Call `prepare`, which only checks; then, while it is `claimed`, `begin` before those do, and `finish`
    after them.
    """

    def __init__(self, root: Folder, component: str | None, options: Mapping[str, Any]) -> None:
        self._parents = Parents(root, component)
        self._parents.look_higher()
        self.folder = folder = self._parents.folder
        self._names = [name for name in folder.names() if not name.startswith(claim.PREFIX)]
        self._state = node, self._marker = self._look(self._names)
        if node is not None and not is_group(node):
            raise OutputExistsError(f"{folder} is an array, and a Dataset needs a group: write elsewhere")
        if node is None and self._marker is None and any(map(self._is_foreign, self._names)):
            raise OutputExistsError(
                f"{folder} holds files but no zarr group: choose another place for the output"
            )
        self._existing = node and with_attributes(folder, node)
        self._earlier = self._marker or self._existing or {}
        self.zarr_format = format_for(
            folder, options, self._earlier.get("zarr_format", self._parents.zarr_format)
        )
        self._nodes = nodes_in(folder, self._names)
        self._arrays = {name: x for name, x in self._nodes.items() if "/" not in name and not is_group(x)}

    def _is_foreign(self, name: str) -> bool:
        """Anything but what a run leaves if it is killed before its marker is there: claims on its arrays."""
        try:
            return is_foreign(name) and any(
                not x.startswith(claim.PREFIX) for x in self.folder.child(name).names()
            )
        except StoreError:  # a plain file
            return True

    def _look(self, names: list[str]) -> tuple[Document | None, dict[str, Any] | None]:
        """The metadata and the marker in the folder."""
        text = self.folder.get(MARKER) if MARKER in names else None
        try:
            marker = None if text is None else json.loads(bytes(text))
        except ValueError:
            raise StoreError(f"{MARKER} in {self.folder} is corrupt: delete the unfinished Dataset") from None
        if marker is not None and marker.get("format") != FORMAT:
            raise StoreError(f"{self.folder} was begun by a newer daskblas: upgrade daskblas")
        return read_node(self.folder) if names else None, marker

    def prepare(
        self,
        attributes: Mapping[str, Any],
        computed: Collection[str],
        small: Mapping[str, SmallArray],
        *,
        overwrite: bool,
        resume: bool,
    ) -> None:
        """Decide between creating, resuming and refusing; set `variables`, `members` and `replaced`."""
        self.variables = sorted([*computed, *small])
        self._known = self._variables_on_record()
        for name in (name for name in self._names if name in self.variables or name in self._known):
            self._check_place(name, name in computed)
        self.members = [Output(self.folder.child(name), None) for name in computed]
        self.replaced: dict[str, Output] = {}
        """The arrays to delete. Each computed one sees to its own place."""
        if overwrite:
            if others := sorted(self._arrays.keys() - self._known - set(self.variables)):
                raise OutputExistsError(
                    f"{self.folder} also holds {', '.join(others)}, which no Dataset of daskblas's put there "
                    "and which it will not delete: remove that, or write elsewhere"
                )
            self.replaced = {x: Output(self.folder.child(x), None) for x in self._arrays if x not in computed}
            for output in self.replaced.values():
                output.folder.check_deletable()
        else:
            self._check_same(attributes, small, resume)
        self._small = {name: x for name, x in small.items() if overwrite or name not in self._arrays}
        self._group = new_group(self.zarr_format, attributes)
        self._run = self._marker["run"] if self._marker and not overwrite else uuid.uuid4().hex

    def _variables_on_record(self) -> set[str]:
        """The arrays of the Dataset that daskblas wrote or began here."""
        if self._marker is not None:
            return set(self._marker["variables"])
        records = (record_in(x, self.folder.child(name)) for name, x in self._arrays.items())
        return {name for record in records if record for name in record.variables or ()}

    def _check_place(self, name: str, is_computed: bool) -> None:
        child = self.folder.child(name)
        if child.is_local and child.identity != f"{self.folder.identity}/{name}":
            raise OutputExistsError(
                f"{name} in {self.folder} is a link to {child}: remove it, or write elsewhere"
            )
        is_begun = self._marker is not None and name in self._known and name not in self._nodes
        if name in self.variables and not (is_computed or is_begun or name in self._arrays) and child.names():
            raise OutputExistsError(f"{child} is in the way of the variable {name!r}: write elsewhere")

    def _check_same(
        self, attributes: Mapping[str, Any], small: Mapping[str, SmallArray], resume: bool
    ) -> None:
        if (self._arrays or self._marker) and not resume:
            raise self._refusal("already exists")
        if (held := self._known or set(self._arrays)) and held != set(self.variables):
            raise self._refusal(f"holds other variables ({', '.join(sorted(held))})")
        if not self._known and (others := self._earlier.get("attributes", {}).keys() - attributes.keys()):
            raise self._refusal(f"has attributes that the Dataset lacks ({', '.join(sorted(others))})")
        if self._earlier.get("zarr_format", self.zarr_format) != self.zarr_format:
            raise self._refusal("is a group of another version of zarr")
        for name in sorted(small.keys() & self._arrays.keys()):
            if not small[name].is_in(self.folder.child(name), self._arrays[name]):
                raise self._refusal(f"holds other values, attributes or another encoding of {name!r}")

    def _refusal(self, reason: str) -> OutputExistsError:
        return OutputExistsError(f"{self.folder} {reason}: pass overwrite=True to replace it")

    @property
    def is_done(self) -> bool:
        """Whether there is nothing to do here, unless for the computed arrays."""
        if self._existing is None or self._marker is not None or self._small or self.replaced:
            return False
        is_consolidated = consolidated_in(self.folder, self._existing) is not None
        is_same = all(_text(self._existing[key]) == _text(x) for key, x in self._group.items())
        return is_same and (is_consolidated or not self.folder.takes_any_key)

    def claimed(self) -> AbstractContextManager[None]:
        """As for an `Output`."""

        def check(names: list[str]) -> None:
            if _text(self._look(names)) != _text(self._state):
                raise OutputChangedError

        return claim.claimed(self.folder, self._run, check) if self.folder.takes_any_key else nullcontext()

    def begin(self) -> None:
        """Hide the group from readers, delete what it replaces, and store the small arrays."""
        self._parents.unlist()
        self._parents.create(self.zarr_format, consolidated=self.folder.takes_any_key)
        if self.folder.takes_any_key:
            self._mark(sorted({*self.variables, *self.replaced}))
            self._hide()
        else:  # its transaction hides the group
            save_group(self.folder, self._group)
        for name, output in self.replaced.items():
            output.empty(self._run)
            if self.folder.takes_any_key:
                self.folder.delete(f"{name}/{key}" for key in reversed(document_files(self._arrays[name])))
        if self.folder.takes_any_key and self.replaced.keys() - set(self.variables):
            self._mark(self.variables)
        for name, array in self._small.items():
            array.save(self.folder.child(name))

    def _mark(self, variables: list[str]) -> None:
        group = {key: self._group[key] for key in ("zarr_format", "attributes")}
        self.folder.put(
            MARKER, json.dumps({"format": FORMAT, "run": self._run, "variables": variables} | group).encode()
        )
        self.folder.sync([MARKER])

    def _hide(self) -> None:
        """A group that holds other groups stays, for their sake, but lists only those."""
        kept = self._own_format({path: x for path, x in self._nodes.items() if path not in self._arrays})
        is_kept = bool(kept) and self._earlier.get("zarr_format") == self.zarr_format
        if is_kept:
            save_group(self.folder, self._group, kept)
        else:
            self.folder.delete(name for name in GROUP_FILES if name in self._names)
            self.folder.sync([MARKER])

    def _own_format(self, nodes: Nodes) -> Nodes:
        return {path: x for path, x in nodes.items() if x["zarr_format"] == self.zarr_format}

    def finish(self) -> None:
        """Store the group's metadata, consolidated, now that all its arrays are finished."""
        if not self.folder.takes_any_key:
            return
        names = self.folder.names()
        nodes = self._own_format(nodes_in(self.folder, names))
        if absent := [name for name in self.variables if name not in nodes]:
            raise StoreError(f"{', '.join(absent)} of {self.folder} went missing: run the call again")
        save_group(self.folder, self._group, nodes)
        try:
            self.folder.delete([*(name for name in names if name.endswith(PARTIAL_SUFFIX)), MARKER])
        except AccessError:  # writing needs no right to delete
            self.folder.put(MARKER, b"null")
        self._parents.enlist(self._group, nodes)

    def confirm(self) -> None:
        """As for an `Output`."""
        self._parents.enlist(self._group, self._own_format(self._nodes), is_new=False)


def _in_memory(document: Document, objects: Mapping[str, Bytes]) -> zarr.Array[Any]:
    buffers = {key: default_buffer_prototype().buffer.from_bytes(bytes(x)) for key, x in objects.items()}
    return zarr.Array.from_dict(StorePath(MemoryStore(buffers)), document)


def _text(value: Any) -> str:
    """For comparing JSON values, in which NaN equals itself."""
    return json.dumps(value, sort_keys=True)

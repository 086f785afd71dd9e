"""The life of an output: what is there, whether it resumes, its creation and its completion."""

from __future__ import annotations

import json
import math
import re
import uuid
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.storage import MemoryStore

from daskblas.core.grid import Shape, ceil_div
from daskblas.core.limits import check_chunks
from daskblas.core.machine import MOST_LANES
from daskblas.core.meter import current_meter
from daskblas.errors import AccessError, DtypeError, OutputExistsError, StoreError, UsageError
from daskblas.storage import claim
from daskblas.storage.block_log import Block, BlockLog, Digests, blocks_in, content_of, is_entry
from daskblas.storage.encoding import (
    Document,
    document_files,
    document_of,
    encoding_of,
    is_regular,
    structure_of,
)
from daskblas.storage.folder import Folder, Stamp
from daskblas.storage.labels import Labels
from daskblas.storage.lanes import for_each
from daskblas.storage.local import PARTIAL_SUFFIX
from daskblas.storage.metadata import describe_group, is_group, read_node
from daskblas.storage.parents import Parents
from daskblas.storage.reader import StoredArray
from daskblas.storage.record import ATTRIBUTE, Record, fields_in, record_in
from daskblas.storage.writer import Writer

_NOT_OPTIONS = {"shape", "dtype", "data", "store", "name", "write_data"}
_CHUNK_KEY = re.compile(r"(c|\d+)([./]\d+)*")
_DELETIONS = 4


class OutputChangedError(Exception):
    """Another run came and went after the output was looked at."""


def new_document(shape: Shape, dtype: np.dtype[Any], chunks: Shape, options: Mapping[str, Any]) -> Document:
    """The metadata that `zarr.create_array` makes of `options`, with `chunks` unless they say otherwise."""
    if fixed := sorted(_NOT_OPTIONS & options.keys()):
        raise UsageError(
            f"{', '.join(fixed)} cannot be given: the array to write and its location decide that"
        )
    if dtype.hasobject or dtype.char in "gG":
        raise DtypeError(f"arrays of dtype {dtype} cannot be written to zarr")
    shards = options.get("shards")
    if isinstance(shards, tuple | list) and len(shards) == len(chunks):
        chunks = tuple(c if s % c == 0 else s for c, s in zip(chunks, shards, strict=True))
    defaults: dict[str, Any] = {"chunks": chunks, "compressors": None}
    if dtype.kind in "fc":
        defaults["fill_value"] = complex(np.nan, np.nan) if dtype.kind == "c" else np.nan
    elif options.get("zarr_format") == 2:
        defaults["fill_value"] = None  # xarray would mask a 0
    try:
        document = document_of(
            zarr.create_array(MemoryStore(), shape=shape, dtype=dtype, **defaults | dict(options))
        )
        if not is_regular(document) or 0 in encoding_of(structure_of(document)).object.shape:
            raise ValueError("all chunks must have one shape, and not an empty one")
        if options.get("filters"):  # zarr finds out that one does not suit the dtype only when it writes
            shaping = {"chunks", "shards", "config"}
            if any(codec["name"] == "sharding_indexed" for codec in document.get("codecs", ())):
                shaping.add("serializer")
            trial = {name: value for name, value in options.items() if name not in shaping}
            zarr.create_array(MemoryStore(), data=np.ones((2,) * len(shape), dtype), **trial)
    except (ValueError, TypeError, ArithmeticError) as error:
        raise UsageError(f"cannot create a zarr array of shape {shape} with these options: {error}") from None
    check_chunks(
        "the output", math.prod(map(ceil_div, shape, encoding_of(structure_of(document)).object.shape))
    )
    document["attributes"].pop(ATTRIBUTE, None)
    return document


class Output:
    """One zarr array to write, at `component` below `root`.

    Call `prepare` and `identify`, which only check; then, while it is `claimed`, `begin`, the tasks that use
    its `writer`, and `finish`.
    """

    def __init__(self, root: Folder, component: str | None) -> None:
        self._parents = Parents(root, component)
        self.folder = folder = self._parents.folder
        names = [name for name in folder.names() if not name.startswith(claim.PREFIX)]
        self.existing = read_node(folder) if names else None
        if self.existing is not None and is_group(self.existing):
            raise OutputExistsError(f"{describe_group(folder)}: name an array in it with component=")
        if self.existing is None and any(map(is_foreign, names)):
            raise OutputExistsError(
                f"{folder} holds files but no zarr array: choose another place for the output"
            )

    def look_for_group(self, labels: Labels | None) -> None:
        """Find a group that the path leads into, if it may list the array there or could list this one."""
        if self.existing is not None or labels is not None:
            self._parents.look_higher()

    def overlaps(self, array: StoredArray) -> bool:
        """Whether writing here could damage `array`."""
        if self.existing is None:  # then the same name is another server's array
            return array.folder.holds(self.folder) and not self.folder.holds(array.folder)
        if array.folder.identity is None or self.folder.identity is None:
            # With no telling where one of them lies, the same metadata has to count as the same array.
            return is_regular(self.existing) and _same_structure(self.existing, array.structure)
        return array.folder.holds(self.folder) or self.folder.holds(array.folder)

    def prepare(
        self,
        shape: Shape,
        dtype: np.dtype[Any],
        chunks: Shape,
        options: Mapping[str, Any],
        labels: Labels | None = None,
        variables: list[str] | None = None,
        *,
        overwrite: bool,
        resume: bool,
    ) -> None:
        """Decide between creating, resuming and refusing; set `writer` and `missing`.

        `variables` goes into a new record.
        """
        self.is_resuming = self.existing is not None and not overwrite
        if self.existing is not None and self.is_resuming:
            self._record = self._resumable(self.existing, resume)
            # Runs of format 1 stored no labels. Adding them would change the stamp of a finished result.
            if labels is None or self._record.format == 1:
                labels = Labels(Labels.of(self.existing).dims)
            options = self._completed(options, dtype, labels, self.existing["zarr_format"])
            encoding = encoding_of(structure_of(self.existing))
            # The chunks that the first run chose stand, whatever today's workers would suggest.
            wanted = new_document(shape, dtype, encoding.chunk.shape, options)
            if not _same_structure(wanted, structure_of(self.existing)):
                raise self._refusal(
                    "holds a result of another shape, dtype, chunking, encoding or dimension names"
                )
            kept = {*wanted["attributes"], ATTRIBUTE} if labels.is_whole else self.existing["attributes"]
            attributes = {key: x for key, x in self.existing["attributes"].items() if key in kept}
            attributes |= wanted["attributes"]
            self._has_attributes = json.dumps(attributes) == json.dumps(self.existing["attributes"])
            self._document: Document = self.existing | {"attributes": attributes}
        else:
            self._record = Record(complete=False, run=uuid.uuid4().hex, fingerprint=None, variables=variables)
            options = self._completed(
                options, dtype, labels or self._inherited(shape), self._parents.zarr_format
            )
            self._document = new_document(shape, dtype, chunks, options)
        self.writer = Writer(self.folder, structure_of(self._document), self._record.run)
        self.block_log = BlockLog(self.folder, self._record.run)
        listing = self.folder.listing() if self.is_resuming else {}
        self.missing, self._logged = self._absent(listing), self.block_log.entries(listing)
        self._digests: Digests = {}

    def _completed(
        self, options: Mapping[str, Any], dtype: np.dtype[Any], labels: Labels, usual_format: int | None
    ) -> dict[str, Any]:
        zarr_format = format_for(self.folder, options, usual_format)
        return labels.added_to(options, dtype, zarr_format) | {"zarr_format": zarr_format}

    def _inherited(self, shape: Shape) -> Labels:
        """Bare values that replace a variable of a group take over its labels, so the group still opens."""
        if self.existing is None or self._parents.zarr_format is None or self.existing["shape"] != [*shape]:
            return Labels()
        old = Labels.of(self.existing)
        is_variable = old.dims is not None and self._parents.are_consolidated
        return old.for_other_values() if is_variable else Labels(old.dims)

    def _resumable(self, existing: Document, resume: bool) -> Record:
        record = record_in(existing, self.folder)
        if record is None or not resume:
            raise self._refusal("already exists")
        return record

    @property
    def earlier(self) -> dict[str, Any]:
        """The fields of the record that was found here, of whatever format; empty if there was none."""
        return fields_in(self.existing) if self.existing else {}

    @property
    def fingerprint(self) -> str | None:
        """The fingerprint on record, which until `identify` is that of the run to be resumed."""
        return self._record.fingerprint

    def identify(
        self, fingerprint: str | None, digests: Callable[[list[Block]], Digests] | None = None
    ) -> None:
        """Say what will be written; refuse if what is there came from anything else.

        `digests` computes the blocks on record, of operands that are known by their content.
        """
        if self.existing is not None and not self.is_resuming:
            self.folder.check_deletable()
        held = "holds a finished result" if self._record.complete else "holds an unfinished result"
        if self.is_resuming and None in (fingerprint, self._record.fingerprint):
            raise self._refusal(f"{held}, and its inputs cannot be fingerprinted to tell if they were these")
        if self.is_resuming and fingerprint != self._record.fingerprint:
            raise self._refusal(
                f"{held} of another computation, or of inputs that have changed, or of a QR, SVD, eigh or "
                "least squares whose method differs because it had another memory budget"
            )
        used = blocks_in(self._record.content)
        if digests and (blocks := sorted({*used, *(block for block, _ in self._logged)})):
            self._digests = now = digests(blocks)
            differs = content_of({block: now[block] for block in used}) != self._record.content
            if differs or any(now[block] != digest for block, digest in self._logged):
                raise self._refusal(f"{held} of an operand whose blocks now have other values")
        self._record = replace(self._record, fingerprint=fingerprint)

    def _refusal(self, reason: str) -> OutputExistsError:
        return OutputExistsError(f"{self.folder} {reason}: pass overwrite=True to replace it")

    def _absent(self, listing: Mapping[str, Stamp]) -> NDArray[np.bool_]:
        """By object, whether it is still to be written. A machine that crashes can leave short files."""
        encoding = self.writer.encoding
        absent = np.ones([len(edges) - 1 for edges in self.writer.grid], bool)
        size = encoding.object.nbytes if encoding.object.plain is not None else None
        for index in np.ndindex(absent.shape) if listing else ():
            stamp = listing.get(encoding.key(index))
            absent[index] = stamp is None or stamp.size == 0 or (size is not None and 0 < stamp.size != size)
        return absent

    @property
    def is_done(self) -> bool:
        return self._record.complete and not self.missing.any() and self._has_attributes

    @property
    def can_resume(self) -> bool:
        return self._record.fingerprint is not None

    def claimed(self) -> AbstractContextManager[None]:
        """Within the block, no other run starts here. Raises if one is here, or has been since `prepare`."""

        def check(names: list[str]) -> None:
            now = read_node(self.folder) if names else None
            if json.dumps(now) != json.dumps(self.existing):
                raise OutputChangedError

        # A store of zarr's keys alone has transactions instead.
        if not self.folder.takes_any_key:
            return nullcontext()
        return claim.claimed(self.folder, self._record.run, check)

    def begin(self) -> None:
        """Make the groups above the array, delete what it replaces, and record it as unfinished."""
        self._parents.unlist()
        self._parents.create(self._document["zarr_format"])
        if self.existing is not None and not self.is_resuming:
            self.empty(self._record.run)
        if not self.is_resuming or self._record.complete or not self._has_attributes:
            self._save(replace(self._record, complete=False), self._document)
        if self.existing is not None and self.existing["zarr_format"] != self._document["zarr_format"]:
            self.folder.delete(reversed(document_files(self.existing)))
        self.folder.prepare_for_tasks()

    def empty(self, run: str) -> None:
        """Delete the values of the array that is there."""
        assert self.existing is not None
        if self.folder.takes_any_key:
            # Killed at any point, this leaves an array that neither looks finished nor resumes.
            self._save(Record(False, run, None), self.existing)
            self._delete_objects()
        else:
            # Its chunks go with it. Every task's fork would hand back the deletions of single ones.
            self.folder.delete(document_files(self.existing))

    def _delete_objects(self) -> None:
        """Delete the old chunks until none is left, since writes of the run before may still be arriving."""
        for attempt in range(_DELETIONS + 1):
            left = [
                key
                for key in self.folder.listing()
                if _CHUNK_KEY.fullmatch(key.rsplit(".", 2)[0] if key.endswith(PARTIAL_SUFFIX) else key)
                or is_entry(key)
            ]
            if attempt and not left:
                return
            self.folder.delete(left)
        raise StoreError(f"cannot delete {len(left)} old objects of {self.folder}, such as {left[0]}")

    def finish(self) -> None:
        """Mark the array finished, if the store really has every object."""
        record, _ = self.writer.check_ownership()
        listing = self.folder.listing()
        entries = self.block_log.entries(listing)
        current_meter().add(requests=len(set(entries) - set(self._logged)))
        digests = self._digests | dict(entries)
        # A second copy of this run that has finished has deleted its entries, so they cannot be compared.
        if len({*entries, *self._digests.items()}) > len(digests) or (entries and record.complete):
            self.abandon()
            raise StoreError(
                f"a block of an operand of {self.folder} was computed twice, and may have had two values: "
                "make its function pure or write it with to_zarr first, and pass overwrite=True"
            )
        if absent := int(self._absent(listing).sum()):
            raise StoreError(
                f"{absent} objects of {self.folder} did not arrive: is it on storage that all share?"
            )
        self.folder.delete(key for key in listing if key.endswith(PARTIAL_SUFFIX))
        self.folder.sync(filter(_CHUNK_KEY.fullmatch, listing))
        content = record.content if record.complete else content_of(digests)
        document = self._save(replace(record, complete=True, content=content), self._document)
        with suppress(AccessError):
            self.folder.delete(filter(is_entry, listing))
        self._parents.enlist(document)

    def confirm(self) -> None:
        """For an output that `is_done`: a run may have been killed just before it told the groups above."""
        assert self.existing is not None
        self._parents.enlist(self.existing, is_new=False)

    def abandon(self) -> None:
        """Make sure that what is stored is never resumed."""
        self.writer.check_ownership()
        self._save(Record(False, self._record.run, None), self._document)

    def _save(self, record: Record, document: Document) -> Document:
        document = record.save(self.folder, document)
        self.folder.sync(document_files(document))
        return document


def for_each_output(action: Callable[[Output], object], outputs: Collection[Output]) -> None:
    """Behind a link they wait for their answers together, unless they could change the same object."""
    are_apart = all(
        x.folder.takes_any_key and not x.folder.is_local and x._parents.stay_as_they_are for x in outputs
    )
    for_each(action, outputs, MOST_LANES if are_apart else 1)


def format_for(folder: Folder, options: Mapping[str, Any], usual: int | None) -> int:
    """The version of zarr to write: that of `options`, or else the `usual` one here, or else zarr's."""
    zarr_format = options.get("zarr_format") or usual or zarr.config.get("default_zarr_format")
    if zarr_format not in (2, 3):
        raise UsageError(f"zarr_format must be 2 or 3, not {zarr_format!r}")
    if zarr_format == 2 and not folder.takes_any_key:
        raise UsageError(f"{folder} holds only zarr version 3")
    return zarr_format


def _same_structure(document: Document, structure: str) -> bool:
    return encoding_of(structure_of(document)).canonical == encoding_of(structure).canonical


def is_foreign(name: str) -> bool:
    """Anything but what a run leaves if it is killed while it creates its array."""
    return name != ".zattrs" and not name.endswith(PARTIAL_SUFFIX)

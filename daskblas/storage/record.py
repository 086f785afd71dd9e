"""The record that daskblas keeps in the attributes of its results. docs/formats.md specifies it."""

from __future__ import annotations

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from daskblas.errors import StoreError
from daskblas.storage.encoding import Document, document_files
from daskblas.storage.folder import Folder

ATTRIBUTE = "daskblas"
FORMAT = 2
_OPTIONAL = "witness", "content", "variables"


@dataclass(frozen=True)
class Record:
    complete: bool
    run: str
    """Drawn when the array is created, and kept by every run that resumes it."""
    fingerprint: str | None
    """Of the recipe and the inputs. With None the array never resumes."""
    witness: str | None = None
    """A digest of the factors that the stored tiles were made with, since rounding may give others."""
    content: Any = None
    """For inputs that are known by their content: which blocks were used, and their digest."""
    variables: list[str] | None = None
    """In one array of a Dataset: the names of all its arrays."""
    format: int = FORMAT
    """A run keeps the format that it began in, so the release that began it can still read it."""

    def added_to(self, document: Document, folder: Folder) -> Document:
        fields: Any = {name: getattr(self, name) for name in ("format", "complete", "run", "fingerprint")}
        fields |= {name: x for name in _OPTIONAL if (x := getattr(self, name)) is not None}
        if self.format > 1:
            fields["array"] = _digest_of_array(document, folder, self.run)
            # NetCDF takes only text. But a release that knows only format 1 would overlook text, and read the
            # holes in an unfinished result.
            fields = json.dumps(fields, separators=(",", ":")) if self.complete else fields
        return document | {"attributes": document["attributes"] | {ATTRIBUTE: fields}}

    def save(self, folder: Folder, document: Document) -> Document:
        """Store `document` with this record in it, and return that."""
        document = self.added_to(document, folder)
        for key, content in document_files(document).items():
            folder.put(key, content)
        return document


def fields_in(document: Document) -> dict[str, Any]:
    """The fields of the attribute, of whatever format and whichever array it is about; or none."""
    fields: Any = document.get("attributes", {}).get(ATTRIBUTE)
    if isinstance(fields, str):
        with suppress(ValueError):
            fields = json.loads(fields)
    return fields if isinstance(fields, dict) and "format" in fields else {}


def record_in(document: Document, folder: Folder) -> Record | None:
    """The record of the array in `folder`. One that came along with another array's attributes is none."""
    if not (fields := fields_in(document)):
        return None
    if fields["format"] not in (1, FORMAT):
        raise StoreError(
            f"{folder} was written by a newer daskblas (record format {fields['format']}): upgrade daskblas"
        )
    run = str(fields.get("run"))
    is_in_place = fields["format"] == 1 or fields.get("array") == _digest_of_array(document, folder, run)
    if not (is_in_place or _was_moved(document, folder)):
        return None
    optional = {name: fields.get(name) for name in _OPTIONAL}
    return Record(
        fields.get("complete") is True, run, fields.get("fingerprint"), **optional, format=fields["format"]
    )


def _digest_of_array(document: Document, folder: Folder, run: str) -> str:
    """Of its place, and of those parts of its layout which every release of zarr spells alike."""
    if document["zarr_format"] == 2:
        layout = [document["chunks"], [(document.get("compressor") or {}).get("id")]]
    else:
        chunks = document["chunk_grid"].get("configuration", {}).get("chunk_shape")
        layout = [chunks, [codec["name"] for codec in document["codecs"]]]
    return hashlib.sha256(json.dumps([run, folder.identity or str(folder), *layout]).encode()).hexdigest()[
        :16
    ]


def _was_moved(document: Document, folder: Folder) -> bool:
    """Whether the attributes are stored in the very bytes that `Record.save` gives, as in a copied folder.

    A library that carries them over to a new array lays its JSON out in its own way.
    """
    text = bytes(folder.get(next(iter(document_files(document)))) or b"")
    with suppress(ValueError):
        return json.dumps(json.loads(text)).encode() == text
    return False


def metadata_bytes(structure: str) -> int:
    """About how long the metadata of an array is, with a record."""
    return len(structure) + 210

"""The record that daskblas keeps in the attributes of its results. docs/formats.md specifies it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from daskblas.errors import StoreError
from daskblas.storage.encoding import Document, document_files
from daskblas.storage.folder import Folder

ATTRIBUTE = "daskblas"
FORMAT = 1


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

    def added_to(self, document: Document) -> Document:
        fields = {
            "format": FORMAT,
            "complete": self.complete,
            "run": self.run,
            "fingerprint": self.fingerprint,
        } | {name: x for name in ("witness", "content") if (x := getattr(self, name)) is not None}
        return document | {"attributes": document["attributes"] | {ATTRIBUTE: fields}}

    def save(self, folder: Folder, document: Document) -> None:
        for key, content in document_files(self.added_to(document)).items():
            folder.put(key, content)


def record_in(document: Document, where: object) -> Record | None:
    fields: Any = document["attributes"].get(ATTRIBUTE)
    if not isinstance(fields, dict) or "format" not in fields:
        return None
    if fields["format"] != FORMAT:
        raise StoreError(
            f"{where} was written by a newer daskblas (record format {fields['format']}): upgrade daskblas"
        )
    return Record(
        fields.get("complete") is True,
        str(fields.get("run")),
        fields.get("fingerprint"),
        fields.get("witness"),
        fields.get("content"),
    )


def metadata_bytes(structure: str) -> int:
    """About how long the metadata of an array is, with a record."""
    return len(structure) + 180

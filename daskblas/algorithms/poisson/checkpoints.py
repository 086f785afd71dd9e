"""Where an iteration keeps its state between rounds. docs/formats.md specifies the format."""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass

from daskblas.errors import OutputExistsError, OverlapError, StoreError
from daskblas.storage import claim
from daskblas.storage.folder import Folder
from daskblas.storage.local import PARTIAL_SUFFIX
from daskblas.storage.reader import StoredArray

FORMAT = 1
_DOCUMENT = "daskblas-checkpoint.json"
_STATE = re.compile(r"state-\d+")


@dataclass(frozen=True)
class Progress:
    gap: float
    """That of the recurrence in use."""
    restart: int = 0
    """The step at which the recurrence began."""
    scale: float = 1.0
    residuals: tuple[float, ...] = ()
    """One for each sweep so far. A sweep finds the residual of the iterate that it starts from."""

    @property
    def sweeps(self) -> int:
        return len(self.residuals)


def _is_transient(name: str) -> bool:
    return name.endswith(PARTIAL_SUFFIX) or name.startswith(claim.PREFIX)


class Checkpoints:
    """A state is written in full, then named in the document, and only then is the one before removed."""

    def __init__(self, folder: Folder, overwrite: bool = False) -> None:
        self.folder, self._overwrite = folder, overwrite
        self._fingerprint: str | None = None
        self._found: bytes | None = None

    def begin(
        self, fresh: Progress, identify: Callable[[str | None], str | None], inputs: Iterable[StoredArray]
    ) -> Progress:
        """The progress to go on from. This only checks: `commit` makes the first change.

        `identify` gives the problem's fingerprint, from the one on record if there is any.
        """
        for array in inputs:
            if self.folder.holds(array.folder) or array.folder.holds(self.folder):
                raise OverlapError(f"the checkpoint {self.folder} overlaps the input {array.folder}")
        self._found = data = self._document()
        if data is None and not all(map(_is_transient, self.folder.names())):
            raise OutputExistsError(f"{self.folder} holds files but no checkpoint: choose another place")
        if data is not None and not self._overwrite and (progress := self._resumable(data, identify)):
            return progress
        self._fingerprint = identify(None)
        return fresh

    def claimed(self) -> AbstractContextManager[None]:
        """Within the block, no other run starts here. Raises if one is here, or has been since `begin`."""

        def check(names: list[str]) -> None:
            if self._document() != self._found:
                raise OutputExistsError(f"another run has just written {self.folder}: call again")

        return claim.claimed(self.folder, uuid.uuid4().hex, check)

    def _document(self) -> bytes | None:
        return None if (data := self.folder.get(_DOCUMENT)) is None else bytes(data)

    def _resumable(self, data: bytes, identify: Callable[[str | None], str | None]) -> Progress | None:
        advice = "pass overwrite=True to replace it"
        try:
            document = json.loads(data)
            if document["format"] != FORMAT:
                raise StoreError(
                    f"{self.folder} was written by a newer daskblas "
                    f"(checkpoint format {document['format']}): upgrade daskblas"
                )
            fingerprint, residuals = document["fingerprint"], tuple(map(float, document["residuals"]))
            progress = Progress(
                float(document["gap"]), int(document["restart"]), document["scale"], residuals
            )
        except (ValueError, KeyError, TypeError):
            raise StoreError(f"the checkpoint {self.folder} is damaged: {advice}") from None
        if not progress.sweeps:
            return None
        self._fingerprint = identify(fingerprint)
        if None in (fingerprint, self._fingerprint):
            reason = "and its inputs cannot be fingerprinted to tell if they were these"
            raise OutputExistsError(f"{self.folder} holds a checkpoint, {reason}: {advice}")
        if fingerprint != self._fingerprint:
            reason = "another problem, or of inputs that have changed"
            raise OutputExistsError(f"{self.folder} holds a checkpoint of {reason}: {advice}")
        self.state(progress)
        return progress

    def place(self, sweeps: int) -> Folder:
        return self.folder.child(f"state-{sweeps}")

    def state(self, progress: Progress) -> StoredArray:
        return StoredArray.open(self.place(progress.sweeps))

    def commit(self, progress: Progress) -> None:
        document = {"format": FORMAT, "fingerprint": self._fingerprint, **asdict(progress)}
        self.folder.put(_DOCUMENT, json.dumps(document).encode())
        self.folder.sync([_DOCUMENT])
        for name in filter(_STATE.fullmatch, self.folder.names()):
            if name != f"state-{progress.sweeps}":
                self.folder.child(name).remove()

"""The scratch folders that lie in a place, and the removal of those whose runs are dead."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from daskblas.errors import StoreError
from daskblas.storage.folder import Folder
from daskblas.storage.local import LocalFolder
from daskblas.storage.scratch import PREFIX, remove_folder, users_of


class Leftover(NamedTuple):
    folder: str
    nbytes: int
    state: str
    """One of "in use", "dead", "removed" and "failed"."""
    detail: str = ""


def sweep(root: Folder, remove: bool) -> Iterator[Leftover]:
    """Find the scratch in `root`, and with `remove` delete what no run uses.

    Scratch is a folder directly in `root` with the right name and a marker.
    """
    for name in root.names():
        folder = root.child(name)
        is_link = isinstance(root, LocalFolder) and folder.identity != f"{root.identity.rstrip('/')}/{name}"
        try:
            if not name.startswith(PREFIX) or is_link or users_of(folder) is None:
                continue
        except StoreError:  # a plain file, or the folder of another user
            continue
        try:
            if (found := _swept(folder, remove)) is not None:
                yield found
        except StoreError as error:
            yield Leftover(str(folder), 0, "failed", str(error))


def _swept(folder: Folder, remove: bool) -> Leftover | None:
    nbytes = sum(stamp.size for stamp in folder.listing().values())
    if (users := users_of(folder)) is None:  # asked again, since listing takes time
        return None
    if users:
        return Leftover(str(folder), nbytes, "in use", ", ".join(map(str, users)))
    if not remove:
        return Leftover(str(folder), nbytes, "dead")
    remove_folder(folder)
    if folder.names():
        raise StoreError(f"cannot delete all of {folder}")
    return Leftover(str(folder), nbytes, "removed")

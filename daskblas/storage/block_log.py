"""The digests of the operand blocks that Dask has computed for an output.

Dask's functions may be impure, so only these digests can tell a rerun that its operand is the same. A task
logs the digest of its block before anything can use it. An entry is the name of an empty object in the
output's folder, so one listing gives them all. docs/formats.md specifies the entries and their summary.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from daskblas.storage.folder import Folder

Block = tuple[int, int]
"""The number of an operand's source, and of one of its blocks in C order."""
Digests = dict[Block, str]

_PREFIX = "daskblas-blocks/"


def is_entry(key: str) -> bool:
    return key.startswith(_PREFIX)


@dataclass(frozen=True)
class BlockLog:
    folder: Folder
    run: str

    def add(self, block: Block, digest: str) -> None:
        self.folder.put(f"{_PREFIX}{self.run}-{block[0]}-{block[1]}-{digest}", b"")

    def entries(self, keys: Iterable[str]) -> list[tuple[Block, str]]:
        """Those of this run among the folder's keys. A block that had two values has two."""
        pattern = re.compile(rf"{re.escape(_PREFIX + self.run)}-(\d+)-(\d+)-([0-9a-f]+)")
        return [((int(x[1]), int(x[2])), x[3]) for x in filter(None, map(pattern.fullmatch, keys))]


def content_of(digests: Digests) -> dict[str, Any] | None:
    """The short form that a finished result keeps in its record."""
    runs: list[list[int]] = []
    for source, number in sorted(digests):
        if runs and runs[-1][::2] == [source, number]:
            runs[-1][2] += 1
        else:
            runs.append([source, number, number + 1])
    digest = hashlib.sha256(json.dumps(sorted(digests.items())).encode()).hexdigest()
    return {"blocks": runs, "digest": digest} if runs else None


def blocks_in(content: dict[str, Any] | None) -> list[Block]:
    runs = content["blocks"] if content else ()
    return [(source, number) for source, start, stop in runs for number in range(start, stop)]

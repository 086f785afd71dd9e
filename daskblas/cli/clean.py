"""`daskblas clean`."""

from __future__ import annotations

import argparse
import json

from daskblas.cli.command import JSON, Option, command, switch
from daskblas.cluster.machine import scratch_root
from daskblas.core.summary import format_bytes
from daskblas.errors import StoreError
from daskblas.storage.leftovers import sweep
from daskblas.storage.locate import locate


@command(
    Option("place", "PLACE", "the path or URL that holds scratch (daskblas.scratch)", nargs="?"),
    switch("--explain", help="only list, and remove nothing"),
    JSON,
)
def clean(args: argparse.Namespace) -> None:
    """List the scratch folders, and remove those that killed runs have left."""
    root = locate(scratch_root() if args.place is None else args.place)
    found = list(sweep(root, remove=not args.explain))
    if args.json:
        print(json.dumps([dict(zip(("folder", "bytes", "state", "detail"), x, strict=True)) for x in found]))
    else:
        rows = [f"{x.state:8}{format_bytes(x.nbytes):>9}  {x.folder}  {x.detail}".rstrip() for x in found]
        print("\n".join(rows) or f"no scratch in {root}")
    if failed := [x for x in found if x.state == "failed"]:
        raise StoreError(failed[0].detail)

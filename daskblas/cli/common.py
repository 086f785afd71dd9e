"""What the commands that go from stored arrays to stored arrays share."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import dask.array as da
from distributed import Client

import daskblas
from daskblas.errors import OverlapError, UsageError


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace arrays that are at the outputs")


def write(
    args: argparse.Namespace, urls: Sequence[str | None], build: Callable[[], Sequence[da.Array]]
) -> None:
    """Store, or explain, the results of `build` that have a URL. It is called once the client is there."""
    given = [url for url in urls if url is not None]
    if not given:
        raise UsageError("name at least one output")
    if len(set(given)) < len(given):
        raise OverlapError("two outputs have the same location")
    with Client(args.scheduler) if args.scheduler else nullcontext():
        results = {url: x for url, x in zip(urls, build(), strict=True) if url is not None}
        if args.explain:
            figures: daskblas.Plan | daskblas.Report = daskblas.explain(*results.values())
        else:
            figures = daskblas.to_zarr_many(results, overwrite=args.overwrite)
    print(json.dumps(figures.to_dict()) if args.json else figures)

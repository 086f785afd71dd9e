"""Multiply two zarr arrays into a third. Run it again to resume."""

from __future__ import annotations

import argparse
import json
from contextlib import nullcontext

from distributed import Client

import daskblas


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a path or URL, such as s3://bucket/group.zarr/a")
    parser.add_argument("b", metavar="B")
    parser.add_argument("out", metavar="OUT")
    parser.add_argument("--transpose-a", action="store_true", help="use the transpose of A")
    parser.add_argument("--transpose-b", action="store_true", help="use the transpose of B")
    parser.add_argument("--dtype", help="the dtype of the sums and the result, such as int64")
    parser.add_argument("--overwrite", action="store_true", help="replace an array that is at OUT")


def run(args: argparse.Namespace) -> None:
    a, b = (
        x.swapaxes(-1, -2) if transpose and x.ndim > 1 else x
        for x, transpose in (
            (daskblas.from_zarr(args.a), args.transpose_a),
            (daskblas.from_zarr(args.b), args.transpose_b),
        )
    )
    with Client(args.scheduler) if args.scheduler else nullcontext():
        c = daskblas.matmul(a, b, dtype=args.dtype)
        result = (
            daskblas.explain(c) if args.explain else daskblas.to_zarr(c, args.out, overwrite=args.overwrite)
        )
    print(json.dumps(result.to_dict()) if args.json else result)

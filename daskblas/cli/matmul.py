"""Multiply two zarr arrays into a third. Run it again to resume."""

from __future__ import annotations

import argparse

import daskblas
from daskblas.cli.common import add_overwrite, write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a path or URL, such as s3://bucket/group.zarr/a")
    parser.add_argument("b", metavar="B")
    parser.add_argument("out", metavar="OUT")
    parser.add_argument("--transpose-a", action="store_true", help="use the transpose of A")
    parser.add_argument("--transpose-b", action="store_true", help="use the transpose of B")
    parser.add_argument("--dtype", help="the dtype of the sums and the result, such as int64")
    add_overwrite(parser)


def run(args: argparse.Namespace) -> None:
    a, b = (
        x.swapaxes(-1, -2) if transpose and x.ndim > 1 else x
        for x, transpose in (
            (daskblas.from_zarr(args.a), args.transpose_a),
            (daskblas.from_zarr(args.b), args.transpose_b),
        )
    )
    write(args, [args.out], lambda: [daskblas.matmul(a, b, dtype=args.dtype)])

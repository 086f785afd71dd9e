"""Write the Cholesky factor of a positive definite zarr array. Run it again to resume."""

from __future__ import annotations

import argparse

import daskblas
from daskblas.cli.common import add_overwrite, write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a path or URL")
    parser.add_argument("out", metavar="OUT", help="where to write the factor")
    parser.add_argument(
        "--lower", action="store_true", help="read and write the lower triangle, not the upper"
    )
    add_overwrite(parser)


def run(args: argparse.Namespace) -> None:
    a = daskblas.from_zarr(args.a)
    write(args, [args.out], lambda: [daskblas.linalg.cholesky(a, args.lower)])

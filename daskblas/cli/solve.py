"""Solve A X = B for a square zarr array. Run it again to resume."""

from __future__ import annotations

import argparse

import daskblas
from daskblas.cli.common import add_overwrite, write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a path or URL")
    parser.add_argument("b", metavar="B", help="a vector, or a matrix of right-hand sides")
    parser.add_argument("x", metavar="X", help="where to write the solution")
    parser.add_argument(
        "--assume-a",
        choices=["gen", "pos", "sym", "her"],
        default="gen",
        help="general, or by its upper triangle: positive definite, symmetric or Hermitian",
    )
    parser.add_argument("--lower", action="store_true", help="read the lower triangle instead")
    add_overwrite(parser)


def run(args: argparse.Namespace) -> None:
    a, b = daskblas.from_zarr(args.a), daskblas.from_zarr(args.b)
    write(args, [args.x], lambda: [daskblas.linalg.solve(a, b, assume_a=args.assume_a, lower=args.lower)])

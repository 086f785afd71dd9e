"""Find the shortest X that minimises the norm of A X - B, for zarr arrays."""

from __future__ import annotations

import argparse

import daskblas
from daskblas.cli.common import add_overwrite, write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a path or URL")
    parser.add_argument("b", metavar="B", help="a vector, or a matrix of right-hand sides")
    parser.add_argument("x", metavar="X", help="where to write the solution")
    for name, what in (("residuals", "squared residuals"), ("rank", "rank"), ("s", "singular values")):
        parser.add_argument(f"--{name}", metavar="OUT", help=f"where to write the {what}")
    parser.add_argument(
        "--rcond", type=float, help="singular values below this share of the largest count as 0"
    )
    add_overwrite(parser)


def run(args: argparse.Namespace) -> None:
    a, b = daskblas.from_zarr(args.a), daskblas.from_zarr(args.b)
    write(
        args,
        [args.x, args.residuals, args.rank, args.s],
        lambda: daskblas.linalg.lstsq(a, b, rcond=args.rcond),
    )

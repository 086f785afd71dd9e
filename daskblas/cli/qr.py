"""Factor a zarr array as Q R. Run it again to resume."""

from __future__ import annotations

import argparse

import daskblas
from daskblas.cli.common import add_overwrite, write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a path or URL")
    parser.add_argument("--q", metavar="OUT", help="where to write Q, which takes a second pass")
    parser.add_argument("--r", metavar="OUT", help="where to write R")
    add_overwrite(parser)


def run(args: argparse.Namespace) -> None:
    a = daskblas.from_zarr(args.a)
    if args.q is None:
        write(args, [args.r], lambda: [daskblas.linalg.qr(a, mode="r")])
    else:
        write(args, [args.q, args.r], lambda: daskblas.linalg.qr(a))

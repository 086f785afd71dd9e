"""Find the thin or the leading part of the SVD of a zarr array. Run it again to resume."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import dask.array as da

import daskblas
from daskblas.cli.common import add_overwrite, write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a path or URL")
    for name, what in (("u", "U"), ("s", "the singular values"), ("vh", "the conjugate transpose of V")):
        parser.add_argument(f"--{name}", metavar="OUT", help=f"where to write {what}")
    parser.add_argument("--center", action="store_true", help="subtract the mean of each column first")
    parser.add_argument("-k", type=int, help="only the K leading triplets, by the randomized method")
    parser.add_argument("--seed", type=int, default=0, help="of the randomized method (0)")
    add_overwrite(parser)


def run(args: argparse.Namespace) -> None:
    a = daskblas.from_zarr(args.a)
    a = a - a.mean(0) if args.center else a

    def build() -> Sequence[da.Array]:
        if args.k is not None:
            return daskblas.linalg.svd_compressed(a, args.k, seed=args.seed)
        if args.u is None and args.vh is None:
            return [daskblas.linalg.svdvals(a)] * 3
        return daskblas.linalg.svd(a)

    write(args, [args.u, args.s, args.vh], build)

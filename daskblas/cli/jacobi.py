"""Take Jacobi steps on a zarr array. Run it again to resume."""

from __future__ import annotations

import argparse
from typing import Any

import dask.array as da

import daskblas
from daskblas.cli.common import add_overwrite, write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("u", metavar="U", help="a path or URL")
    parser.add_argument("out", metavar="OUT", help="where to write the result")
    parser.add_argument("--steps", type=int, required=True, metavar="N", help="how many steps to take")
    parser.add_argument("--source", metavar="F", help="a number or a zarr array f, to relax -laplace(u) = f")
    parser.add_argument(
        "--fixed", metavar="MASK", help="a zarr array of booleans: cells that keep their value"
    )
    parser.add_argument(
        "--spacing", type=distances, default=[1.0], metavar="H", help="one distance, or one an axis: 0.1,0.2"
    )
    parser.add_argument(
        "--boundary",
        default="fixed",
        metavar="KIND",
        help="fixed, periodic or reflect, or one an axis: fixed,reflect",
    )
    parser.add_argument("--omega", type=float, default=1.0, metavar="W", help="the damping; 1 for none")
    add_overwrite(parser)


def distances(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


def _number_or_array(text: str) -> Any:
    try:
        return float(text)
    except ValueError:
        return daskblas.from_zarr(text)


def _one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values


def run(args: argparse.Namespace) -> None:
    def build() -> list[da.Array]:
        source = None if args.source is None else _number_or_array(args.source)
        fixed = None if args.fixed is None else daskblas.from_zarr(args.fixed)
        spacing, boundary = _one_or_all(args.spacing), _one_or_all(args.boundary.split(","))
        u, options = (
            daskblas.from_zarr(args.u),
            {"spacing": spacing, "boundary": boundary, "omega": args.omega},
        )
        return [daskblas.jacobi(u, args.steps, source=source, fixed=fixed, **options)]

    write(args, [args.out], build)

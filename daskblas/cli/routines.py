"""The subcommands that run one routine from zarr arrays to zarr arrays."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial

import dask.array as da
from distributed import Client

import daskblas
from daskblas import linalg
from daskblas.cli.command import COMMON, Command, Option, show, switch
from daskblas.errors import OverlapError, UsageError

Outputs = Sequence[da.Array | None]
Build = Callable[[Namespace], Outputs]
ROUTINES: list[Command] = []


class InputArgument(Option):
    """The location of a zarr array. The routine gets it opened."""


class OutputArgument(Option):
    """The location at which one of the routine's results is written."""


def routine(*arguments: Option) -> Callable[[Build], None]:
    """Add a subcommand with the function's name, and with its docstring as the help.

    The function returns a lazy array for each `OutputArgument`, in their order. One that was not given on the
    command line is not computed, and may be None.
    """
    flags = (*COMMON, *arguments, switch("--overwrite", help="replace arrays that are at the outputs"))
    return lambda build: ROUTINES.append(
        Command(build.__name__, build.__doc__, flags, partial(_run, build, arguments))
    )


def _run(build: Build, arguments: Sequence[Option], args: Namespace) -> None:
    values = vars(args)
    for x in arguments:
        if isinstance(x, InputArgument) and values[x.name] is not None:
            values[x.name] = daskblas.from_zarr(values[x.name])
    urls = [values[x.name] for x in arguments if isinstance(x, OutputArgument)]
    given = [url for url in urls if url is not None]
    if not given:
        raise UsageError("name at least one output")
    if len(set(given)) < len(given):
        raise OverlapError("two outputs have the same location")
    with Client(args.scheduler) if args.scheduler else nullcontext():  # results are planned for its workers
        results = {url: x for url, x in zip(urls, build(args), strict=True) if url is not None}
        if args.explain:
            show(daskblas.explain(*results.values()), args.json)
        else:
            show(daskblas.to_zarr_many(results, overwrite=args.overwrite), args.json)


_A = InputArgument("a", "A", "a path or URL")
_B = InputArgument("b", "B", "a vector, or a matrix of right-hand sides")
_X = OutputArgument("x", "X", "where to write the solution")


@routine(
    InputArgument("a", "A", "a path or URL, such as s3://bucket/group.zarr/a"),
    InputArgument("b", "B"),
    OutputArgument("out", "OUT"),
    switch("--transpose-a", help="use the transpose of A"),
    switch("--transpose-b", help="use the transpose of B"),
    Option("--dtype", "DTYPE", "the dtype of the sums and the result, such as int64"),
)
def matmul(args: Namespace) -> Outputs:
    """Multiply two zarr arrays into a third. Run it again to resume."""
    a = args.a.swapaxes(-1, -2) if args.transpose_a and args.a.ndim > 1 else args.a
    b = args.b.swapaxes(-1, -2) if args.transpose_b and args.b.ndim > 1 else args.b
    return [daskblas.matmul(a, b, dtype=args.dtype)]


@routine(
    _A,
    OutputArgument("--q", "OUT", "where to write Q, which takes a second pass"),
    OutputArgument("--r", "OUT", "where to write R"),
)
def qr(args: Namespace) -> Outputs:
    """Factor a zarr array as Q R. Run it again to resume."""
    return [None, linalg.qr(args.a, mode="r")] if args.q is None else linalg.qr(args.a)


@routine(
    _A,
    OutputArgument("--u", "OUT", "where to write U"),
    OutputArgument("--s", "OUT", "where to write the singular values"),
    OutputArgument("--vh", "OUT", "where to write the conjugate transpose of V"),
    switch("--center", help="subtract the mean of each column first"),
    Option("-k", "K", "only the K leading triplets, by the randomized method", type=int),
    Option("--seed", "SEED", "of the randomized method (0)", type=int, default=0),
)
def svd(args: Namespace) -> Outputs:
    """Find the thin or the leading part of the SVD of a zarr array. Run it again to resume."""
    a = args.a - args.a.mean(0) if args.center else args.a
    if args.k is not None:
        return linalg.svd_compressed(a, args.k, seed=args.seed)
    return [None, linalg.svdvals(a), None] if args.u is None and args.vh is None else linalg.svd(a)


@routine(
    _A,
    _B,
    _X,
    OutputArgument("--residuals", "OUT", "where to write the squared residuals"),
    OutputArgument("--rank", "OUT", "where to write the rank"),
    OutputArgument("--s", "OUT", "where to write the singular values"),
    Option("--rcond", "RCOND", "singular values below this share of the largest count as 0", type=float),
)
def lstsq(args: Namespace) -> Outputs:
    """Find the shortest X that minimises the norm of A X - B, for zarr arrays."""
    return linalg.lstsq(args.a, args.b, rcond=args.rcond)


@routine(
    _A,
    OutputArgument("out", "OUT", "where to write the factor"),
    switch("--lower", help="read and write the lower triangle, not the upper"),
)
def cholesky(args: Namespace) -> Outputs:
    """Write the Cholesky factor of a positive definite zarr array. Run it again to resume."""
    return [linalg.cholesky(args.a, args.lower)]


_KINDS = "general, or by its upper triangle: positive definite, symmetric or Hermitian"


@routine(
    _A,
    _B,
    _X,
    Option("--assume-a", None, _KINDS, choices=["gen", "pos", "sym", "her"], default="gen"),
    switch("--lower", help="read the lower triangle instead"),
)
def solve(args: Namespace) -> Outputs:
    """Solve A X = B for a square zarr array. Run it again to resume."""
    return [linalg.solve(args.a, args.b, assume_a=args.assume_a, lower=args.lower)]


def distances(text: str) -> list[float]:
    """argparse quotes this function's name when it refuses a value."""
    return [float(part) for part in text.split(",")]


@routine(
    InputArgument("u", "U", "a path or URL"),
    OutputArgument("out", "OUT", "where to write the result"),
    Option("--steps", "N", "how many steps to take", type=int, required=True),
    Option("--source", "F", "a number or a zarr array f, to relax -laplace(u) = f"),
    InputArgument("--fixed", "MASK", "a zarr array of booleans: cells that keep their value"),
    Option("--spacing", "H", "one distance, or one an axis: 0.1,0.2", type=distances, default=[1.0]),
    Option(
        "--boundary", "KIND", "fixed, periodic or reflect, or one an axis: fixed,reflect", default="fixed"
    ),
    Option("--omega", "W", "the damping; 1 for none", type=float, default=1.0),
)
def jacobi(args: Namespace) -> Outputs:
    """Take Jacobi steps on a zarr array. Run it again to resume."""
    source = None if args.source is None else _number_or_array(args.source)
    spacing, boundary = (x[0] if len(x) == 1 else x for x in (args.spacing, args.boundary.split(",")))
    options = {"spacing": spacing, "boundary": boundary, "omega": args.omega, "fixed": args.fixed}
    return [daskblas.jacobi(args.u, args.steps, source=source, **options)]


def _number_or_array(text: str) -> float | da.Array:
    with suppress(ValueError):
        return float(text)
    return daskblas.from_zarr(text)

"""The subcommands that run one routine from zarr arrays to zarr arrays."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import dask.array as da
from distributed import Client

import daskblas
from daskblas import linalg
from daskblas.cli.arrays import ROWS, VARIABLE, check_same_rows, matrix, open_inputs, with_axes
from daskblas.cli.command import COMMON, Command, Option, show, switch
from daskblas.engine.datasets import Labelled
from daskblas.errors import OverlapError, UsageError
from daskblas.storage.labels import Labels

Outputs = Sequence[da.Array | Labelled | None]
Build = Callable[[Namespace], Outputs]
ROUTINES: list[Command] = []
ROUTINE = (VARIABLE, switch("--overwrite", help="replace arrays that are at the outputs"), *COMMON)
"""The flags that every routine has."""


class InputArgument(Option):
    """The location of an array. The routine gets it opened."""


class OutputArgument(Option):
    """The location at which one of the routine's results is written."""


def routine(*arguments: Option) -> Callable[[Build], None]:
    """Add a subcommand with the function's name, and with its docstring as the help.

    The function returns a lazy array for each `OutputArgument`, in their order. One that was not given on the
    command line is not computed, and may be None.
    """
    return lambda build: ROUTINES.append(
        Command(build.__name__, build.__doc__, (*arguments, *ROUTINE), partial(_run, build, arguments))
    )


@contextmanager
def prepared(arguments: Sequence[Option], args: Namespace) -> Iterator[None]:
    """Within the block, `args` has its inputs as dask arrays and their `labels`, and the client is there."""
    values = vars(args)
    urls = {x.name: values[x.name] for x in arguments if isinstance(x, InputArgument)}
    opened = open_inputs({name: url for name, url in urls.items() if isinstance(url, str)}, args.variable)
    values |= {name: x.values for name, x in opened.items()}
    args.labels = {name: x.labels for name, x in opened.items()}
    with Client(args.scheduler) if args.scheduler else nullcontext():  # results are planned for its workers
        yield


def _run(build: Build, arguments: Sequence[Option], args: Namespace) -> None:
    urls = [getattr(args, x.name) for x in arguments if isinstance(x, OutputArgument)]
    given = [url for url in urls if url is not None]
    if not given:
        flags = ", ".join(x.flag for x in arguments if isinstance(x, OutputArgument))
        raise UsageError(f"name at least one output: {flags}")
    if len(set(given)) < len(given):
        raise OverlapError("two outputs have the same location")
    with prepared(arguments, args):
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
    ROWS,
)
def qr(args: Namespace) -> Outputs:
    """Factor a zarr array as Q R. Run it again to resume."""
    a, rows, columns = matrix(args, "a", any_order=(True, False))
    if args.q is None:
        return [None, with_axes(linalg.qr(a, mode="r"), "mode", columns)]
    q, r = linalg.qr(a)
    return [with_axes(q, rows, "mode"), with_axes(r, "mode", columns)]


@routine(
    _A,
    OutputArgument("--u", "OUT", "where to write U"),
    OutputArgument("--s", "OUT", "where to write the singular values"),
    OutputArgument("--vh", "OUT", "where to write the conjugate transpose of V"),
    switch("--center", help="subtract the mean of each column first"),
    Option("-k", "K", "only the K leading triplets, by the randomized method", type=int),
    Option("--seed", "SEED", "of the randomized method (0)", type=int, default=0),
    ROWS,
)
def svd(args: Namespace) -> Outputs:
    """Find the thin or the leading part of the SVD of a zarr array. Run it again to resume."""
    a, rows, columns = matrix(args, "a", any_order=(args.k is None, args.k is None))
    if args.center:
        a = a - (a.mean(-2, keepdims=True) if a.ndim > 2 else a.mean(0))
    if args.k is None and args.u is None and args.vh is None:
        return [None, with_axes(linalg.svdvals(a), rows and "mode"), None]
    u, s, vh = linalg.svd(a) if args.k is None else linalg.svd_compressed(a, args.k, seed=args.seed)
    return [with_axes(u, rows, "mode"), with_axes(s, rows and "mode"), with_axes(vh, "mode", columns)]


@routine(
    _A,
    _B,
    _X,
    OutputArgument("--residuals", "OUT", "where to write the squared residuals"),
    OutputArgument("--rank", "OUT", "where to write the rank"),
    OutputArgument("--s", "OUT", "where to write the singular values"),
    Option("--rcond", "RCOND", "singular values below this share of the largest count as 0", type=float),
    ROWS,
)
def lstsq(args: Namespace) -> Outputs:
    """Find the shortest X that minimises the norm of A X - B, for zarr arrays."""
    a, b = matrix(args, "a"), matrix(args, "b")
    check_same_rows(a, b)
    x, residuals, rank, s = linalg.lstsq(a.values, b.values, rcond=args.rcond)
    return [
        with_axes(x, a.columns, b.columns),
        with_axes(residuals, b.columns),
        rank,
        with_axes(s, a.rows and "mode"),
    ]


@routine(
    _A,
    OutputArgument("out", "OUT", "where to write the factor"),
    switch("--lower", help="read and write the lower triangle, not the upper"),
)
def cholesky(args: Namespace) -> Outputs:
    """Write the Cholesky factor of a positive definite zarr array. Run it again to resume."""
    return [linalg.cholesky(args.a, args.lower)]


_KINDS = "general, or by its upper triangle: positive definite, symmetric, Hermitian, or a Cholesky factor"


@routine(
    _A,
    _B,
    _X,
    Option("--assume-a", None, _KINDS, choices=["gen", "pos", "sym", "her", "cholesky"], default="gen"),
    switch("--lower", help="read the lower triangle instead"),
    Option(
        "--precision", None, "mixed factors in single and refines", choices=["full", "mixed"], default="full"
    ),
)
def solve(args: Namespace) -> Outputs:
    """Solve A X = B for a square zarr array. Run it again to resume."""
    x = linalg.solve(args.a, args.b, assume_a=args.assume_a, lower=args.lower, precision=args.precision)
    if args.assume_a == "cholesky":
        check_triangle(args.a, args)
    return [x]


def check_triangle(factor: da.Array, args: Namespace) -> None:
    """Refuse a factor whose entries are all in the triangle that is not read. As a rule one chunk tells."""
    if factor.ndim != 2 or args.explain:
        return
    upper = factor.T if args.lower else factor
    if not any(da.triu(x, 1).any() for x in (upper.blocks[0, 0], upper)) and da.tril(upper, -1).any():
        raise UsageError(
            "the factor is upper: leave out --lower" if args.lower else "the factor is lower: add --lower"
        )


def pair(text: str) -> list[int]:
    """argparse quotes the names of this function and the next when it refuses a value."""
    low, high = map(int, text.split(","))
    return [low, high]


def numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


@routine(
    _A,
    OutputArgument("--w", "OUT", "where to write the eigenvalues, ascending"),
    OutputArgument("--v", "OUT", "where to write the eigenvectors, as columns"),
    switch("--upper", help="read the upper triangle, not the lower"),
    Option("--subset-by-index", "LO,HI", "only these pairs, both included; 0 is the lowest", type=pair),
    Option("--subset-by-value", "LO,HI", "only the pairs with LO < w <= HI", type=numbers),
    InputArgument("--b", "B", "a positive definite matrix, for the generalised problem"),
)
def eigh(args: Namespace) -> Outputs:
    """Find the eigenpairs of a symmetric or Hermitian zarr array. Run it again to resume."""
    options = {"lower": not args.upper, "subset_by_index": args.subset_by_index, "b": args.b}
    options["subset_by_value"] = args.subset_by_value
    return [linalg.eigvalsh(args.a, **options), None] if args.v is None else linalg.eigh(args.a, **options)


def _number_or_place(text: str) -> float | str:
    with suppress(ValueError):
        return float(text)
    return text


GRID = (
    InputArgument("u", "U", "a path or URL"),
    OutputArgument("out", "OUT", "where to write the result"),
    InputArgument(
        "--source",
        "F",
        "f in -laplace(u) = f: a zarr array, or a number as in --source=-1e-3",
        type=_number_or_place,
    ),
    InputArgument("--fixed", "MASK", "a zarr array of booleans: cells that keep their value"),
    Option("--spacing", "H", "one distance, or one an axis: 0.1,0.2", type=numbers, default=[1.0]),
    Option(
        "--boundary", "KIND", "fixed, periodic or reflect, or one an axis: fixed,reflect", default="fixed"
    ),
)


def grid_options(args: Namespace) -> dict[str, Any]:
    """The keyword arguments that the flags of `GRID` stand for."""
    spacing, boundary = (x[0] if len(x) == 1 else x for x in (args.spacing, args.boundary.split(",")))
    fields = {name: _along_u(args, name) for name in ("source", "fixed")}
    return fields | {"spacing": spacing, "boundary": boundary}


def _along_u(args: Namespace, name: str) -> Any:
    """An input, transposed if it names the dimensions of U in another order."""
    x, wanted, dims = getattr(args, name), args.labels["u"].dims, args.labels.get(name, Labels()).dims
    if wanted and dims and len(dims) == len(wanted) == len({*dims} & {*wanted} - {None}):
        return x.transpose([dims.index(dim) for dim in wanted])
    return x


@routine(
    *GRID,
    Option("--steps", "N", "how many steps to take", type=int, required=True),
    Option("--omega", "W", "the damping; 1 for none", type=float, default=1.0),
)
def jacobi(args: Namespace) -> Outputs:
    """Take Jacobi steps on a zarr array. Run it again to resume."""
    u = daskblas.jacobi(args.u, args.steps, omega=args.omega, **grid_options(args))
    dims = args.labels["u"].dims
    return [u if dims is None else Labelled(u, Labels(dims))]

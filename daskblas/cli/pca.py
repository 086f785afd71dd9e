"""The subcommand for principal components."""

from __future__ import annotations

from argparse import Namespace

from daskblas import linalg
from daskblas.algorithms.pca.problem import METHODS
from daskblas.cli.command import Option, switch
from daskblas.cli.routines import InputArgument, OutputArgument, Outputs, routine

_RESULTS = {
    "scores": "the rows' scores",
    "components": "the components, one to a row",
    "explained-variance": "their variances",
    "explained-variance-ratio": "their shares of the total variance",
    "mean": "the columns' means",
    "std": "what --scale has divided the columns by",
    "accuracy": "the accuracy that was reached",
}


@routine(
    InputArgument("a", "A", "a dense or sparse matrix, such as cells.zarr/X"),
    Option("-k", "K", "how many components", type=int, required=True),
    *(OutputArgument(f"--{name}", "OUT", f"where to write {what}") for name, what in _RESULTS.items()),
    switch("--no-center", help="do not subtract the mean of each column"),
    switch("--scale", help="divide each column by its standard deviation"),
    InputArgument("--weights", "W", "a zarr vector: then multiply each column by this"),
    Option("--tol", "TOL", "the accuracy to reach (1e-4 in single precision, 1e-6 in double)", type=float),
    Option("--maxiter", "N", "the most passes of block Krylov (60)", type=int, default=60),
    Option("--method", None, "by default the quickest", choices=["auto", *METHODS], default="auto"),
)
def pca(args: Namespace) -> Outputs:
    """Find the leading principal components of a dense or sparse matrix. Run it again to resume."""
    options = {name: getattr(args, name) for name in ("scale", "weights", "tol", "maxiter", "method")}
    fit = linalg.pca(args.a, args.k, center=not args.no_center, **options)
    return [getattr(fit, "scale" if name == "std" else name.replace("-", "_")) for name in _RESULTS]

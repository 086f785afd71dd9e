"""The subcommands that fit a model: ridge regression and a Gaussian process."""

from __future__ import annotations

import math
from argparse import Namespace

import dask.array as da

import daskblas
from daskblas import linalg
from daskblas.cli.command import Option, switch
from daskblas.cli.routines import InputArgument, OutputArgument, Outputs, check_triangle, routine
from daskblas.errors import DtypeError, ShapeError, UsageError


def penalties(text: str) -> list[float]:
    """argparse quotes this function's name when it refuses a value."""
    return [float(part) for part in text.split(",")]


@routine(
    InputArgument("a", "A", "a path or URL, with a sample in each row"),
    InputArgument("b", "B", "a vector, or a matrix with a target in each column"),
    Option("--alphas", "LIST", "the penalties, such as 0.1,1,10", type=penalties, required=True),
    InputArgument("--weights", "W", "a vector with the weight of each row"),
    OutputArgument("--coef", "OUT", "where to write the coefficients, a row for each penalty"),
    OutputArgument("--intercept", "OUT", "fit an intercept, and write it here"),
    OutputArgument("--gcv", "OUT", "where to write the generalised cross-validation scores"),
)
def ridge(args: Namespace) -> Outputs:
    """Fit ridge regressions for any number of penalties in one pass. Run it again to resume."""
    return linalg.ridge(
        args.a, args.b, args.alphas, weights=args.weights, intercept=args.intercept is not None
    )


@routine(
    InputArgument("k", "K", "the covariance matrix of the observations, noise included"),
    InputArgument("y", "Y", "the observations less their prior mean: a vector, or one in each column"),
    switch("--factored", help="K is the Cholesky factor that an earlier --factor wrote"),
    switch("--lower", help="read and write lower triangles, not upper ones"),
    InputArgument("--cross", "C", "the covariances of the observations (rows) with new points (columns)"),
    InputArgument("--prior", "P", "a vector with the prior variance of each new point"),
    OutputArgument("--factor", "OUT", "where to write the Cholesky factor of K"),
    OutputArgument("--weights", "OUT", "where to write the inverse of K times Y"),
    OutputArgument("--inv-diagonal", "OUT", "where to write the diagonal of the inverse of K"),
    OutputArgument("--log-likelihood", "OUT", "where to write the log marginal likelihood"),
    OutputArgument("--mean", "OUT", "where to write the predictions, which need --cross"),
    OutputArgument("--variance", "OUT", "where to write their variances, which need --cross and --prior"),
)
def gp(args: Namespace) -> Outputs:
    """Fit a Gaussian process and predict with it, from one Cholesky factor. Run it again to resume."""
    k, y, cross, prior, lower = args.k, args.y, args.cross, args.prior, args.lower
    kind = "cholesky" if args.factored else "pos"
    weights = linalg.solve(k, y, assume_a=kind, lower=lower)
    _check_gp(args)
    if args.factored:
        check_triangle(k, args)
    factor = (da.tril if lower else da.triu)(k) if args.factored else linalg.cholesky(k, lower)
    diagonal = likelihood = mean = variance = None
    if args.inv_diagonal is not None:
        diagonal = linalg.inv_diagonal(k, assume_a=kind, lower=lower)
    if args.log_likelihood is not None:
        _, log = linalg.slogdet(k, assume_a=kind, lower=lower)
        likelihood = -((y * weights).sum(0) + log + len(k) * math.log(2 * math.pi)) / 2
    if args.mean is not None:
        mean = daskblas.matmul(cross.T, weights)
    if args.variance is not None:
        # The observations explain the squared lengths of the columns of L⁻¹·C.
        explained = linalg.solve_triangular(
            k if args.factored else factor, cross, lower, trans=int(not lower)
        )
        variance = prior - (explained**2).sum(0)
    return [factor, weights, diagonal, likelihood, mean, variance]


def _check_gp(args: Namespace) -> None:
    n, cross, prior = len(args.k), args.cross, args.prior
    if any(x is not None and x.dtype.kind == "c" for x in (args.k, args.y, cross, prior)):
        raise DtypeError("gp takes real arrays only")
    if cross is None and (args.mean, args.variance) != (None, None):
        raise UsageError("--mean and --variance need --cross")
    if prior is None and args.variance is not None:
        raise UsageError("--variance needs --prior")
    if cross is not None and (cross.ndim != 2 or len(cross) != n):
        raise ShapeError(f"--cross must be a matrix with the {n} rows of K, but has shape {cross.shape}")
    if cross is not None and prior is not None and prior.shape != cross.shape[1:]:
        raise ShapeError(f"--prior must have shape {cross.shape[1:]}, but has shape {prior.shape}")

"""`daskblas poisson`. It computes before it writes, so it checks and knows its output itself."""

from __future__ import annotations

import json
import warnings
from argparse import Namespace
from typing import Any

import daskblas
from daskblas.algorithms.gemm.sharing import shared
from daskblas.cli.command import Option, command, show
from daskblas.cli.routines import GRID, ROUTINE, grid_options, prepared
from daskblas.cluster.machine import current_machine
from daskblas.engine.datasets import Labelled
from daskblas.engine.identity import Identity
from daskblas.engine.recipes import recipe_of
from daskblas.engine.write_run import WriteRun
from daskblas.errors import LinAlgError, OverlapError
from daskblas.operands.arguments import argument
from daskblas.storage.labels import Labels
from daskblas.storage.locate import locate
from daskblas.storage.metadata import read_node
from daskblas.storage.record import record_in

_STEPS_EXPLAINED = 100


@command(
    *GRID,
    Option(
        "--rtol", "R", "stop once the residual has shrunk by this factor (1e-5)", type=float, default=1e-5
    ),
    Option("--maxiter", "N", "the most steps", type=int),
    Option("--check-every", "N", "the steps between tests of convergence", type=int),
    Option("--checkpoint", "PLACE", "keep the state in this folder or URL, and go on from it"),
    *ROUTINE,
)
def poisson(args: Namespace) -> None:
    """Solve -laplace(x) = f from the first guess U. With --checkpoint, run it again to resume."""
    with prepared(GRID, args):
        options = grid_options(args)
        if args.explain:
            message = (
                f"only a run tells its steps: this is the plan for {_STEPS_EXPLAINED} plain Jacobi steps"
            )
            warnings.warn(message, stacklevel=1)
            show(daskblas.explain(daskblas.jacobi(args.u, _STEPS_EXPLAINED, **options)), args.json)
            return
        outcome = _solved(args, options)
    if args.json:
        figures = {key: outcome[key] for key in ("steps", "first_residual", "residual")}
        print(json.dumps({"converged": bool(outcome["converged"])} | figures))
    else:
        print("{steps} steps took the residual from {first_residual:.3g} to {residual:.3g}".format(**outcome))
    if not outcome["converged"]:
        raise LinAlgError("OUT holds the last iterate, which is no solution: raise --maxiter or --rtol")


def _solved(args: Namespace, options: dict[str, Any]) -> dict[str, Any]:
    """The attributes of the output, once that is written."""
    step = daskblas.jacobi(args.u, 1, **options)  # it has the inputs and the shape of the solution
    machine, out = current_machine(), locate(args.out)
    recipe = recipe_of(argument(step, "u", machine))
    problem = Identity([recipe], machine).of(recipe)
    limits = {"rtol": args.rtol, "maxiter": args.maxiter, "check_every": args.check_every}
    stored = read_node(out) or {}
    earlier, record = stored.get("attributes", {}), record_in(stored, out)
    is_own = record is not None and problem is not None and earlier.get("problem") == problem
    if (
        record
        and is_own
        and record.complete
        and not args.overwrite
        and earlier["limits"] == json.dumps(limits)
    ):
        return earlier
    # An iterate of this problem that fell short is replaced.
    overwrite = args.overwrite or bool(record and is_own and not (record.complete and earlier["converged"]))
    WriteRun([(step, args.out, None)], None, overwrite, False, {}, shared).check()
    if args.checkpoint and (out.holds(place := locate(args.checkpoint)) or place.holds(out)):
        raise OverlapError("OUT and --checkpoint overlap")
    result = daskblas.solve_poisson(
        args.u, **options, **limits, checkpoint=args.checkpoint, overwrite=args.overwrite
    )
    outcome = {
        "converged": int(result.converged),  # NetCDF takes no booleans
        "steps": int(result.steps),
        "first_residual": float(result.residuals[0]),
        "residual": float(result.residuals[-1]),
    }
    attributes = outcome | {"problem": problem, "limits": json.dumps(limits)}
    daskblas.to_zarr(
        Labelled(result.x, Labels(args.labels["u"].dims, attributes)), args.out, overwrite=overwrite
    )
    return outcome

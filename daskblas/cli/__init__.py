"""The `daskblas` command."""

from __future__ import annotations

import argparse
import logging
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import dask

import daskblas
from daskblas.cli import bench, clean, demo, poisson, routines
from daskblas.cli import models as _models  # noqa: F401  (adds its routines)
from daskblas.cli import pca as _pca  # noqa: F401  (adds its routine)
from daskblas.cli.messages import in_flags
from daskblas.storage.remote import redact


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {redact(message)} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="daskblas", description="Linear algebra on zarr arrays larger than memory.")
    parser.add_argument("--version", action="version", version=f"daskblas {daskblas.__version__}")
    parser.set_defaults(memory=None)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary, arguments, run in (
        demo.demo,
        *routines.ROUTINES,
        poisson.poisson,
        bench.bench,
        clean.clean,
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        for argument in arguments:
            command.add_argument(argument.flag, **argument.options)
        # The name of an output, such as --rank or --u, means something else in a message.
        flags = [x.flag for x in arguments if x.flag[0] == "-" and not isinstance(x, routines.OutputArgument)]
        command.set_defaults(run=run, flags=flags)
    return parser


def _say(kind: str, message: Any) -> None:
    print(f"daskblas: {kind}: {' '.join(redact(str(message)).split())}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. A failure is one line on standard error, and a status other than 0."""
    args = _parser().parse_args(argv)
    args.argv = sys.argv[1:] if argv is None else list(argv)
    settings = {} if args.memory is None else {"daskblas.memory": args.memory}
    logging.disable(logging.ERROR)  # libraries log the failures that they also raise
    try:
        with dask.config.set(settings), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _say("warning", in_flags(str(message), args.flags))
            args.run(args)
    except KeyboardInterrupt:
        _say("interrupted", "run the same command again to resume")
        return 130
    except Exception as error:
        expected = isinstance(error, daskblas.errors.DaskblasError | OSError)
        message = str(error) if expected else f"{type(error).__name__}: {error}"
        _say("error", in_flags(message, args.flags))
        return 1
    finally:
        logging.disable(logging.NOTSET)
    return 0

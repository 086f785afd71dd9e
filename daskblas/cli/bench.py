"""`daskblas bench`."""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import json
import math
import os
import shlex
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import dask

from daskblas.bench.cases import CONTENDERS, DEFAULT, DISK, OURS, Case, describe_names, select
from daskblas.bench.clusters import BLAS_OVERRIDES
from daskblas.bench.rates import measure_rates
from daskblas.bench.rounds import LIMIT_SECONDS, Rounds
from daskblas.bench.samples import Results, describe_process
from daskblas.bench.scaling import scaling, scaling_table
from daskblas.bench.table import table
from daskblas.bench.testbed import Testbed
from daskblas.bench.trial import Trial
from daskblas.cli.command import COMMON, Option, command
from daskblas.cluster.machine import current_machine
from daskblas.errors import DaskblasError, UsageError

_PATIENCE = "repeat no peer whose runs of a case have taken this long (20)"
_LIMIT = f"stop dask.array when it has worked this long on a whole job ({LIMIT_SECONDS})"
_OUTPUT = "each run makes a folder in this one for its samples and plots (daskblas-bench)"


@command(
    *COMMON,
    Option("names", "NAME", f"{describe_names()} (default: {' '.join(DEFAULT)})", nargs="*"),
    Option("--repeats", "N", "runs of each contender (3)", type=int, default=3),
    Option("--patience", "SECONDS", _PATIENCE, type=float, default=20),
    Option("--limit", "SECONDS", _LIMIT, type=float, default=LIMIT_SECONDS),
    Option("--contenders", "A,B", f"some of {','.join(CONTENDERS)} (default: the case's own)"),
    Option("--shrink", "FACTOR", "divide every length by this (1)", type=float, default=1),
    Option("--no-rates", None, "measure no rates, and plan without them", dest="rates", action="store_false"),
    Option("--data", "PLACE", "a folder or URL in which the inputs are kept for the next run"),
    Option("--output", "FOLDER", _OUTPUT, default="daskblas-bench"),
)
def bench(args: argparse.Namespace) -> None:
    """Measure this machine or a cluster, and time daskblas beside NumPy, dask.array and Cubed."""
    try:
        with dask.config.set({} if args.rates or "scaling" in args.names else {"daskblas.rates": None}):
            _run(args)
    except KeyboardInterrupt:
        _say("daskblas: interrupted")
        raise SystemExit(130) from None


def _run(args: argparse.Namespace) -> None:
    contenders = _checked_contenders(args)
    _check_folders(args)
    names = args.names or DEFAULT
    current_machine()  # refuses bad settings
    cases = select([name for name in names if name not in ("rates", "scaling")], args.shrink)
    if "scaling" in names and len(names) > 1:
        raise UsageError("scaling is a model and no case: name it alone")
    if set(names) == {"rates"} and not args.rates:
        raise UsageError("with --no-rates there is nothing to measure: name a case")
    if os.environ.keys() & BLAS_OVERRIDES:  # BLAS has read them already
        clean = {name: value for name, value in os.environ.items() if name not in BLAS_OVERRIDES}
        os.execve(sys.executable, [sys.executable, "-P", "-m", "daskblas", *args.argv], clean)
    with _sigterm_as_interrupt(), Testbed(args.data, args.scheduler) as testbed:
        if "scaling" in names:
            return _scaling(testbed, args)
        if args.explain:
            return _explain(cases, testbed, args.json)
        started = datetime.now(UTC)
        results = Results({"started": f"{started:%FT%TZ}", "shrink": args.shrink} | describe_process())
        folder = _new_folder(Path(args.output), f"{started:%Y%m%d-%H%M%S}")
        save = partial(results.save, folder)
        rounds = Rounds(
            testbed,
            results,
            folder,
            args.repeats,
            args.patience,
            contenders,
            args.rates,
            _say,
            args.limit,
            save,
        )
        try:
            if "rates" in names and args.rates:
                rounds.rates(DISK)
            for case in cases:
                rounds.measure(case)
                save()
        finally:
            save()
            _present(results, folder, args.json)
    if failed := {x.case: x for x in results.notes if x.contender in OURS and x.outcome == "failed"}:
        raise DaskblasError(f"daskblas failed in {', '.join(failed)}")


def _checked_contenders(args: argparse.Namespace) -> list[str] | None:
    if args.repeats < 1:
        raise UsageError(f"--repeats must be at least 1, not {args.repeats}")
    if not 0 < args.shrink < math.inf:
        raise UsageError(f"--shrink must be a positive number, not {args.shrink}")
    if not args.patience >= 0:
        raise UsageError(f"--patience must be 0 or more seconds, not {args.patience}")
    if not 0 < args.limit < math.inf:
        raise UsageError(f"--limit must be a positive number of seconds, not {args.limit}")
    if args.contenders is None:
        return None
    names = list(dict.fromkeys(args.contenders.split(",")))
    if unknown := [name for name in names if name not in CONTENDERS]:
        raise UsageError(f"--contenders takes {', '.join(CONTENDERS)}, not {unknown[0]!r}")
    return names


def _check_folders(args: argparse.Namespace) -> None:
    for option, place in (("--output", args.output), ("--data", args.data)):
        for path in () if place is None or "://" in place else (Path(place), *Path(place).parents):
            if path.is_file():
                raise UsageError(f"{option} must be a folder, but {path} is a file")


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """SIGTERM acts like Ctrl-C, so that the servers end too and the temporary data goes."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)


def _new_folder(parent: Path, name: str) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (folder := parent / (name if number == 1 else f"{name}-{number}")).mkdir()
            break
    return folder


def _scaling(testbed: Testbed, args: argparse.Namespace) -> None:
    if (rates := current_machine().rates) is None:
        if not args.rates:
            raise UsageError("scaling needs rates: leave out --no-rates, or set daskblas.rates")
        _say("rates: measuring the kernels, the store and the workers")
        testbed.client(DISK.workers)
        rates = measure_rates((store := testbed.store(DISK)).folder, store.options)
    _say("scaling: making the plans, which takes about a minute")
    rows = scaling(rates, args.shrink)
    document = {"rates": rates.to_dict(), "rows": [row._asdict() for row in rows]}
    print(json.dumps(document) if args.json else scaling_table(rows, rates))


def _explain(cases: list[Case], testbed: Testbed, as_json: bool) -> None:
    plans = {}
    for case in cases:
        if (reason := testbed.obstacle(case)) is not None:
            _say(f"skipped: {case.name}: {reason}")
            continue
        with Trial(case, testbed, empty=True) as trial:
            plans[case.name] = plan = trial.plan()
        if not as_json:
            print(f"{case.name}: {case.title}\n{plan}\n")
    if as_json:
        print(json.dumps({name: plan.to_dict() for name, plan in plans.items()}))


def _present(results: Results, folder: Path, as_json: bool) -> None:
    print(json.dumps(results.to_dict()) if as_json else f"\n{table(results)}\n", flush=True)
    if importlib.util.find_spec("matplotlib") is None:
        _say(f"The samples are in {folder}. Plots need matplotlib: pip install matplotlib")
    else:
        from daskblas.bench.plots import draw

        draw(results, folder)
        _say(f"The samples{' and plots' * bool(results.titles())} are in {folder}.")
    if (rates := folder.resolve() / "rates.json").exists():
        _say("To plan with these rates, and have explain predict seconds:")
        _say(f"  export DASK_DASKBLAS__RATES={shlex.quote(str(rates))}")

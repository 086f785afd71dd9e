"""How a subcommand is declared: a function of the parsed arguments, under a list of those arguments."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from daskblas import Plan, Report


class Option:
    """What `argparse`'s `add_argument` takes."""

    def __init__(self, flag: str, metavar: str | None, help: str | None = None, **options: Any) -> None:
        self.flag, self.name = flag, flag.lstrip("-").replace("-", "_")
        self.options: dict[str, Any] = {"help": help, **options} | ({"metavar": metavar} if metavar else {})


class Command(NamedTuple):
    name: str
    summary: str | None
    arguments: Sequence[Option]
    run: Callable[[Namespace], None]


def command(*arguments: Option) -> Callable[[Callable[[Namespace], None]], Command]:
    """Make a function a subcommand of its own name, with its docstring as the help."""
    return lambda run: Command(run.__name__, run.__doc__, arguments, run)


switch = partial(Option, metavar=None, action="store_true")

JSON = switch("--json", help="print JSON instead of a table")
COMMON = (
    Option("--scheduler", "ADDRESS", "run on this Dask cluster"),
    Option("--memory", "AMOUNT", "array memory for one task, such as 600MB"),
    switch("--explain", help="print the plan and compute nothing"),
    JSON,
)


def show(figures: Plan | Report, as_json: bool) -> None:
    print(json.dumps(figures.to_dict()) if as_json else figures)

"""Telling a caller who has been refused which budget will do."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from daskblas.cluster.machine import trial_memory
from daskblas.core.limits import LimitError, most_tasks
from daskblas.core.summary import format_bytes
from daskblas.errors import BudgetError

P = ParamSpec("P")
T = TypeVar("T")

_AMPLE = 2**26  # tiles in less memory than this spend much of their time on overheads
_COPIES = 4  # of small operands, with which those need hardly be cut
_TRIALS = 12
_TASKS_IN_A_TRIAL = 2000


def with_budget_advice(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates a function that only plans, so that its `BudgetError` names a budget that works.

    A planner knows only what its own smallest task would take, so the function is tried with larger budgets.
    """

    @wraps(function)
    def advising(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except BudgetError as error:
            if trial_memory.get() is None:
                sizes = (getattr(x, "nbytes", 0) for x in (*args, *kwargs.values()))
                advise(error, lambda: function(*args, **kwargs), sum(filter(math.isfinite, sizes)))
            raise

    return advising


def advise(error: BudgetError, plan: Callable[[], Any], operand_bytes: int) -> None:
    """Set `error.needed` to a budget with which `plan` succeeds, with room to spare."""

    def trial(budget: int) -> None:
        trial_memory.set(budget)
        most_tasks.set(_TASKS_IN_A_TRIAL)
        with suppress(LimitError), warnings.catch_warnings(action="ignore"):
            plan()

    budget = max(2 * error.needed, min(_AMPLE, _COPIES * operand_bytes), 1)
    for _ in range(_TRIALS):
        try:
            copy_context().run(trial, budget)
        except BudgetError as refusal:
            budget = 2 * max(budget, refusal.needed)
        else:
            message = str(error).partition("; a budget of ")[0]
            error.needed = budget
            error.args = (f"{message}; a budget of {format_bytes(budget, up=True)} works",)
            return

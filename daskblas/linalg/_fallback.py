"""Falling back on tiles, where the small factor of a matrix does not fit a task."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from daskblas.errors import BudgetError

T = TypeVar("T")


def first_that_fits(whole: Callable[[], T], tiled: Callable[[], T], is_sized: bool = True) -> T:
    """If neither fits, the refusal that asks for less."""
    try:
        return whole()
    except BudgetError as refusal:
        if not is_sized:
            raise
        try:
            return tiled()
        except BudgetError as second:
            raise min(refusal, second, key=lambda error: error.needed) from None

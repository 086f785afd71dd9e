"""How loops are compiled. This module imports Numba, which is slow to import."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A decorator for a loop that allocates nothing. It is cached on disk, and releases the GIL."""

    def decorate(function: Callable[..., Any]) -> Any:
        # Counting references to the arrays would take as long as a short row.
        settings: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False} | options
        try:
            return numba.njit(cache=True, **settings)(function)
        except RuntimeError:  # there is no folder that a cache may be written to
            return numba.njit(**settings)(function)

    return decorate

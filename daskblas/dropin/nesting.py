"""Who has the call that is in progress. The calls that it makes in turn go the same way."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

Handler = Literal["daskblas", "dask"]
handler: ContextVar[Handler | None] = ContextVar("daskblas_handler", default=None)


@contextmanager
def handled_by(who: Handler) -> Iterator[None]:
    """Under `handled_by("dask")`, the functions that `accelerate` has rerouted behave as they did before."""
    token = handler.set(who)
    try:
        yield
    finally:
        handler.reset(token)

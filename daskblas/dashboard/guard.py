"""The dashboard reaches into the scheduler, which another release of Dask may arrange otherwise."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def harmless(purpose: str) -> Iterator[None]:
    """A failure in the block is logged, and stops no computation."""
    try:
        yield
    except Exception:
        logging.getLogger("distributed.scheduler").exception("daskblas cannot %s on this scheduler", purpose)

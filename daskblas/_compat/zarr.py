"""The private parts of zarr. Only stores that daskblas cannot reach by itself need them."""

from __future__ import annotations

from typing import Any

from daskblas._compat import Private

SYNC = Private("zarr.core.sync:sync", "a zarr store object can be used only if it is local or on S3")
"""Runs a coroutine on zarr's event loop, to which a store may be tied."""
ENSURE_OPEN = Private("zarr.abc.store:Store._ensure_open", "a zarr store object must be open already")


async def ensure_open(store: Any) -> None:
    if ENSURE_OPEN.value is not None:
        await store._ensure_open()


def wrapped_by(wrapper: Any) -> Any:
    """The store inside a `WrapperStore`, or None if it cannot be found."""
    return getattr(wrapper, "_store", None)

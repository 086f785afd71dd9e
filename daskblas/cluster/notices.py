"""Warnings from inside a task."""

from __future__ import annotations

import distributed


def warn_user(message: str, category: type[Warning]) -> None:
    """On a cluster the warning is issued in the clients too."""
    distributed.warn(message, category)

"""Preparing a cluster for daskblas, once for each client."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from daskblas.cluster.plugins import install_tags

INSTALLERS: list[Callable[[Any], None]] = [install_tags]
"""Each is called with the client. Higher layers add their own."""

_installed: WeakSet[Any] = WeakSet()


def install_plugins(client: Any) -> None:
    if client not in _installed:
        for install in INSTALLERS:
            install(client)
        _installed.add(client)

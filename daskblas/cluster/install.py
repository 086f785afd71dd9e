"""Preparing a cluster for daskblas, once for each client."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from daskblas.cluster.balance import install_balance
from daskblas.cluster.cancelled import install_halting
from daskblas.cluster.deaths import install_deaths
from daskblas.cluster.plugins import install_tags
from daskblas.cluster.versions import check_versions

INSTALLERS: list[Callable[[Any], None]] = [
    check_versions,
    install_tags,
    install_balance,
    install_deaths,
    install_halting,
]
"""Each is called with the client, in this order. Higher layers add their own."""

_installed: WeakSet[Any] = WeakSet()


def install_plugins(client: Any) -> None:
    if client not in _installed:
        for install in INSTALLERS:
            install(client)
        _installed.add(client)

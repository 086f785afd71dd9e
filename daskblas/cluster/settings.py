"""The `daskblas.*` settings of `dask.config`, each checked as it is read."""

from __future__ import annotations

import os
from collections.abc import Callable
from numbers import Real
from typing import Any, get_args

import dask
from dask.utils import parse_bytes

from daskblas.core.machine import Device
from daskblas.core.rates import Rates
from daskblas.errors import UsageError


def _setting(name: str, wanted: str, is_valid: Callable[[Any], Any], default: Any = None) -> Any:
    value = dask.config.get(f"daskblas.{name}", default)
    if value is not default and not is_valid(value):
        raise UsageError(f"daskblas.{name} must be {wanted}, not {value!r:.60}")
    return value


def _is_amount(value: Any) -> bool:
    try:
        return isinstance(value, str | Real) and not isinstance(value, bool) and parse_bytes(value) >= 1
    except (ValueError, OverflowError):
        return False


def memory() -> int | None:
    value = _setting("memory", "a positive amount such as '600MB'", _is_amount)
    return value and parse_bytes(value)


def workers() -> int | None:
    value = _setting("workers", "a positive whole number", lambda x: str(x).isdecimal() and int(x) > 0)
    return value and int(value)


def rates() -> Rates | None:
    wanted = "the path of a file from daskblas bench"
    path = _setting("rates", wanted, lambda x: isinstance(x, str | os.PathLike) and os.fspath(x))
    return path and Rates.load(path)


def device() -> Device:
    return _setting("device", "'auto', 'cpu' or 'gpu'", lambda x: x in get_args(Device)) or "auto"


def is_on(plugins: str) -> bool:
    return _setting(f"plugins.{plugins}", "True or False", lambda x: isinstance(x, bool), default=True)

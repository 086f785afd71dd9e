"""What a machine was measured to do, and the file that keeps it. docs/scaling.md describes both."""

from __future__ import annotations

import json
import math
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from daskblas.errors import UsageError

FORMAT = 1
KERNELS = {
    "gemm": "depth",
    "gemm_single": "depth",
    "tsqr_r": "columns",
    "tsqr_q": "columns",
    "tsqr_fit": "columns",
    "stencil": "steps",
}
"""Each with the size that decides its rate."""
PRICES = ("read_byte", "write_byte", "read_request", "write_request", "elementwise_byte")

Curve = tuple[tuple[int, float], ...]
"""Flops per second at ascending sizes."""


class Price(NamedTuple):
    """Of one unit of work that can go on beside a kernel."""

    seconds: float
    """The time that it takes on its own."""
    cpu_seconds: float
    """The time that it takes from a kernel beside it, in any process of the machine."""


@dataclass(frozen=True, kw_only=True)
class Rates:
    """Those of one slot, while all `slots` do the same."""

    store: str
    """The kind that was measured: "local", or a protocol such as "s3"."""
    slots: int
    blas_threads: int
    """The most that a task can have. Kernels are measured on one."""
    gemm: Curve
    gemm_single: Curve
    tsqr_r: Curve
    tsqr_q: Curve
    tsqr_fit: Curve
    stencil: Curve
    read_byte: Price
    write_byte: Price
    read_request: Price
    """With many in flight."""
    write_request: Price
    elementwise_byte: Price
    latency_seconds: float
    fresh_bytes_per_second: float
    """Of touching memory for the first time."""
    link_bytes_per_second: float | None
    """Between workers, if there were several."""
    task_seconds: float
    scheduler_seconds: float
    """The scheduler's own time for each task, which no number of workers shortens."""
    call_seconds: float
    """Of a `to_zarr` with next to nothing to do."""

    def flops_per_second(self, kernel: str, size: float = math.inf, single: bool = False) -> float:
        """Between the measured sizes it follows a power law, and beyond them it stays as it is."""
        if single and kernel == "gemm":
            kernel, single = "gemm_single", False
        sizes, rates = np.log(getattr(self, kernel)).T
        rate = math.exp(np.interp(math.log(max(size, 1)), sizes, rates))
        return rate * self.gemm_single[-1][1] / self.gemm[-1][1] if single else rate

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain values, fit for JSON."""
        return (
            {f.name: getattr(self, f.name) for f in fields(self)}
            | {name: {str(size): rate for size, rate in getattr(self, name)} for name in KERNELS}
            | {name: getattr(self, name)._asdict() for name in PRICES}
        )

    def samples(self) -> list[tuple[str, float, str]]:
        """Each figure as (metric, value, unit)."""
        found = [
            (f"{name}_{size_name}_{size}", rate, "FLOP/s")
            for name, size_name in KERNELS.items()
            for size, rate in getattr(self, name)
        ]
        for name in PRICES:
            price, (action, unit) = getattr(self, name), name.split("_")
            name, unit = (f"{action}_bandwidth", "B/s") if unit == "byte" else (f"{name}s", "1/s")
            found += [
                (name, 1 / price.seconds, unit),
                (f"{name}_cpu", price.cpu_seconds / price.seconds, "cores"),
            ]
        for f in fields(self):
            for suffix, label, unit in (("_seconds", "", "s"), ("_bytes_per_second", "_bandwidth", "B/s")):
                if f.name.endswith(suffix) and (value := getattr(self, f.name)) is not None:
                    found.append((f.name.removesuffix(suffix) + (label or "_time"), value, unit))
        return found

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file that the setting `daskblas.rates` names."""
        text = json.dumps({"format": FORMAT} | self.to_dict(), indent=1)
        Path(path).expanduser().write_text(f"{text}\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Rates:
        """Raises `UsageError` for anything but what `save` writes. Unknown entries are ignored."""
        try:
            document = json.loads(Path(path).expanduser().read_bytes())
            if not isinstance(document, dict) or "format" not in document:
                raise ValueError("it states no format")
            if document["format"] != FORMAT:
                raise ValueError(f"it has format {document['format']!r}, but this release reads {FORMAT}")
            return cls(**{f.name: _entry(document, f.name) for f in fields(cls)})
        except (OSError, ValueError, RecursionError) as error:
            is_text = isinstance(error, json.JSONDecodeError | UnicodeError | RecursionError)
            reason = "it is not JSON" if is_text else getattr(error, "strerror", None) or error
            raise UsageError(
                f"cannot read rates from {os.fspath(path)} ({reason}): daskblas bench writes such a file"
            ) from None


def _entry(document: dict[str, Any], name: str) -> Any:
    if name not in document:
        raise ValueError(f"it has no {name}")
    value = document[name]
    try:
        if name in KERNELS and value:
            return tuple(sorted((_number(int(size)), _number(rate)) for size, rate in value.items()))
        if name in PRICES:
            return Price(_number(value["seconds"]), _number(value["cpu_seconds"], may_be_zero=True))
        if name in ("slots", "blas_threads") and isinstance(value, int):
            return _number(value)
        if name.endswith(("_seconds", "_per_second")):
            if value is None and name == "link_bytes_per_second":
                return None
            return _number(value, may_be_zero=name == "scheduler_seconds")
        if name == "store" and isinstance(value, str):
            return value
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    raise ValueError(f"its {name} cannot be {json.dumps(value)[:60]}")


def _number(value: Any, may_be_zero: bool = False) -> Any:
    if type(value) not in (int, float) or not (0 if may_be_zero else 1e-30) <= value <= 1e30:
        raise ValueError
    return value

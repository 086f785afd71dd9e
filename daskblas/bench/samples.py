"""The samples of a run, and the files that keep them."""

from __future__ import annotations

import csv
import io
import json
import os
import platform
import statistics
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

from threadpoolctl import threadpool_info

from daskblas._compat.distributed import system_memory
from daskblas._compat.tasks import cpu_count

FORMAT = 1
_PACKAGES = ("daskblas", "dask", "distributed", "numpy", "scipy", "numba", "zarr", "s3fs", "cubed", "xarray")


class Sample(NamedTuple):
    case: str
    contender: str
    repeat: int
    metric: str
    value: float
    unit: str
    metadata: Mapping[str, Any]


class Ratio(NamedTuple):
    """Of two medians; and the least and the most that any two runs give."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, top: list[float], bottom: list[float]) -> Ratio:
        middle = statistics.median(top) / statistics.median(bottom)
        return cls(middle, min(top) / max(bottom), max(top) / min(bottom))

    def __str__(self) -> str:
        spread = f" ({self.low:.2f}-{self.high:.2f})" if self.high > self.low else ""
        return f"{self.median:.2f}x{spread}"


def unit_of(metric: str) -> str:
    units = {"seconds": "s", "bytes": "B", "error": "1"}
    return next((units[word] for word in metric.split("_") if word in units), "count")


def describe_process() -> dict[str, Any]:
    """The hardware and the libraries of this process."""
    found: dict[str, Any] = {"cpu": platform.processor() or platform.machine()}
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        found["cpu"] = next(x for x in lines if x.startswith("model name")).split(":", 1)[1].strip()
    blas = [x for x in threadpool_info() if x["user_api"] == "blas"]
    names = {f"{x['internal_api']} {x['version']} {x.get('architecture', '')}".strip() for x in blas}
    found |= {
        "cores": cpu_count(),
        "memory_bytes": system_memory(),
        "system": platform.platform(),
        "python": platform.python_version(),
        "blas": ", ".join(sorted(names)) or "unknown",
        "blas_threads": max((x["num_threads"] for x in blas), default=None),
    }
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


class Note(NamedTuple):
    """Why a contender has no samples, or fewer. `outcome` is "skipped" or "failed"."""

    case: str
    contender: str
    outcome: str
    reason: str


@dataclass
class Results:
    metadata: dict[str, Any]
    samples: list[Sample] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    def values(self, case: str, metric: str = "seconds") -> dict[str, list[float]]:
        """By contender."""
        found: dict[str, list[float]] = {}
        for sample in self.samples:
            if (sample.case, sample.metric) == (case, metric):
                found.setdefault(sample.contender, []).append(sample.value)
        return found

    def titles(self) -> dict[str, str]:
        """Of the cases that were timed."""
        return {x.case: x.metadata["title"] for x in self.samples if x.metric == "seconds"}

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "metadata": self.metadata,
            "samples": [x._asdict() for x in self.samples],
            "notes": [x._asdict() for x in self.notes],
        }

    def _to_csv(self) -> str:
        rows = [
            {"format": FORMAT} | dict(zip(x._fields[:-1], x, strict=False)) | self.metadata | dict(x.metadata)
            for x in self.samples
        ]
        columns = dict.fromkeys(["format", *Sample._fields[:-1], *(name for row in rows for name in row)])
        writer = csv.DictWriter(text := io.StringIO(), columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue()

    def save(self, folder: Path) -> None:
        """Each file is replaced at once, so that an interrupted run leaves whole ones."""
        for name, text in (("samples.json", json.dumps(self.to_dict())), ("samples.csv", self._to_csv())):
            (draft := folder / f".{name}").write_text(text, encoding="utf-8")
            os.replace(draft, folder / name)

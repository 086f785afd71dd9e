"""What a run will cost, and what it did cost."""

from __future__ import annotations

import html
import json
import math
import operator
import os
from collections.abc import Mapping
from copy import copy
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from daskblas.core.meter import PHASES
from daskblas.core.trace import Event, chrome_trace

_FLOPS_PER_BYTE = 100
_AS_PLANNED = "algorithm", "lower_bound_bytes", "operands", "scratch_bytes", "resumes", "advice"


class Cost(NamedTuple):
    """The planned work of a task, or of several added up."""

    flops: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    requests: int = 0
    bytes_evaluated: int = 0
    """What element-wise work makes."""
    bytes_received: int = 0
    """From other tasks."""
    bytes_reused: int = 0
    """What of `bytes_written` takes the place in scratch of tiles that have been deleted."""

    def __add__(self, other: Any) -> Cost:
        return Cost(*map(operator.add, self, other))


METERED = ("flops", "bytes_read", "bytes_written", "requests")
"""The parts of a `Cost` that a run measures. The others serve to predict its time."""


def work_of(counts: Mapping[str, float]) -> float:
    """Computing and moving data as one amount, by which progress is judged."""
    moved = counts.get("bytes_read", 0) + counts.get("bytes_written", 0)
    return counts.get("flops", 0) + _FLOPS_PER_BYTE * moved


def with_prefix(amount: float, unit: str, up: bool = False) -> str:
    power = min(int(math.log10(max(amount, 1))) // 3, 6)
    scaled = amount / 1000**power
    digits = 0 if power == 0 else max(0, 2 - int(math.log10(scaled)))
    if up:
        scaled = math.ceil(scaled * 10**digits) / 10**digits
    return f"{scaled:.{digits}f} {' kMGTPE'[power].strip()}{unit}"


def format_bytes(nbytes: float, up: bool = False) -> str:
    """Three digits and a decimal prefix; with `up`, never less than `nbytes`."""
    return with_prefix(nbytes, "B", up)


@dataclass(frozen=True)
class OperandPlan:
    """How an operand reaches the tasks: an entry of `Plan.operands`.

    Attributes
    ----------
    name : the argument's
    tier : 1 if tasks read or compute all of it themselves, 2 if part of it is held in memory as a dependency,
        3 if Dask computes a large part, which is streamed or goes through scratch
    why : that, in words
    passes : how many times the run reads it
    scratch_bytes : what it takes in scratch
    """

    name: str
    tier: int
    why: str
    passes: float
    scratch_bytes: int

    def __str__(self) -> str:
        passes = f"{self.passes:.3g} pass{'es' * (self.passes != 1)}"
        scratch = f"{format_bytes(self.scratch_bytes)} of scratch" if self.scratch_bytes else "no scratch"
        return f"{self.name}: tier {self.tier}, {passes}, {scratch}; {self.why}"


@dataclass(frozen=True, repr=False, kw_only=True)
class _Figures:
    """What a `Plan` and a `Report` have in common."""

    algorithm: str
    tasks: int
    flops: int
    bytes_read: int
    bytes_written: int
    requests: int
    lower_bound_bytes: int
    task_memory_bytes: int
    operands: tuple[OperandPlan, ...] = ()
    scratch_bytes: int = 0
    resumes: str = "by recipe"
    advice: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain values, fit for JSON."""
        plain = {f.name: copy(getattr(self, f.name)) for f in fields(self) if not f.name.startswith("_")}
        return plain | {"operands": list(map(asdict, self.operands)), "advice": list(self.advice)}

    def _rows(self) -> dict[str, str]:
        bound = format_bytes(self.lower_bound_bytes)
        if self.lower_bound_bytes and self.bytes_read:
            bound += f" (read: {self.bytes_read / self.lower_bound_bytes:.2f}x)"
        return {
            "algorithm": self.algorithm,
            "tasks": f"{self.tasks:,}",
            "flops": with_prefix(self.flops, "FLOP"),
            "bytes read": format_bytes(self.bytes_read),
            "lower bound": bound,
            "bytes written": format_bytes(self.bytes_written),
            "requests": f"{self.requests:,}",
            "task memory": format_bytes(self.task_memory_bytes),
        }

    def _lines(self) -> list[tuple[str, str]]:
        return list(self._rows().items())

    def __repr__(self) -> str:
        lines = [f"  {label:<15}{value}" for label, value in self._lines()]
        return "\n".join([type(self).__name__, *lines])

    def _repr_html_(self) -> str:
        rows = "".join(f"<tr><th>{k}</th><td>{html.escape(v)}</td></tr>" for k, v in self._lines())
        return f"<table><caption>{type(self).__name__}</caption>{rows}</table>"


@dataclass(frozen=True, repr=False, kw_only=True)
class Plan(_Figures):
    """What writing some arrays will cost, as `explain` returns it.

    It prints as a table, and `to_dict` gives its fields as plain values.

    Attributes
    ----------
    algorithm : str
        The routines and their tiling, in words.
    tasks : int
        The number of daskblas's tasks.
    flops : int
        Real floating-point operations. A complex multiply-add counts as 8.
    bytes_read, bytes_written : int
        The traffic with stores, scratch included, before any compression.
    requests : int
        Requests to stores, or files opened.
    lower_bound_bytes : int
        The least that any algorithm with this much memory reads.
    task_memory_bytes : int
        The most array memory that one task takes.
    operands : tuple
        For each operand its `name`, its `tier` (1 if tasks read or compute it themselves, 2 if a part is
        held in memory, 3 if Dask computes it) and `why`, its `passes`, and its `scratch_bytes`.
    scratch_bytes : int
        The room that it needs in scratch, at most.
    resumes : str
        How a rerun recognises its inputs: "by recipe", or "by content", for which it computes them again.
    advice : tuple of str
        Small changes that would save a pass.
    seconds : float or None
        The predicted wall-clock time, if the setting `daskblas.rates` names measured rates that cover the
        run. The outputs are taken to be on the kind of store that was measured.
    caveat : str
        What that prediction leaves out, or why the rates allow none.

    Examples
    --------
    >>> import numpy as np
    >>> import daskblas
    >>> plan = daskblas.explain(daskblas.matmul(np.ones((20, 30)), np.ones((30, 40))))
    >>> plan.flops
    48000
    """

    seconds: float | None = None
    caveat: str = ""
    _store: str = field(default="", compare=False)

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain values, fit for JSON. Without rates, `seconds` and `caveat` are left out."""
        left_out = ("seconds", "caveat") if self.seconds is None and not self.caveat else ()
        return {name: value for name, value in super().to_dict().items() if name not in left_out}

    def _lines(self) -> list[tuple[str, str]]:
        lines = [*super()._lines(), ("scratch", format_bytes(self.scratch_bytes)), ("resumes", self.resumes)]
        return lines + [("operand", str(x)) for x in self.operands] + [("advice", x) for x in self.advice]

    def _rows(self) -> dict[str, str]:
        if self.seconds is None:
            return super()._rows() | ({"seconds": f"unknown: {self.caveat}"} if self.caveat else {})
        seconds = f"{self.seconds:,.{max(0, 2 - int(math.log10(max(self.seconds, 1))))}f}"
        rows = {"seconds": f"{seconds} ({self._store} output)", "caveat": self.caveat}
        return super()._rows() | {label: value for label, value in rows.items() if value}


@dataclass(frozen=True, repr=False, kw_only=True)
class Report(_Figures):
    """What a run did cost, as `to_zarr` returns it.

    It prints as a table, `to_dict` gives its fields as plain values, and `to_chrome_trace` writes a trace.

    Attributes
    ----------
    tasks, flops, bytes_read, bytes_written, requests : int
        As in `Plan`, but counted during the run. On a cluster, what Dask's own tasks read is left out.
    task_memory_bytes : int
        The most array memory that one task has declared, as it ran.
    algorithm, lower_bound_bytes, operands, scratch_bytes, resumes, advice
        Those of the run's `Plan`.
    seconds : float
        The wall-clock time of the call.
    seconds_by_phase : dict of str to float
        The time in "read" (waiting for input), "kernel" and "write", summed over tasks; and in "device"
        (copying between host and GPU), if there was any.
    retries : int
        Requests that were repeated, and tasks that were started again.
    tiles_skipped : int
        Tiles that an earlier run had already stored.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> import daskblas
    >>> product = daskblas.matmul(np.ones((20, 30)), np.ones((30, 40)))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     report = daskblas.to_zarr(product, f"{folder}/product.zarr")
    >>> report.flops, report.retries
    (48000, 0)
    """

    seconds: float
    seconds_by_phase: dict[str, float]
    retries: int
    tiles_skipped: int
    _attempts: tuple[Event, ...] = field(default=(), compare=False)

    def to_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write when and where each task ran, and its phases, as JSON for Perfetto or `chrome://tracing`."""
        trace = {"traceEvents": chrome_trace(self._attempts), "otherData": self.to_dict()}
        Path(path).write_text(json.dumps(trace), encoding="utf-8")

    def _rows(self) -> dict[str, str]:
        phases = ", ".join(f"{name} {seconds:.2f}" for name, seconds in self.seconds_by_phase.items())
        return super()._rows() | {
            "seconds": f"{self.seconds:.2f} (in tasks: {phases})",
            "retries": f"{self.retries:,}",
            "tiles skipped": f"{self.tiles_skipped:,}",
        }


def report_of(
    plan: Plan, counts: Mapping[str, float], attempts: tuple[Event, ...], seconds: float, tiles_skipped: int
) -> Report:
    """The report of a run of `plan`, from its summed meters."""
    phases = {name: float(counts.get(f"seconds_{name}", 0)) for name in PHASES}
    figures: dict[str, Any] = {name: getattr(plan, name) for name in _AS_PLANNED}
    figures |= {name: int(counts.get(name, 0)) for name in ("tasks", "retries", *METERED)}
    if counts.get("solves_in_double"):
        figures["algorithm"] += "; refinement did not converge, so it factored again in double precision"
    return Report(
        task_memory_bytes=int(counts.get("peak_bytes", 0)),
        seconds=seconds,
        seconds_by_phase={name: spent for name, spent in phases.items() if spent or name != "device"},
        tiles_skipped=tiles_skipped,
        _attempts=attempts,
        **figures,
    )


def side_by_side(plan: Plan, report: Report) -> str:
    """A table of the plan against the measurement."""
    planned, measured = plan._rows(), report._rows()
    if plan.seconds is None and plan.caveat:
        planned["seconds"] = "unknown"
    lines = [f"{'algorithm':<15}{measured.pop('algorithm')}", f"{'':<15}{'planned':<26}measured"]
    lines += [
        f"{label:<15}{planned[label]:<26}{value}" if label in planned else f"{label:<41}{value}"
        for label, value in measured.items()
    ]
    return "\n".join(lines + [f"{'caveat':<15}{plan.caveat}"] * bool(plan.caveat))

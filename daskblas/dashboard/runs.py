"""A run: what one call planned, what it has done, and how it ended."""

from __future__ import annotations

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

HISTORY_SECONDS = 120
CHARTED = ("flops", "bytes_read", "bytes_written")
PAUSE_SECONDS = 3.0
"""A series ends after this pause, or after three times its longest if that is more."""
MOST_RESIDUALS = 256
MOST_SHAPES = 8

Status = Literal["running", "finished", "failed", "cancelled"]


@dataclass
class Sums:
    """The meters of some tasks, with `seconds` for their whole time, and when they were at work."""

    counts: Counter[str] = field(default_factory=Counter)
    planned: Counter[str] = field(default_factory=Counter)
    first: float = math.inf
    last: float = -math.inf

    def add(self, amounts: dict[str, Any], start: float, now: float) -> None:
        self.counts.update(amounts)
        self.first, self.last = min(self.first, start), now


@dataclass
class Work:
    """That of one graph, by `planned_work`, and when its first task started."""

    planned: int = 0
    done: float = 0.0
    start: float = math.inf


@dataclass
class Residuals:
    """Of an iteration. Only those of every `stride`-th step are kept, and the last."""

    target: float = 0.0
    points: list[tuple[int, float]] = field(default_factory=list)
    least: float = math.inf
    count: int = 0
    stride: int = 1

    def extend(self, values: Iterable[float]) -> None:
        for value in values:
            if math.isfinite(value):
                if len(self.points) > 1 and self.points[-1][0] % self.stride:
                    self.points.pop()
                if len(self.points) >= MOST_RESIDUALS:
                    self.points, self.stride = self.points[::2], 2 * self.stride
                self.points.append((self.count, value))
                self.least = min(self.least, value)
            self.count += 1

    @property
    def progress(self) -> float:
        """The digits gained, of those asked for."""
        if self.least <= self.target:
            return 1.0
        if not (self.points and self.target):
            return 0.0
        first = math.log(self.points[0][1])
        return (first - math.log(self.least)) / (first - math.log(self.target) or 1)


@dataclass(eq=False)
class Run:
    """One graph; the graphs of a call that has said when it begins and ends; or those of a series."""

    client: str | None
    start: float
    kind: Literal["graph", "call", "series"] = "graph"
    name: str | None = None
    """Of the function, for a call."""
    number: int = 0
    """Given with its first metered task. Until then it is not shown."""
    stop: float = 0.0
    """When it last had no open task, or when its call ended."""
    open: int = 0
    dropped: int = 0
    """The counts of its tasks that are yet to finish, and of those that were given up."""
    stimulus: str = ""
    """Dask's name for the event in which a task of it last closed."""
    longest_pause: float = 0.0
    work: Work | None = None
    """Of the graph by which progress is measured."""
    awaits_main_graph: bool = False
    restarts: int = 0
    ending: Status | None = None
    """What the caller said."""
    error: str | None = None
    algorithm: str | None = None
    shapes: dict[tuple[str, str], None] = field(default_factory=dict)
    """Routines and their operands."""
    residuals: Residuals = field(default_factory=Residuals)
    routines: defaultdict[str, Sums] = field(default_factory=lambda: defaultdict(Sums))
    workers: defaultdict[str, Sums] = field(default_factory=lambda: defaultdict(Sums))
    departed: deque[str] = field(default_factory=deque)
    history: dict[int, dict[str, float]] = field(default_factory=dict)
    """The `CHARTED` amounts by second of the run."""

    def status(self, now: float) -> Status:
        if self.open:
            return "running"
        if self.kind == "call":
            return self.ending or "running"
        if self.error is not None or self.dropped:
            return "cancelled" if self.error is None else "failed"
        may_go_on = self.kind == "series" and now - self.stop < max(PAUSE_SECONDS, 3 * self.longest_pause)
        return "running" if may_go_on else "finished"

    def progress(self) -> float:
        """While it runs. An iteration of many graphs has only its residuals to go by."""
        if self.work is None:
            return self.residuals.progress
        return min(1.0, self.work.done / (self.work.planned or 1))

    def chart(self, name: str, amount: float, since: float, now: float) -> None:
        """Spread `amount` evenly over the time in which it came about."""
        stop = max(now - self.start, 1e-6)
        start = max(0, min(since - self.start, stop - 1e-6))
        oldest = int(stop) - HISTORY_SECONDS
        if int(stop) not in self.history:
            self.history = {second: sums for second, sums in self.history.items() if second >= oldest}
        for second in range(max(int(start), oldest), int(stop) + 1):
            share = (min(stop, second + 1) - max(start, second)) / (stop - start)
            self.history.setdefault(second, defaultdict(int))[name] += amount * share

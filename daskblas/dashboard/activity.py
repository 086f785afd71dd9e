"""What a cluster's daskblas tasks plan to do and have done. It grows with the live tasks, not with time.

That is why an event is added to sums here and then dropped, whereas `cluster.run` keeps each for its report.
"""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from daskblas.cluster.events import planned_work, work_done
from daskblas.core.summary import Cost
from daskblas.core.trace import Event

PAUSE_SECONDS = 1.0
"""A shorter pause does not end a run, so the many small graphs of an iterative solver are one."""
RUNS_KEPT = 11
DEPARTED_KEPT = 16
HISTORY_SECONDS = 120
CHARTED = ("flops", "bytes_read", "bytes_written")

State = Literal["open", "finished", "dropped"]


def routine_of(task_name: str) -> str:
    """`tsqr` for `tsqr-leaf`."""
    return task_name.partition("-")[0]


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
class Run:
    """A time in which the cluster has daskblas tasks, from whichever clients."""

    number: int
    start: float
    stop: float = 0.0
    """When it last had no open task."""
    work: Counter[State] = field(default_factory=Counter)
    """The planned work of its tasks, by their state. Each task has some, so 0 means that there is none."""
    routines: defaultdict[str, Sums] = field(default_factory=lambda: defaultdict(Sums))
    workers: defaultdict[str, Sums] = field(default_factory=lambda: defaultdict(Sums))
    departed: deque[str] = field(default_factory=deque)
    history: dict[int, dict[str, float]] = field(default_factory=dict)
    """The `CHARTED` amounts by second of the run."""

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


@dataclass(slots=True, eq=False)
class _PlannedTask:
    run: Run
    routine: str
    work: int
    state: State = "open"
    has_started: bool = False
    has_finished: bool = False


@dataclass(slots=True)
class Attempt:
    """One that is running: its latest event, when that came, and when its flops last grew."""

    task: _PlannedTask | None
    event: Event
    heard: float
    heard_of_flops: float


class Activity:
    """`routines` and `workers` only ever count up; a worker's sums go when the worker does."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.clock = clock
        self.runs: deque[Run] = deque(maxlen=RUNS_KEPT)
        self.routines: defaultdict[str, Sums] = defaultdict(Sums)
        self.workers: defaultdict[str, Sums] = defaultdict(Sums)
        self.attempts: dict[str, Attempt] = {}
        self.tasks: dict[str, _PlannedTask] = {}

    def ongoing(self) -> Run | None:
        run = self.runs[-1] if self.runs else None
        return run if run and (run.work["open"] or self.clock() - run.stop < PAUSE_SECONDS) else None

    def number_to_join(self) -> int:
        """Of the run that a new task would be part of. One that failed or was cancelled takes no more."""
        run = self.ongoing()
        if run is not None and (run.work["open"] or not run.work["dropped"]):
            return run.number
        return self.runs[-1].number + 1 if self.runs else 1

    def opened(self, key: str, name: str, cost: Cost) -> None:
        """The task is to run: for the first time, or again because its worker or its result was lost."""
        if (task := self.tasks.get(key)) is not None and task.run is self.ongoing():
            self._move(task, "open")
            return
        number = self.number_to_join()
        if not self.runs or self.runs[-1].number != number:
            self.runs.append(Run(number, self.clock()))
        self.tasks[key] = task = _PlannedTask(self.runs[-1], routine_of(name), planned_work(cost))
        task.run.routines[task.routine].planned.update(cost._asdict(), tasks=1)
        task.run.work["open"] += task.work

    def closed(self, key: str, finished: bool) -> None:
        if (task := self.tasks.get(key)) is not None:
            task.has_finished |= finished
            self._move(task, "finished" if task.has_finished else "dropped")

    def forget(self, key: str) -> None:
        self.closed(key, finished=False)
        self.tasks.pop(key, None)

    def _move(self, task: _PlannedTask, state: State) -> None:
        run = task.run
        run.routines[task.routine].counts["tasks"] += (state == "finished") - (task.state == "finished")
        run.work[task.state] -= task.work
        run.work[state] += task.work
        if state != task.state and not run.work["open"]:
            run.stop = self.clock()
        task.state = state

    def record(self, event: Event) -> None:
        now, worker = self.clock(), event["worker"]
        if (attempt := self.attempts.pop(event["attempt"], None)) is not None:
            amounts = _counts(event) - _counts(attempt.event)
        else:
            task, amounts = self.tasks.get(event["scheduled_as"]), _counts(event)
            attempt = Attempt(task, event, now, now)
            if task is not None:
                amounts["retries"] += task.has_started
                task.has_started = True
        start, with_task = now - event["seconds"], {**amounts, "tasks": int(event["done"])}
        self.routines[routine_of(event["name"])].add(with_task, start, now)
        self.workers[worker].add(with_task, start, now)
        if (task := attempt.task) is not None:
            task.run.routines[task.routine].add(amounts, start, now)  # whose tasks count once, in _move
            task.run.workers[worker].add(with_task, start, now)
            for name in filter(amounts.get, CHARTED):
                since = attempt.heard_of_flops if name == "flops" else attempt.heard
                task.run.chart(name, amounts[name], since, now)
        if not event["ended"]:
            heard_of_flops = now if amounts["flops"] else attempt.heard_of_flops
            self.attempts[event["attempt"]] = Attempt(task, event, now, heard_of_flops)

    def worker_left(self, worker: str) -> None:
        self.attempts = {name: x for name, x in self.attempts.items() if x.event["worker"] != worker}
        self.workers.pop(worker, None)
        if (run := self.ongoing()) is not None and worker in run.workers:
            run.departed.append(worker)
            if len(run.departed) > DEPARTED_KEPT:
                run.workers.pop(run.departed.popleft(), None)

    def running(self, run: Run) -> list[Attempt]:
        return [a for a in self.attempts.values() if a.task is not None and a.task.run is run]

    def work_done(self, run: Run) -> float:
        """Of the planned work, in finished tasks and in the most advanced attempt at each open one."""
        best: dict[_PlannedTask, float] = {}
        for attempt in self.running(run):
            if (task := attempt.task) is not None and task.state == "open":
                best[task] = max(best.get(task, 0), work_done(attempt.event, task.work))
        return run.work["finished"] + sum(best.values())


def _counts(event: Event) -> Counter[str]:
    return Counter(event["counts"] | {"seconds": event["seconds"]})
